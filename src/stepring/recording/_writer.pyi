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
    @property
    def lapsed(self) -> bool:
        """The hook is in the table only until a call finds it there."""
    def watch(self) -> None: ...
    def unwatch(self) -> bool:
        """Whether it was watching."""
    def see_return(self) -> None: ...
    def leave(self) -> int:
        """When the call returned. Now, if it has not, or if something keeps its frame alive."""
    def is_step(self, frame: FrameType) -> bool:
        """Whether it is that of the latest optimizer's step."""

# The bases of adapters/torch/loop's classes. Times are `monotonic_ns()`, with 0 for none.

class PassBase:
    iterator: Callable[[], object]
    began: int  # of a wait that its first fetch ends: iter() starts a loader's workers
    feeds: bool  # it has given training a batch
    exhausted: bool
    items: int  # that were fetched
    batches: int  # that it has fed
    batch: int  # how many batches had begun at its latest fetch
    in_step: bool  # that was its only fetch since then

class ModelBase:
    trainable: bool
    trains_in: bool | None  # its `training` when it last fed a backward pass

class ModelsBase:
    def of(self, module: object, /) -> Any:
        """Its `Model`, or None if it has no parameters."""

class UndecidedBase:
    item: int  # how many fetches there have been
    in_doubt: bool  # only a backward pass can tell whether some of the acts train
    first_batch: bool  # so no model's habits are known
    aside: str | None  # the span that is open

class DoubtsBase:
    @property
    def trained(self) -> bool: ...
    @property
    def updates(self) -> int:
        """How many batches have had an optimizer's step."""

class BatchesBase:
    count: int
    last: int  # when training was last seen at work
    returned: int  # when its latest call did, if no other phase has come since
    passes: int  # the open batch's backward passes and optimizers' steps
    fetched: bool  # or tried to, since it began
    renewed: bool  # the next batch is another training's
    _sole: int  # the id of the one optimizer that has stepped in this training, or 0
    @property
    def _in_step(self) -> bool:
        """Whether the loader gave just one item since the batch before."""
    def begin(self, since: int, source: PassBase | None, model: ModelBase | None, /) -> None: ...
    def end(self, status: int, /) -> None: ...
    def call(self, start: int, /) -> None:
        """One of the batch's calls began."""
    def end_forward(self, now: int, /) -> None:
        """Something else begins `now`, or with 0, has been going on."""

@final
class Sizes:
    """Of what a loader has given, and no batch has yet taken. `rows` is its batch size."""

    def __new__(cls, rows: int, /) -> Self: ...
    def __len__(self) -> int: ...

class WorkBase:
    needs_calls: bool  # no batch has come from a loader
    _given: object  # the loss as the program knows it, before a wrapper scaled it
    def forget(self) -> None: ...
    def learn(self, batches: BatchesBase, /) -> None:
        """Log the size of a batch whose loss is not seen."""

class LoopBase:
    resting: Flag  # a framework's adapter is recording its fit
    _busy: Flag  # inside a call whose own calls are not phases
    _calls: Outermost
    _has_grad: Callable[[], bool]
    _call: object  # who is to hear when the latest call returned
    _thread: int
    _shared: bool  # another thread trains too
    _retired: bool  # the program records its own batches
    _in_forward: bool  # so a call is the open batch's
    _stepping: bool  # an optimizer's step is under way
    _fetched_at: int
    def fetch(self, iterator: object, /) -> Sequel | None: ...
    def forward(self, module: object, args: object = None, /) -> None: ...
    def backward(self, /, *args: object, **kwargs: object) -> Sequel | None: ...
    def begin_step(self, optimizer: object, args: object, kwargs: object, /) -> None: ...
    def end_step(self, optimizer: object, args: object, kwargs: object, /) -> None: ...
    def _begin_call(self, module: object, inputs: object, /) -> None:
        """One whose return is told to `Outermost.see_return`."""
    def _see_return(self) -> None:
        """Note when the latest call returned, unless that is done."""
    def _join_batch(self, head: int, model: ModelBase | None, since: int, /) -> bool:
        """The undecided acts from `head` on train. Record them, in the open batch or a new one."""
    def _end_batch(self, status: int = ..., /) -> None: ...

class LightningBase:
    """The hooks that every batch of a Lightning fit calls."""

    _trainer: Any
    _module: Any
    _batches: Any  # whose `processed` is the next step
    _rows: int | None  # the loader's batch size, or None if there are several loaders
    _timing_input: bool
    _starting_loader: Flag
    _loader_start_ns: int  # how long that took, until a fetch has counted it
    _prefetched: bool
    def _before_fetch(self) -> None: ...
    def _after_fetch(self) -> None: ...
    def begin_batch(self) -> None: ...
    def end_batch(self, trainer: object, outputs: object, batch: object, /) -> None: ...
    def begin_backward(self) -> None: ...
    def end_backward(self) -> None: ...
    def begin_step(self) -> None: ...
    def _training_step(self) -> Sequel: ...
    def _optimizer_step(self) -> Sequel: ...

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

class Sequel:
    """What a native hook gives in place of a generator: the part that follows the call."""

def pause_compiler_with(function: Callable[[Any], object]) -> None:
    """`function` sets what compiles this thread's frames, and returns what did before."""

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
