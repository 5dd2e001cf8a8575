"""What is known of a loop: its recorder, the thread that trains, and what that has open."""

import sys
import threading
import weakref
from collections.abc import Callable
from threading import get_ident
from time import monotonic_ns
from types import FrameType

from stepring.adapters.torch.loop._acts import Pass
from stepring.adapters.torch.loop._autograd import Autograd
from stepring.adapters.torch.loop._batches import Batches
from stepring.adapters.torch.loop._doubts import Doubts
from stepring.adapters.torch.loop._modules import Models
from stepring.adapters.torch.loop._undecided import Undecided
from stepring.adapters.torch.loop._work import Work
from stepring.model import ABORTED, SECOND, SKIPPED, UNFOLLOWED_THREAD
from stepring.recording import (
    Flag,
    LoopBase,
    Outermost,
    Recorder,
    StepMachine,
    guarded,
    guarded_and_retried,
)


class Follower(LoopBase):
    """Follows one thread. Times are `monotonic_ns()`, with 0 for none."""

    def __init__(
        self, find_recorder: Callable[[], Recorder | None], on_connect: Callable[[], object]
    ) -> None:
        self.resting = Flag()
        self._find_recorder, self._on_connect = find_recorder, on_connect
        self._models = Models()
        self.work = Work(self.resting)
        self._at_thread_end = threading.local()
        self._calls = Outermost({}, int)
        self.see_with(self._calls, Autograd())

    def see_with(self, calls: Outermost, autograd: Autograd) -> None:
        self._calls.leave()
        self._calls.unwatch()
        self._calls, self._autograd, self._has_grad = calls, autograd, autograd.is_on
        self.forget()

    def forget(self) -> None:
        """Start afresh: the recorder is closing, or this is a forked child."""
        self._calls.leave()
        self._calls.unwatch()
        self.work.forget()
        self._steps = StepMachine(self._recover)
        self._doubts = Doubts(self._steps)
        self._batches = Batches(self._steps, self._models, self._doubts)
        self._thread, self._shared = get_ident(), False
        self._busy, self._retired = Flag(), False
        self._passes: dict[int, Pass] = {}  # by the id of the iterator
        self._fetches_before_step = False
        self._forget_calls()

    def _forget_calls(self) -> None:
        """Drop what is not yet recorded."""
        self._undecided = Undecided(self._steps, self._models, self._doubts, self._make_way)
        self._undecided.first_batch = not self._batches.count
        self._call = None
        self._in_forward = self._stepping = False
        self._fetched_at = 0

    def _recover(self) -> None:
        self._calls.leave()
        self._forget_calls()
        self._batches.lose_track()
        if self._steps.recording and not (self.resting or self._retired):
            self._calls.watch()

    def rest(self) -> None:
        self._settle()
        self._calls.unwatch()

    @guarded_and_retried
    def _close(self, error: BaseException | None) -> None:
        if error is not None and self._steps.in_batch:
            self._end_batch(self._steps.status_after(error) or ABORTED)
        self._settle()
        self.forget()

    def _connect(self) -> bool:
        if not self._steps.recording and (recorder := self._find_recorder()) is not None:
            self._steps.join(recorder, self._close)
            self._on_connect()
        return self._steps.recording

    def _retire(self) -> None:
        self._retired = True
        self._end_batch(SKIPPED)
        self._calls.leave()
        self._calls.unwatch()

    def _is_idle(self) -> bool:
        """Whether this is the thread that trains, and it is in no call that we are timing."""
        return not (self._busy or self.resting or self._stepping) and get_ident() == self._thread

    def _is_in_call(self) -> bool:
        return self._call is not None and not self._calls.returned

    # Which thread.

    def _take_over(self) -> bool:
        """Follow this thread from now on, unless the one that we follow is training."""
        batches, steps = self._batches, self._steps
        if any(each.ident == self._thread for each in threading.enumerate()):
            lately = self._shared and monotonic_ns() - batches.last < SECOND
            if lately or self._in_forward or self._is_in_call() or steps.phase or "DATA" in steps:
                return False
        self._settle()
        self._thread, batches.renewed = get_ident(), True
        token = vars(self._at_thread_end).setdefault("token", set())
        weakref.finalize(token, self._thread_ends, self._thread).atexit = False
        return True

    @guarded
    def _thread_ends(self, thread: int) -> None:
        """Only that thread can end its spans."""
        if thread == self._thread == get_ident() != threading.main_thread().ident:
            self._settle()

    def _follows_this_thread(self) -> bool:
        """It trains. If it cannot be followed, the record says so."""
        if get_ident() == self._thread:
            return True
        lately = self._batches.count and monotonic_ns() - self._batches.last < SECOND
        alive = any(each.ident == self._thread for each in threading.enumerate())
        if not (lately and alive) and self._take_over():
            return True
        if not self._shared and self._connect():
            self._shared = True
            self._steps.mark(UNFOLLOWED_THREAD)
        return False

    # Ending what is open.

    def _leave_step_that_raised(self) -> None:
        """No hook says so, but its frame is no longer on the stack."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and not self._calls.is_step(frame):
            frame = frame.f_back
        if frame is None and get_ident() == self._thread:
            self._end_batch(ABORTED)

    def _make_way(self) -> bool:
        self._end_batch()
        return not self._retired and self._connect()

    def _settle(self) -> None:
        """End what is open, each span when it was last seen at work."""
        self._see_return()
        self._end_batch()
        self._undecided.settle()
        self._doubts.settle()
