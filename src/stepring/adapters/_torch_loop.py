"""Works out the spans of a plain PyTorch loop from the calls that it makes.

A fetch or a forward pass does not say whether it is training: only a backward pass does. So the
first batch of each pass over a loader is recorded in hindsight, and those after it as they happen.
"""

import sys
import weakref
from collections.abc import Callable
from threading import get_ident
from time import monotonic_ns
from types import FrameType
from typing import Any

from stepring.adapters._torch_modules import Modules
from stepring.adapters._torch_share import Share
from stepring.recording._checkpoint import Checkpoint
from stepring.recording._recorder import Recorder
from stepring.recording._status import ABORTED, OK, SKIPPED

__all__ = ["Loop"]


class Loop:
    """Follows one thread. Times are `monotonic_ns()`, with 0 for none."""

    def __init__(
        self,
        find_recorder: Callable[[], Recorder | None],
        grad_is_on: Callable[[], bool],
        *,
        watch: Callable[[], object],
        unwatch: Callable[[], object],
    ) -> None:
        self._share = Share(find_recorder, self._close)
        self._grad_is_on = grad_is_on
        self._watch, self._unwatch = watch, unwatch  # the calls of modules
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._is_trainable = Modules().is_trainable
        self._resting = 0
        self.busy = 0  # inside a call whose own calls are not phases
        self.forget()

    def forget(self) -> None:
        """Start afresh: the recorder is closing, or this is a forked child."""
        self._unwatch()
        self.thread = get_ident()
        self.busy = self._resting
        self._share.forget()
        self._retired = False  # the program records its own batches
        self._feeds: set[int] = set()  # the iterators that are known to feed training
        self._fetched: set[int] = set()  # those that gave the coming or open batch
        self._steady = self._fetching_live = self._validating = False
        self._in_batch = self._in_forward = self._learned = False
        self._stepped: set[int] = set()
        self._step_depth = 0
        self._step_frame: FrameType | None = None
        self._pass_since = self._wait_since = self._wait_until = 0  # a wait not yet recorded
        self._calls_since = 0  # module calls not yet recorded
        self._ran_model = self._in_eval_mode = False  # what those were
        self._last = 0

    def rest(self) -> None:
        if not self._resting:
            self._settle()
            self._unwatch()
            self._share.before_adapter()
        self._resting += 1
        self.busy += 1

    def resume(self) -> None:
        self._resting -= 1
        self.busy -= 1
        self._share.after_adapter(outermost=not self._resting)

    def _close(self, error: BaseException | None) -> None:
        if error is not None and self._in_batch and self._share.recorder is not None:
            self._end_batch(self._share.recorder._status_after(error) or ABORTED)
        self._settle()
        self.forget()

    def _is_ours(self) -> bool:
        """Whether batches are ours to record."""
        if self._retired or not self._share.connect():
            return False
        if not self._share.program_records_batches():
            return True
        self._retired = True
        self._end_batch(SKIPPED)
        self._unwatch()
        return False

    def add_optimizer(self, optimizer: object) -> None:
        """The first sign of training. Opening now puts the rest of start-up in the record."""
        self._optimizers.add(optimizer)
        if self.busy or self._retired:
            return
        self.thread = get_ident()
        self._share.connect_early()
        if not self._in_forward:
            self._watch()

    # The wait for input.

    def start_pass(self, iterator: object, began: int) -> None:
        self._feeds.discard(id(iterator))
        self._fetched.discard(id(iterator))
        self._pass_since = began  # a loader starts its workers in iter()

    def begin_fetch(self, iterator: object) -> bool:
        key = id(iterator)
        if self._step_depth:  # the step raised, or its closure reads a loader
            self._leave_step(ABORTED)
        if self.busy or self._retired:
            return False
        if self._in_batch:
            if self._fetched and not self._learned and key not in self._fetched:
                return False  # a second loader, read in mid-batch
            self._end_batch()
        if self._calls_since:
            self._count_as_validation()
        self._unwatch()  # a data set's transforms may be modules
        self.busy += 1
        self._fetched.add(key)
        self._steady = key in self._feeds and self._grad_is_on()
        self._fetching_live = self._steady and "DATA" not in self._share.programs_names
        if self._steady and self._validating:
            self._end_validation()
        if self._fetching_live:
            self._share.record("DATA_START")
        elif not self._wait_since:
            self._wait_since = self._pass_since or monotonic_ns()
        self._pass_since = 0
        return True

    def end_fetch(self, error: BaseException | None) -> None:
        self.busy -= 1
        if self._fetching_live:
            self._share.record("DATA_END", None, None, self._share.status_of(error))
        self._wait_until = monotonic_ns()
        if error is not None:
            if self._validating:
                self._last = monotonic_ns()
                self._end_validation()
            self._fetched.clear()
            self._wait_since, self._steady = 0, False
        if self._share.recorder is not None or self._optimizers:
            self._watch()

    # Forward passes.

    def forward(self, module: Any) -> None:
        trainable, grad = self._is_trainable(module), self._grad_is_on()
        training = trainable and grad and module.training
        if self._in_batch:
            if self._fetched:
                if trainable and grad:
                    self._begin_forward()
                return
            if not trainable:
                return
            self._end_batch()  # with no loader, each accumulated pass is a batch
        if training and not self._fetched and self._in_eval_mode:
            self._count_as_validation()
        if training and self._steady:
            if self._begin_batch():
                self._begin_forward(self._calls_since)
            return
        if trainable or self._calls_since or self._fetched:
            self._last = monotonic_ns()
            self._calls_since = self._calls_since or self._last
        if trainable:
            self._ran_model = True
            self._in_eval_mode |= not module.training
            if grad and self._fetched:
                self._unwatch()  # the next fetch or backward pass will tell

    def enter_compiled(self, module: object) -> bool:
        """Stop watching for the length of a compiled module's call. True if we were."""
        if get_ident() != self.thread or self._unwatch() is None:
            return False
        self._watch()
        if not self.busy:
            self.forward(module)
        return self._unwatch() is not None

    def leave_compiled(self) -> None:
        self._last = monotonic_ns()
        self._watch()

    def _begin_forward(self, since: int = 0) -> None:
        """It lasts until the backward pass, so it takes in the loss."""
        self._unwatch()
        self._in_forward = True
        self._calls_since, self._ran_model, self._in_eval_mode = 0, False, False
        self._share.record("FORWARD_START", None, None, OK, since)

    def _count_as_validation(self) -> None:
        """No backward pass came for the latest calls."""
        ours = self._ran_model and not self._retired and self._share.connect()
        if ours and "VALIDATION" not in self._share.programs_names and not self._validating:
            self._validating = True
            self._share.record(
                "VALIDATION_START", None, None, OK, self._wait_since or self._calls_since
            )
        if self._fetched:
            self._last = monotonic_ns()
            self._feeds -= self._fetched
        self._fetched.clear()
        self._wait_since = self._calls_since = 0
        self._ran_model = self._in_eval_mode = False

    def _end_validation(self) -> None:
        self._validating = False
        self._share.record("VALIDATION_END", None, None, OK, self._last)

    # Batches.

    def _begin_batch(self) -> bool:
        if not self._is_ours():
            return False
        if self._validating:
            self._last = min(self._last, self._wait_since or self._calls_since or self._last)
            self._end_validation()
        if self._wait_since and "DATA" not in self._share.programs_names:
            self._share.record("DATA_START", None, None, OK, self._wait_since)
            self._share.record("DATA_END", None, None, OK, self._wait_until)
        self._share.begin_batch(self._calls_since)
        self._in_batch, self._learned, self._wait_since = True, False, 0
        return True

    def _begin_learning(self, *, after_forward: bool) -> bool:
        """A backward pass or an optimizer's step shows that this is a training batch."""
        if not self._in_batch:
            self.thread = get_ident()
            if after_forward and not self._calls_since:  # compiled, or written with no module
                self._calls_since = self._wait_until if self._fetched else self._last
            if not self._begin_batch():
                return False
            if self._calls_since:
                self._begin_forward(self._calls_since)
        elif not self._learned and not self._is_ours():
            return False
        if self._in_forward:
            self._in_forward = False
            self._share.record("FORWARD_END")
        self._feeds |= self._fetched
        self._learned = self._steady = True
        self.busy += 1
        return True

    def _leave_step_that_raised(self) -> None:
        """No hook says so, but its frame is no longer on the stack."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self._step_frame:
            frame = frame.f_back
        if frame is None and get_ident() == self.thread:
            self._end_batch(ABORTED)

    def begin_backward(self) -> bool:
        if self._step_depth:
            self._leave_step_that_raised()
        if self.busy or (self._in_batch and get_ident() != self.thread):
            return False
        if not self._begin_learning(after_forward=True):
            return False
        self._share.record("BACKWARD_START")
        return True

    def end_backward(self, error: BaseException | None) -> None:
        self.busy -= 1
        status = self._share.status_of(error)
        self._share.record("BACKWARD_END", None, None, status)
        self._last = monotonic_ns()
        if error is not None:
            self._end_batch(status)
        self._watch()

    def begin_step(self, optimizer: object) -> None:
        if self._step_depth:
            self._leave_step_that_raised()
        if self._step_depth:  # one optimizer inside another
            self._step_depth += get_ident() == self.thread
        elif self.busy or (self._in_batch and get_ident() != self.thread):
            return
        elif self._begin_learning(after_forward=False):
            self._step_depth, self._step_frame = 1, sys._getframe(2)  # the hook's caller
            self._unwatch()
            self._share.record("OPTIMIZER_START")

    def end_step(self, optimizer: object) -> None:
        if not self._step_depth or get_ident() != self.thread:
            return
        self._stepped.add(id(optimizer))
        if self._step_depth > 1:
            self._step_depth -= 1
            return
        self._leave_step(OK)
        if len(self._stepped) >= len(self._optimizers):
            self._end_batch()

    def _leave_step(self, status: int) -> None:
        self._step_depth, self._step_frame = 0, None
        self.busy -= 1
        self._share.record("OPTIMIZER_END", None, None, status)
        self._last = monotonic_ns()
        self._watch()

    def _end_batch(self, status: int | None = None) -> None:
        if not self._in_batch:
            return
        if self._step_depth:
            self._leave_step(status or ABORTED)
        if status is None:
            status = OK if self._learned else SKIPPED
        if self._in_forward:
            self._share.record("FORWARD_END", None, None, status)
            self._watch()
        self._share.record("BATCH_END", None, None, status, self._last if status == OK else 0)
        self._in_batch = self._in_forward = False
        self._fetched.clear()
        self._stepped.clear()

    def _settle(self) -> None:
        """End what is open, each span when it was last seen at work."""
        self._end_batch()
        if self._calls_since:
            self._count_as_validation()
        if self._validating:
            self._end_validation()

    # Checkpoints.

    def save(self, write: Callable[[], Any], path: str) -> Any:
        recorder = self._share.recorder
        if recorder is None or self._retired or "CHECKPOINT" in self._share.programs_names:
            return write()
        if not self._in_forward and (self._in_batch or not self._fetched or self._validating):
            self._settle()
        self.busy += 1
        try:
            with Checkpoint(recorder, None) as saving:
                result = write()
                future = getattr(result, "upload_completion", result)
                if in_background := hasattr(future, "add_done_callback"):
                    saving.until(future)
            if not in_background:
                recorder.emit("CHECKPOINT_SAVED", path=path)
            return result
        finally:
            self.busy -= 1
