"""The per-event calls."""

from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, Generic, Self, SupportsIndex, TypedDict, TypeVar, final, type_check_only

from stepring.recording._device_timer import DeviceTimer

_T = TypeVar("_T")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type[Tracer])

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
    step: int
    """The number of the next batch. Assign to it when resuming."""

    def emit(self, name: str, /, step: SupportsIndex | None = None, **attributes: object) -> None:
        """Record one event. `X_START` and `X_END` pair into a span `X`."""
    def span(self, name: str, /, step: SupportsIndex | None = None, **attributes: object) -> Span:
        """A context manager and decorator that records a span. It can be kept and shared."""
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
    def _names_used(self) -> dict[str, object]:
        """The table of the names that have been given. Only read it."""
    def _forget_names(self) -> None: ...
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
    ) -> None: ...
    def _begin(self) -> None: ...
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

def with_fast_calls(cls: _Class) -> _Class: ...
def sweep(directory: bytes, keep: str, timeout: float) -> None:
    """Drain and remove the rings that have no writer or flusher, but those with key `keep`."""

def uses_cycle_counter() -> bool: ...
