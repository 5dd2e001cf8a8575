"""A checkpoint: the time that training is blocked, and the part that runs in the background."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from stepring._warn import warn_once
from stepring.model import FAILED, OK
from stepring.recording._exceptions import describe_exception, is_asynchronous
from stepring.recording._writer import Tracer


class Checkpoint:
    """The context manager that `Recorder.checkpoint()` returns."""

    def __init__(self, recorder: Tracer, step: int | None) -> None:
        self._recorder = recorder
        self._given_step = step
        self._step: int | None = None
        self._futures: list[Any] = []
        self._open = False

    def __enter__(self) -> Self:
        self._step = self._recorder._step_or_latest(self._given_step)
        self._recorder._record("CHECKPOINT_START", self._step)
        self._open = True
        return self

    def until(self, future: Any) -> None:
        """Record the time until `future` is done, and its outcome, as `CHECKPOINT_ASYNC`.

        It takes anything with `add_done_callback`: the futures of `concurrent.futures`, `asyncio`
        and PyTorch. Given several, the background part ends with the last.
        """
        if not hasattr(future, "add_done_callback"):
            warn_once(
                "until",
                f"until() takes a future, not {type(future).__name__}, so the background part of"
                " this checkpoint is not recorded",
            )
        elif self._open:
            self._futures.append(future)
        else:
            await_background(self._recorder, self._step, [future])

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._open = False
        futures, self._futures = self._futures, []
        if self._recorder._status_after(error) == FAILED:
            self._recorder._record("CHECKPOINT_SYNC_END", status=FAILED)
            return
        self._recorder._record(
            "CHECKPOINT_SYNC_END", None, {"stepring.background": True} if futures else None
        )
        # Only now, or a future that is already done would end the background part before it began.
        await_background(self._recorder, self._step, futures)


def await_background(
    recorder: Tracer,
    step: int | None,
    futures: list[Any],
    on_success: Callable[[], None] = lambda: None,
) -> None:
    """Record the end of a checkpoint's background part, once all of `futures` are done."""
    failures: list[dict[str, object]] = []
    countdown = list(range(len(futures)))  # pop() is atomic, and callbacks come on any thread

    def done(future: Any) -> None:
        if (failure := _failure_of(future)) is not None:
            failures.append(failure)
        if countdown.pop() == 0:
            attributes, status = (failures[0], FAILED) if failures else (None, OK)
            recorder._record("CHECKPOINT_ASYNC_END", step, attributes, status)
            if not failures:
                on_success()

    for future in futures:
        from stepring.recording._barrier import guarded  # which most programs never load

        try:
            future.add_done_callback(guarded(done))
        except Exception as error:
            if is_asynchronous(error):
                raise
            warn_once("until", f"cannot follow a checkpoint's future: {error!r}")


def _failure_of(future: Any) -> dict[str, object] | None:
    error = None
    if getattr(future, "_log_traceback", False):
        error = future._exception  # asyncio's exception() would silence its "never retrieved"
    elif hasattr(future, "exception") and not (hasattr(future, "cancelled") and future.cancelled()):
        error = future.exception()
    else:
        try:  # it was cancelled, or is PyTorch's: it is done, so this only raises what it holds
            (future.exception if hasattr(future, "exception") else future.wait)()
        except KeyboardInterrupt:
            raise
        except BaseException as raised:
            error = raised
    return describe_exception(error) if isinstance(error, BaseException) else None
