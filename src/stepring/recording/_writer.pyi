"""The per-event calls."""

from collections.abc import Callable, Iterable, Iterator
from types import FrameType, TracebackType
from typing import Any, Generic, Self, SupportsIndex, TypedDict, TypeVar, final, type_check_only

from stepring.recording._device_timer import DeviceTimer
from stepring.recording._values import ValueReader

_T = TypeVar("_T")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type[Tracer])
_Stack = TypeVar("_Stack", bound=type[SpanStack])

LOSSES: tuple[str, ...]

@type_check_only
class _Status(TypedDict):
    recorded: int
    journalled: int
    exported: int
    rejected: int
    losses: dict[str, int]
    attended: bool
    helper_failures: int
    journal_error: int
    export_error: str

@final
class Span:
    """A context manager and decorator that records a span each time it is used."""

    def _arguments(self) -> tuple[Any, str, int | None]: ...
    def __enter__(self) -> None: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None: ...
    def __call__(self, function: _Function, /) -> _Function: ...

class Tracer:
    _timer: DeviceTimer | None
    _values: ValueReader | None
    _infers: bool
    step: int
    """The number of the next batch. Assign to it when resuming."""

    def emit(self, name: str, /, step: SupportsIndex | None = None, **attributes: object) -> None:
        """Record one event. `X_START` and `X_END` pair into a span `X`."""
    def span(self, name: str, /, step: SupportsIndex | None = None, **attributes: object) -> Span:
        """A context manager and decorator that records a span. It can be kept and shared."""
    def log(self, /, step: SupportsIndex | None = None, **values: object) -> None:
        """Record numbers for the latest batch, and never wait for a device.

        `samples`, `tokens` and `flops` are this rank's work, and add up. The rest are readings.
        """
    def _status_after(self, error: BaseException | None) -> int:
        """A subclass gives this: the status of a span that `error` leaves."""
    def _record(
        self,
        name: str,
        step: SupportsIndex | None = None,
        attributes: dict[str, object] | None = None,
        status: int = 0,
        since_ns: int = 0,
    ) -> None:
        """`emit`, with a status for an END and, in `time.monotonic_ns()`, an earlier time.

        The time is never put before that of the thread's previous event.
        """
    def _next(self, iterator: Iterator[_T]) -> _T: ...
    def _step_or_latest(self, step: object) -> int | None: ...
    def _open(
        self,
        *,
        directory: bytes,
        key: str,
        stream: str,
        ring_bytes: int,
        run_path: bytes,
        about: dict[str, str],
        max_journal_bytes: int,
        rank: int,
        child: bool,
        wait: bool,
        helper_arguments: list[bytes],
        helper_environment: list[bytes],
        stacks: bool,
    ) -> None: ...
    def _begin(self, since_ns: int = 0) -> None: ...
    def _finish(self, status: int, attributes: dict[str, object]) -> None: ...
    def _close(self) -> None: ...
    def _set_rank(self, rank: int) -> None: ...
    def _request_flush(self) -> None: ...
    def _report_journal_error(self) -> None: ...
    def _status(self) -> _Status | None: ...

@final
class TimedIterator(Generic[_T]):
    def __new__(cls, tracer: Tracer, iterable: Iterable[_T]) -> Self: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> _T: ...

def size_of_batch(batch: object, batch_size: int = 0, /) -> tuple[int, int]:
    """Its samples and tokens, or 0 where shapes leave a doubt. `batch_size` is the loader's."""

def log_batch(
    stack: SpanStack, size: tuple[int, int] | None, loss: object = None, scale: float = 1, /
) -> None:
    """Log the open batch's size, and `loss` times `scale`, as far as the program does not."""

@final
class Outermost:
    """Keeps `hook` in a table of PyTorch's, except while a call that it has seen is under way."""

    def __init__(self, table: dict[int, Any], hook: Callable[..., object]) -> None: ...
    @property
    def returned(self) -> int:
        """When the latest call did, or 0 while it is under way."""
    def watch(self) -> None: ...
    def unwatch(self) -> object:
        """The hook, if it was in the table."""
    def enter(self, frame: FrameType | None, ends_phase_of: SpanStack | None, /) -> None:
        """A call begins. It returns when `frame` is released or, with none, at `see_return`."""
    def see_return(self) -> None: ...
    def leave(self) -> int:
        """When the call returned. Now, if it has not, or if something keeps its frame alive."""

class SpanStack:
    """Nested spans, each name at most once. The phases are FORWARD, BACKWARD and OPTIMIZER."""

    @property
    def recording(self) -> bool: ...
    @property
    def next_step(self) -> int: ...
    @property
    def in_batch(self) -> bool: ...
    @property
    def phase(self) -> str | None:
        """The innermost span, if it is a phase."""
    @property
    def thread(self) -> int:
        """The thread that began the latest span, or 0."""
    def __contains__(self, name: str, /) -> bool: ...
    def record_to(self, tracer: Tracer | None, apart: bool = False) -> None:
        """Forget what is open. With `apart`, these spans do not nest with the program's."""
    def program_records(self, name: str) -> bool:
        """Whether the program has made a span of this name itself."""
    def program_records_batches(self) -> bool: ...
    def before_next_span(self, action: Callable[[str, int], object]) -> None:
        """Call `action` once, with that span's name and `since_ns`. A phase does not count."""
    def begin(
        self,
        name: str,
        since_ns: int = 0,
        step: int | None = None,
        attributes: dict[str, object] | None = None,
    ) -> bool:
        """False, and no change, if it is open already or nothing is recorded."""
    def begin_fetch(
        self, step: int | None = None, global_step: int | None = None, since_ns: int = 0
    ) -> None: ...
    def begin_batch(
        self,
        step: int | None = None,
        global_step: int | None = None,
        since_ns: int = 0,
        attributes: dict[str, object] | None = None,
    ) -> None:
        """It ends the wait for input. A batch that is still open was `skipped`."""
    def begin_phase(self, name: str, since_ns: int = 0) -> bool:
        """It ends the previous phase. Outside a batch: False, and no change."""
    def end_phase(self, status: int = 0) -> bool:
        """False if there is none. A BACKWARD that was not ended by name has raised, so it fails."""
    def end_batch(self, status: int = 0, at_ns: int = 0) -> None:
        """It ends the batch's phase too."""
    def end(
        self,
        name: str,
        status: int = 0,
        at_ns: int = 0,
        attributes: dict[str, object] | None = None,
    ) -> None:
        """If it is open. What is open inside it gets the same status, but `aborted` for `ok`."""
    def end_all(self, status: int) -> None: ...
    def end_unsure(self, status: int) -> None:
        """End what is inside the batch, else the epoch. An open batch will not end `ok`."""

@final
class Flag:
    """True while a wrapped call that it was given to is under way. It is a hook of its own."""

    def __bool__(self) -> bool: ...
    def __call__(self, /, *args: object, **kwargs: object) -> Self: ...

@final
class Hook:
    """The exception barrier. `absorb` is given what `function` raises, and says if it is ours."""

    def __new__(
        cls,
        function: Callable[..., Any],
        absorb: Callable[[BaseException], bool],
        *,
        original: Callable[..., Any] | None = None,
        default: object = None,
        tries: int = 1,
        takes_arguments: bool = True,
        errors_only: bool = False,
    ) -> Self: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
    def __getattr__(self, name: str) -> Any: ...

@final
class Group:
    """How the spans of a process group name it. `ranks` gives the world rank of each member."""

    def __new__(cls, name: str, ranks: Iterable[int], on_device: bool) -> Self: ...

@final
class Transfer:
    """An open COMM span."""

    def end(self, error: BaseException | None = None) -> None: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> None: ...

@final
class Collectives:
    """Records COMM spans, unless the program records any itself.

    `describe` is asked once for each process group. `plain` and `traced` are the types of tensor
    that always communicate, and that never do. Each of `in_mode` tells of a kind of mode.
    """

    def __new__(
        cls,
        describe: Callable[[Any], Group | None],
        absorb: Callable[[BaseException], bool],
        *,
        plain: tuple[type, ...],
        traced: tuple[type, ...],
        in_mode: Iterable[Callable[[], object]],
        storage_of: Callable[[Any], int],
    ) -> Self: ...
    @property
    def tracer(self) -> Tracer | None: ...
    @property
    def program_gives_layout(self) -> bool: ...
    def record_to(self, tracer: Tracer | None) -> None: ...
    def forget_groups(self, *_: object) -> None: ...
    def record_layout(self, layout: dict[str, int]) -> None: ...
    def begin(self, op: str, process_group: object, on_device: bool) -> Transfer | None:
        """For a call that blocks."""

@final
class Collective:
    """`original`, which issues the collective `op` or, with no `op`, waits for one."""

    def __new__(
        cls,
        collectives: Collectives,
        original: Callable[..., Any],
        op: str | None = None,
        *,
        group: int = 0,
        data: int = -1,
        peer: int = -1,
        blocks: bool = False,
        blocking_caller: object = None,
    ) -> Self: ...
    def as_method(self) -> object: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
    def __getattr__(self, name: str) -> Any: ...

def show_binding(function: Callable[..., Any]) -> None:
    """Have it found as `Hook.__get__` by whoever looks. The interpreter does not."""

def with_fast_calls(cls: _Class) -> _Class: ...
def with_fast_spans(cls: _Stack) -> _Stack: ...
def sweep(directory: bytes, keep: str, timeout: float) -> None:
    """Drain and remove the rings that have no writer or flusher, but those with key `keep`."""

def uses_cycle_counter() -> bool: ...
def watch_exit_code() -> None:
    """From now on, note the SystemExit that ends the interpreter."""

def ending_exit() -> SystemExit | None: ...

@final
class Pauses:
    def record_to(self, tracer: Tracer | None) -> None: ...
    def gc_callback(self) -> Callable[[str, dict[str, int]], None]: ...
    def poll_with(self, poll: Callable[[], int] | None) -> None: ...
    def begin(self, name: str, attributes: dict[str, object]) -> bool: ...
    def end(self, name: str) -> None: ...
    def emit(self, name: str, attributes: dict[str, object]) -> None: ...

def stack_trouble() -> str | None:
    """Why no stack can be taken in this process: `unknown_layout` or `unreadable`."""

def this_thread() -> dict[str, int]: ...
def count_stacks(thread: dict[str, int], count: int) -> dict[str, int]:
    """Take a thread's stack many times without the GIL. How often each came, with "" for none."""
