"""Works out the spans of a plain PyTorch loop from the calls that it makes.

A fetch or a forward pass does not say whether it is training: only a backward pass does. So the
first batch of each pass over a loader is recorded in hindsight, and those after it as they happen.
"""

import sys
import weakref
from collections.abc import Callable
from threading import get_ident
from time import monotonic_ns
from types import FrameType, FunctionType, ModuleType
from typing import Any

from stepring.adapters.torch._collectives import record_collectives
from stepring.adapters.torch._modules import Modules
from stepring.model import ABORTED, OK, SKIPPED
from stepring.recording import Around, Flag, Recorder, StepMachine, guarded_and_retried


class Loop:
    """Follows one thread. Times are `monotonic_ns()`, with 0 for none."""

    def __init__(self, find_recorder: Callable[[], Recorder | None]) -> None:
        self.watch: Callable[[], object] = lambda: None  # the calls of modules
        self.unwatch: Callable[[], object] = lambda: None  # None if we were not watching
        self.grad_is_on: Callable[[], bool] = lambda: True
        self.resting = Flag()  # a framework's adapter is recording its fit
        self._find_recorder = find_recorder
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._is_trainable = Modules().is_trainable
        self.forget()

    def forget(self) -> None:
        """Start afresh: the recorder is closing, or this is a forked child."""
        self.unwatch()
        self._steps = StepMachine(self._recover)
        self._thread = get_ident()
        self._busy = Flag()  # inside a call whose own calls are not phases
        self._retired = False  # the program records its own batches
        self._feeds: set[int] = set()  # the iterators that are known to feed training
        self._fetched: set[int] = set()  # those that gave the coming or open batch
        self._stepped: set[int] = set()  # the optimizers that are done with the open batch
        self._steady = self._learned = False
        self._last = self._pass_since = self._wait_until = 0
        self._forget_calls()

    def _forget_calls(self) -> None:
        """Drop what is not yet recorded."""
        self._wait_since = self._calls_since = 0  # a wait for input, and module calls
        self._ran_model = self._in_eval_mode = False  # what those calls were
        self._step_frame: FrameType | None = None  # of the optimizer's step that is under way

    def _recover(self) -> None:
        self._forget_calls()
        if self._learned:  # a fetch may have been missed, so the next forward pass ends the batch
            self._fetched.clear()
        self._learned = True  # and so does any fetch
        if self._steps.recording and not (self.resting or self._retired):
            self.watch()

    def rest(self) -> None:
        self._settle()
        self.unwatch()

    @guarded_and_retried
    def _close(self, error: BaseException | None) -> None:
        if error is not None and self._steps.in_batch:
            self._end_batch(self._steps.status_after(error) or ABORTED)
        self._settle()
        self.forget()

    def _connect(self) -> bool:
        if not self._steps.recording and (recorder := self._find_recorder()) is not None:
            self._steps.join(recorder, self._close)
            record_collectives()
        return self._steps.recording

    def _is_ours(self) -> bool:
        """Whether batches are ours to record."""
        if self._retired or not (self._steps.recording or self._connect()):
            return False
        if not self._steps.program_records_batches():
            return True
        self._retired = True
        self._end_batch(SKIPPED)
        self.unwatch()
        return False

    def _is_idle(self) -> bool:
        """Whether this is the thread that trains, and it is in no call that we are timing."""
        return not (self._busy or self.resting or self._step_frame) and get_ident() == self._thread

    def add_optimizer(self, optimizer: object, /, *args: object, **kwargs: object) -> Around:
        """The first sign of training. Opening now puts the rest of start-up in the record."""
        _, error = yield None
        if error is not None:
            return
        self._optimizers[id(optimizer)] = optimizer
        if self._busy or self.resting or self._step_frame or self._retired:
            return
        self._thread = get_ident()
        if not _program_imports_stepring():  # or it may be about to give options of its own
            self._connect()
        if self._steps.phase != "FORWARD":
            self.watch()

    # The wait for input.

    def start_pass(self) -> Around:
        if self._is_idle():
            began = monotonic_ns()  # a loader starts its workers in iter()
            iterator, error = yield None
            if error is None:
                self._feeds.discard(id(iterator))
                self._fetched.discard(id(iterator))
                self._pass_since = began

    def fetch(self, iterator: object) -> Around:
        if self.resting or get_ident() != self._thread:
            return
        key, steps = id(iterator), self._steps
        if self._step_frame:  # the step raised, or its closure reads a loader
            self._leave_step(ABORTED)
        if self._busy or self._retired:
            return
        if steps.in_batch:
            if self._fetched and not self._learned and key not in self._fetched:
                return  # a second loader, read in mid-batch
            self._end_batch()
        if self._calls_since:
            self._count_as_validation()
        self.unwatch()  # a data set's transforms may be modules
        self._fetched.add(key)
        self._steady = key in self._feeds and self.grad_is_on()
        if self._steady:
            steps.end("VALIDATION", OK, self._last)
        if self._steady and not steps.program_records("DATA"):
            steps.begin_fetch()
        elif not self._wait_since:
            self._wait_since = self._pass_since or monotonic_ns()
        self._pass_since = 0
        _, error = yield self._busy
        self._wait_until = monotonic_ns()
        if error is None:
            steps.end("DATA")
        else:
            if "DATA" in steps:
                steps.end_fetch(error)
            if "VALIDATION" in steps:
                self._last = self._wait_until
                steps.end("VALIDATION", OK, self._last)
            self._fetched.clear()
            self._wait_since, self._steady = 0, False
        if steps.recorder is not None or self._optimizers:
            self.watch()

    # Forward passes.

    def forward(self, module: Any, args: object = None) -> None:
        if self._busy or self.resting or self._step_frame or get_ident() != self._thread:
            return
        trainable, grad = self._is_trainable(module), self.grad_is_on()
        training = trainable and grad and module.training
        if self._steps.in_batch:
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
                self.unwatch()  # the next fetch or backward pass will tell

    def call_compiled(self, module: object, /, *args: object, **kwargs: object) -> Around:
        """A compiled module warns if it finds a global hook, so we stop watching meanwhile."""
        if get_ident() != self._thread or self.unwatch() is None:
            return
        self.watch()
        self.forward(module)
        if self.unwatch() is not None:
            yield None
            self._last = monotonic_ns()
            self.watch()

    def _begin_forward(self, since: int = 0) -> None:
        """It lasts until the backward pass, so it takes in the loss."""
        self.unwatch()
        self._calls_since, self._ran_model, self._in_eval_mode = 0, False, False
        self._steps.begin_phase("FORWARD", since)

    def _count_as_validation(self) -> None:
        """No backward pass came for the latest calls."""
        ours = self._ran_model and not self._retired and self._connect()
        if ours and not self._steps.program_records("VALIDATION"):
            self._steps.begin("VALIDATION", self._wait_since or self._calls_since)
        if self._fetched:
            self._last = monotonic_ns()
            self._feeds -= self._fetched
        self._fetched.clear()
        self._forget_calls()

    # Batches.

    def _begin_batch(self) -> bool:
        if not self._is_ours():
            return False
        steps = self._steps
        if "VALIDATION" in steps:
            self._last = min(self._last, self._wait_since or self._calls_since or self._last)
            steps.end("VALIDATION", OK, self._last)
        if self._wait_since and not steps.program_records("DATA"):
            steps.begin_fetch(since_ns=self._wait_since)
            steps.end("DATA", OK, self._wait_until)
        self._learned, self._wait_since = False, 0
        self._stepped.clear()
        steps.begin_batch(None, None, self._calls_since)
        return True

    def _begin_learning(self, phase: str) -> bool:
        """A backward pass or an optimizer's step shows that this is a training batch."""
        if self._step_frame:
            self._leave_step_that_raised()
        if self._busy or self.resting or self._step_frame:
            return False
        if not self._steps.in_batch:
            self._thread = get_ident()
            if phase == "BACKWARD" and not self._calls_since:  # compiled, or with no module
                self._calls_since = self._wait_until if self._fetched else self._last
            if not self._begin_batch():
                return False
            if self._calls_since:
                self._begin_forward(self._calls_since)
        elif get_ident() != self._thread or not (self._learned or self._is_ours()):
            return False
        self._feeds |= self._fetched
        self._learned = self._steady = True
        self._steps.begin_phase(phase)
        return True

    def backward(self) -> Around:
        if self._begin_learning("BACKWARD"):
            _, error = yield self._busy
            if error is None:
                self._steps.end("BACKWARD")
            self._last = monotonic_ns()
            if error is not None:
                self._end_batch(self._steps.status_after(error))
            self.watch()

    def pipeline_step(self, training: bool) -> Around:
        """All its microbatches are one batch, which begins before the stage waits for any."""
        if self._step_frame:
            self._leave_step_that_raised()
        if self._busy or self.resting or self._step_frame:
            return
        self._thread = get_ident()
        if self._learned or not training:
            self._end_batch()
        if not training:
            self._calls_since = self._calls_since or monotonic_ns()
            self._ran_model = self._in_eval_mode = True
            self._count_as_validation()
        else:
            if self._in_eval_mode and not self._fetched:
                self._count_as_validation()
            if not (self._steps.in_batch or self._begin_batch()):
                return
            self._steps.end_phase()
            self._forget_calls()
            self._feeds |= self._fetched
            self._learned = self._steady = True
        self.unwatch()
        _, error = yield self._busy
        self._last = monotonic_ns()
        if error is not None:
            self._end_batch(self._steps.status_after(error))
        self.watch()

    def begin_step(self, optimizer: object, args: object, kwargs: object) -> None:
        if self._begin_learning("OPTIMIZER"):
            self._step_frame = sys._getframe(1)
            self.unwatch()

    def end_step(self, optimizer: object, args: object, kwargs: object) -> None:
        if not self._step_frame or get_ident() != self._thread:
            return
        self._stepped.add(id(optimizer))
        if sys._getframe(1) is self._step_frame:  # else one optimizer is inside another
            self._leave_step(OK)
            if len(self._stepped) >= len(self._optimizers):
                self._end_batch()

    def _leave_step_that_raised(self) -> None:
        """No hook says so, but its frame is no longer on the stack."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self._step_frame:
            frame = frame.f_back
        if frame is None and get_ident() == self._thread:
            self._end_batch(ABORTED)

    def _leave_step(self, status: int) -> None:
        self._step_frame = None
        self._steps.end_phase(status)
        self._last = monotonic_ns()
        self.watch()

    def _end_batch(self, status: int | None = None) -> None:
        if self._step_frame:
            self._leave_step(status or ABORTED)
        if self._steps.in_batch:
            if status is None:
                status = OK if self._learned else SKIPPED
            if self._steps.phase is not None:
                self.watch()
            self._fetched.clear()
            self._steps.end_batch(status, self._last if status == OK else 0)

    def _settle(self) -> None:
        """End what is open, each span when it was last seen at work."""
        self._end_batch()
        if self._calls_since:
            self._count_as_validation()
        self._steps.end("VALIDATION", OK, self._last)

    # Checkpoints: what `Saves` needs of a loop.

    def before_save(self) -> tuple[StepMachine, Flag] | None:
        """Where to record a save that begins now, and the flag to hold meanwhile, if it is ours."""
        steps = self._steps
        left_alone = self._retired or steps.program_records("CHECKPOINT")
        if left_alone or not steps.recording or not self._is_idle():
            return None
        if steps.phase is None and (steps.in_batch or not self._fetched or "VALIDATION" in steps):
            self._settle()
        return steps, self._busy


def _program_imports_stepring() -> bool:
    for value in list(getattr(sys.modules.get("__main__"), "__dict__", {}).values()):
        if issubclass(type(value), ModuleType | type | FunctionType):
            home = vars(value).get("__name__") or getattr(value, "__module__", None)
            if isinstance(home, str) and home.partition(".")[0] == "stepring":
                return True
    return False
