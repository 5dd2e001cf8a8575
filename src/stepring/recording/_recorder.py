"""The recorder: the calls that a program makes, and its life from opening to closing."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar

from stepring._warn import warn_once
from stepring.config import (
    Config,
    Options,
    announce,
    distributed_rank,
    make_run_directory,
    resolve_settings,
    shown,
    withdraw,
)
from stepring.model import FAILED, OK
from stepring.recording._checkpoint import Checkpoint
from stepring.recording._connection import Connection
from stepring.recording._exceptions import (
    cause_of,
    describe_exception,
    hook_failure_listeners,
    is_asynchronous,
    is_failure,
    outcome_of,
)
from stepring.recording._losses import warn_of_loss
from stepring.recording._torch_compile import hide_from_torch_compile
from stepring.recording._wrappers import TimedIterable, decorate, timed
from stepring.recording._writer import LOSSES, Span, Tracer, with_fast_calls
from stepring.recording.pauses import record_pauses, stop_recording_pauses
from stepring.recording.process import ExitWatch

_T = TypeVar("_T")

_SEEN = "_stepring_recorded"  # on an exception; holding it instead would keep its frames alive


@with_fast_calls
class Recorder(Tracer):
    """Records the events of one process. Get it from `stepring.start()`.

    Any thread may use it, and none of its calls raises for a failure of its own.
    """

    __slots__ = (
        "__weakref__",
        "_before_close",
        "_config",
        "_connection",
        "_exceptions",
        "_final_stats",
        "_flushed",
        "_forked_from",
        "_holders",
        "_identity",
        "_kept",
        "_older_exception",
        "_rank_settled",
        "_stopped",
    )

    def __init__(self, config: Config) -> None:
        hide_from_torch_compile(Recorder)
        self._config = config
        self._identity = config.identity
        self._infers = config.hyperpod_ranks is None  # its agent knows no such event
        self._holders = 1
        self._kept = False  # one of the holders is auto-instrumentation, until exit
        self._before_close: Callable[[BaseException | None], None] | None = None
        self._connection: Connection | None = None
        self._forked_from: Connection | None = None
        self._rank_settled = config.options.rank is not None and not config.identity.child
        self._exceptions = 0
        self._older_exception = id(sys.exception())
        self._stopped = False  # training was told to stop early
        self._flushed = True
        self._final_stats = dict.fromkeys(("recorded", "unsent", "rejected", *LOSSES), 0)

    @property
    def path(self) -> str:
        """The run directory."""
        return self._identity.path

    def iterate(self, iterable: Iterable[_T], /) -> TimedIterable[_T]:
        """`iterable`, with each wait for an item recorded as a `DATA` span."""
        self.span("DATA")  # naming it tells auto-instrumentation to leave it to the program
        return timed(self, iterable)

    def checkpoint(self, step: int | None = None) -> Checkpoint:
        """A `CHECKPOINT` span; its `until(future)` adds the part that runs in the background."""
        self.span("CHECKPOINT")  # as in iterate()
        return Checkpoint(self, step)

    def flush(self, timeout: float | None = None) -> bool:
        """Wait until all so far is journalled and exported, and say whether it is.

        With no timeout, it waits for as long as delivery makes progress.
        """
        connection = self._connection
        return self._flushed if connection is None else connection.flush(timeout)

    def stats(self) -> dict[str, int]:
        """This process's counts of events: `recorded`, `dropped`, `unsent` and more."""
        status = self._status()
        if status is None:
            return dict(self._final_stats)
        exports = self._connection is not None and self._connection.exports
        return {
            "recorded": status["recorded"],
            "unsent": max(status["recorded"] - status["exported"], 0) if exports else 0,
            "rejected": status["rejected"],
            **status["losses"],
        }

    def close(self) -> None:
        """Undo one `start()`. The last waits up to `shutdown_timeout` for delivery.

        In an `except` or `finally` clause, the exception is what the run ends with.
        """
        self._release(self._exception_in_flight())

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._release(error)

    def __repr__(self) -> str:
        return f"<stepring.Recorder of rank {self._identity.rank} in {self.path!r}>"

    # A model or data set that holds a recorder must stay copyable; _pickled.py does the rest.

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    # Opening and closing.

    def _connect(self) -> None:
        forked, self._forked_from = self._forked_from, None
        try:
            if forked is None:
                self._identity = self._identity._replace(path=make_run_directory(self.path))
            self._connection = Connection(self, self._config, self._identity, forked)
        except BaseException as error:
            self._close()
            self._flushed = False
            if not isinstance(error, Exception) or is_asynchronous(error):
                raise
            warn_once("start", f"nothing is recorded, and training goes on: {error}")
            return
        if self._config.options.device_timing and forked is None:
            from stepring.recording._device_timer import DeviceTimer

            self._timer = DeviceTimer(partial(self._record, "DEVICE_TIME"))
        if self._config.options.pauses and forked is None:
            record_pauses(self)
        self._announce()
        _exit_watch.arm()

    def _announce(self) -> None:
        if self._connection is not None and not self._identity.child:
            announce(self._config, self._identity, self._connection.process)

    def _join(self, given: Mapping[str, object], rank: int | None) -> None:
        in_force = {**self._config.options._asdict(), "run": self._identity.run}
        for name, value in given.items():
            if name == "rank" and (not self._rank_settled or self._identity.child):
                continue
            held = self._identity.rank if name == "rank" else in_force[name]
            if value != held:
                raise ValueError(
                    f"a recorder is already open with {name}={shown(name, held)}, so it cannot"
                    f" be joined with {name}={shown(name, value)}. Leave the option out, give the"
                    " same value, or close the first recorder."
                )
        self._holders += 1
        if isinstance(told := given.get("rank"), int):
            self._become_rank(told)
        elif rank is not None and (not self._rank_settled or self._identity.child):
            self._become_rank(rank)

    def _become_rank(self, rank: int) -> None:
        self._identity = self._identity._replace(rank=rank, child=False)
        self._rank_settled = True
        if self._forked_from is not None:
            self._connect()
        elif self._connection is not None:
            self._connection.become_rank(rank)
            self._announce()

    def _release(self, error: BaseException | None, *, everyone: bool = False) -> None:
        global current
        with lock:
            if self._holders == 0:
                return
            self._status_after(error)
            self._holders = 0 if everyone else self._holders - 1
            if self._holders > 0:
                return
            self._forked_from = None
            try:
                stop_recording_pauses()
                if self._before_close is not None:
                    self._before_close(error)
                if self._connection is not None:
                    self._shut_down(self._connection, error)
            except Exception as failure:
                if is_asynchronous(failure):
                    raise
                warn_once("close", f"could not close cleanly: {failure!r}")
            finally:
                self._final_stats = self.stats()
                self._connection = self._timer = self._values = None
                self._close()
                if current is self:
                    current = None
                    withdraw(self._config)

    def _shut_down(self, connection: Connection, error: BaseException | None) -> None:
        self._on_first_batch()
        if self._timer is not None:
            self._timer.finish()
        if self._values is not None:
            self._values.finish()
        error = None if error is None else cause_of(error)
        outcome = outcome_of(error)
        attributes: dict[str, object] = {
            "stepring.outcome": "stopped" if self._stopped and outcome != "failed" else outcome
        }
        if error is not None and outcome != "finished":
            attributes |= describe_exception(error)
            attributes["stepring.exception"] = vars(error).get(_SEEN, ("", 0))[1]
        self._finish(FAILED if outcome == "failed" else OK, attributes)
        self._final_stats = self.stats()
        self._flushed = connection.close()

    def _exception_in_flight(self) -> BaseException | None:
        """Not one that was already being handled when the recorder opened, as in a retry."""
        error = sys.exception()
        return None if id(error) == self._older_exception else error

    def _after_fork(self) -> None:
        """The child gets a ring of its own if it ever records anything."""
        if self._timer is not None:
            self._timer.abandon()
        if self._values is not None:
            self._values.abandon()
            self._values = None
        if self._connection is not None:
            self._identity = self._identity._replace(child=True, parent=self._connection.process)
            self._forked_from, self._connection = self._connection, None
        # An inherited process group says nothing about the child.
        self._rank_settled = distributed_rank() is not None

    # For the step machine.

    @property
    def _programs_holds(self) -> int:
        """The `start()` calls not yet undone, less the one that keeps it open until exit."""
        return max(self._holders - self._kept, 0)

    def _status_after(self, error: BaseException | None) -> int:
        """The status of a span that `error` leaves. Records the exception, the first time."""
        if error is None or not is_failure(error):
            return OK
        try:
            error = cause_of(error)
            if self._forked_from is not None:
                self._on_closed()
            if (
                self._connection is not None
                and vars(error).get(_SEEN, ("",))[0] != self._connection.process
            ):
                self._exceptions += 1
                vars(error)[_SEEN] = (self._connection.process, self._exceptions)
                attributes = describe_exception(error) | {"stepring.exception": self._exceptions}
                self._record("EXCEPTION_DETECTED", None, attributes)
        except Exception as failure:
            if is_asynchronous(failure):
                raise
            warn_once("exception", f"could not record an exception: {type(failure).__name__}")
        return FAILED

    # Called by the native code.

    def _decorate(self, span: Span, function: Callable[..., Any]) -> Callable[..., Any]:
        return decorate(span, function)

    def _on_first_batch(self) -> None:
        if not self._rank_settled and (rank := distributed_rank()) is not None:
            self._become_rank(rank)

    def _on_closed(self) -> bool:
        """Opens a forked child's ring. True if this recorder will never have one again."""
        if self._final_stats["recorded"] > 0:
            warn_once("closed", "events given to a recorder after it was closed are not recorded")
            return True
        with lock:  # another thread may be connecting
            if self._forked_from is not None:
                self._connect()
        return self._config.options.disabled or not self._flushed

    def _on_long_wait(self) -> None:
        warn_once(
            "waiting",
            f'training has waited 10 s for the flusher, as on_full="wait" asks. Is the file system'
            f" of {self.path} responding?",
        )

    def _on_loss(self, loss: str, culprit: object) -> None:
        # A journal that cannot be written has a warning of its own, which covers the drops.
        status = self._status()
        if loss == "dropped" and status is not None and status["journal_error"]:
            self._report_journal_error()
        else:
            warn_of_loss(loss, culprit)


# The one recorder that a process has open, and what a fork or an exit does to it.

# Both are replaced, so they are used as `_recorder.lock` and never imported by name.
lock = threading.RLock()  # held to open, join or close a recorder
current: Recorder | None = None


def current_recorder() -> Recorder | None:
    return current


def current_options() -> Options:
    """The open recorder's options, else the environment's. A bad one raises ValueError."""
    return (resolve_settings({}, os.environ) if current is None else current._config).options


def record_exec(event: str) -> None:
    if current is not None and current._connection is not None:  # a fork that only execs has none
        with contextlib.suppress(Exception):
            current._record(event)


def _on_hook_failure(error: BaseException) -> None:
    if current is not None:
        current._record("HOOK_FAILED", None, describe_exception(error))


def _on_uncaught(error: BaseException) -> None:
    if current is not None:
        current._status_after(error)


def _on_exit(error: BaseException | None) -> None:
    if current is not None:
        error = current._exception_in_flight() if error is None else error
        current._release(error, everyone=True)


def _after_fork() -> None:
    global lock
    lock = threading.RLock()  # another thread may have held it
    if current is not None:
        current._after_fork()


hook_failure_listeners.append(_on_hook_failure)
_exit_watch = ExitWatch(_on_uncaught, _on_exit)
os.register_at_fork(after_in_child=_after_fork)
