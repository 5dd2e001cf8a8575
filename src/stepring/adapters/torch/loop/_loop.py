"""A hook for each call that a loop makes of PyTorch."""

import sys
import weakref
from threading import get_ident
from time import monotonic_ns
from types import FrameType, FunctionType, ModuleType
from typing import Any

from stepring.adapters.torch.loop._acts import Fetch, Pass
from stepring.adapters.torch.loop._inference import Inference
from stepring.model import OK
from stepring.recording import Around, Flag, StepMachine

_GRAD_ARGUMENTS = ("outputs", "inputs", "grad_outputs", "retain_graph", "create_graph")


class _NoModule:
    training = True


_NO_MODULE = _NoModule()


class Loop(Inference):
    def add_optimizer(self, optimizer: object, /, *args: object, **kwargs: object) -> Around:
        """The first sign of training. Opening now puts the rest of start-up in the record."""
        _, error = yield None
        if error is not None:
            return
        self._models.add_optimizer(optimizer)
        if self._busy or self.resting or self._step_frame or self._retired or self._is_in_call():
            return
        if get_ident() != self._thread and not self._take_over():
            return
        self._batches.renewed |= not self._in_forward
        self._undecided.first_batch = True
        if not _program_imports_stepring():  # or it may be about to give options of its own
            self._connect()
        self._calls.watch()

    # The wait for input.

    def start_pass(self) -> Around:
        if self._is_idle():
            began = monotonic_ns()
            iterator, error = yield None
            if error is None:
                passes = {key: each for key, each in self._passes.items() if not each.is_over()}
                self._passes = passes | {id(iterator): Pass(iterator, began)}

    def fetch(self, iterator: object) -> Around:
        if self.resting or get_ident() != self._thread:
            return
        if self._step_frame:  # the step raised, or its closure reads a loader
            self._leave_step_that_raised()
        if self._busy or self._retired or self._step_frame:
            return
        source, steps, undecided = self._passes.get(id(iterator)), self._steps, self._undecided
        if source is None or source.iterator() is not iterator:
            source = self._passes[id(iterator)] = Pass(iterator)
        if self._call is not None:
            self._see_return()
        self._calls.unwatch()  # a data set's transforms may be modules
        grad = self._autograd.is_on()
        live = source.feeds and grad
        if live and (undecided.acts or undecided.aside):
            live = undecided.make_way_for_input()
        if steps.in_batch:
            live = self._fetch_in_batch(source, grad, live)
        start = 0 if live else source.began or monotonic_ns()
        if live and not steps.program_records("DATA"):
            steps.begin_fetch()
        item, error = yield self._busy
        if error is None:
            steps.end("DATA")
            self.work.fetched(source, iterator, item)
            undecided.source, undecided.item = source, undecided.item + 1
            source.in_step, source.batch = source.batch != self._batches.count, self._batches.count
            source.items += 1
        else:
            source.exhausted = True
            if "DATA" in steps:
                steps.end_fetch(error)
        source.began, self._fetched_at = 0, monotonic_ns()
        if not live:
            undecided.add_fetch(Fetch(start, self._fetched_at, source, error is None, grad))
        if steps.recorder is not None or self._models.optimizers:
            self._calls.watch()

    # Forward passes.

    def forward(self, module: Any, args: object = None) -> None:
        if self._busy or self.resting or get_ident() != self._thread:
            return
        frame = sys._getframe(1)
        inputs = args or frame.f_locals.get("kwargs")
        if self._step_frame:
            self._see_call_in_step(module, inputs)
        else:
            self._begin_call(module, inputs, frame)

    def call_compiled(self, module: object, /, *args: object, **kwargs: object) -> Around:
        """A compiled module warns if it finds a global hook, so we stop watching meanwhile."""
        if self._step_frame and get_ident() == self._thread:
            self._calls.unwatch()
        if not self._is_idle() or self._calls.unwatch() is None:
            return
        self._begin_call(module, args or kwargs, None)
        _, error = yield None
        self._calls.see_return() if error is None else self._calls.watch()

    def export(self) -> Around:
        """A strict export fails if it finds a global hook."""
        if self._calls.unwatch() is not None:
            yield None
            self._calls.watch()

    # Backward passes and steps.

    def backward(self, /, *args: object, **kwargs: object) -> Around:
        if self._begin_learning("BACKWARD", args[0] if args else kwargs.get("tensors")):
            batches = self._batches
            steps_before = len(batches.stepped)
            self.work.learn(self._steps, batches.count, len(self._models.optimizers), args)
            _, error = yield self._busy
            if error is None:
                self._steps.end("BACKWARD")
            batches.last = monotonic_ns()
            if error is not None:
                self._end_batch(self._steps.status_after(error))
            elif len(batches.stepped) > steps_before and batches.is_complete():
                self._end_batch()
            self._calls.watch()

    def grad(self, /, *args: object, **kwargs: object) -> Around | None:
        """A backward pass if it is for the weights and no other runs through it, else a call."""
        given = dict(zip(_GRAD_ARGUMENTS, args, strict=False)) | kwargs
        optimized = bool(self._models.optimizers)
        trains = self._autograd.are_weights(given.get("inputs"), optimized)
        if self._is_in_call():
            return None
        if trains and not given.get("create_graph"):
            return self.backward(given.get("outputs"))
        return self.call_compiled(_NO_MODULE)

    def pipeline_step(self, training: bool) -> Around:
        """All its microbatches are one batch, which begins before the stage waits for any."""
        if self._step_frame:
            self._leave_step_that_raised()
        if self._busy or self.resting or self._step_frame or not self._follows_this_thread():
            return
        if self._call is not None:
            self._see_return()
        batches, undecided = self._batches, self._undecided
        if batches.passes or not training:
            self._end_batch()
        if not training:
            call = undecided.add_evaluation(monotonic_ns())
        elif self._in_forward or self._join_batch(len(undecided.acts), None):
            batches.end_forward(monotonic_ns())
            batches.passes += 1
            self._in_forward = undecided.first_batch = False
            self.work.learn(self._steps, batches.count, 1, ())
        else:
            return
        self._calls.unwatch()
        _, error = yield self._busy
        if training:
            batches.last = monotonic_ns()
        else:
            call.end = monotonic_ns()
        if error is not None:
            self._end_batch(self._steps.status_after(error))
        self._calls.watch()

    def begin_step(self, optimizer: object, args: object, kwargs: object) -> None:
        first = self._undecided.first_batch
        if self._begin_learning("OPTIMIZER"):
            self._step_frame = _mark(sys._getframe(1))
            if first:  # no backward pass came before it, so it may have a closure
                self._calls.watch()

    def end_step(self, optimizer: object, args: object, kwargs: object) -> None:
        if not self._step_frame:
            if (
                self._steps.phase == "BACKWARD" and not self._shared
            ):  # a hook steps it, on any thread
                self._batches.stepped.append(id(optimizer))
        elif get_ident() == self._thread:
            self._batches.stepped.append(id(optimizer))
            if self._is_step(sys._getframe(1)):  # else one optimizer is inside another
                self._leave_step(OK)
                if self._batches.is_complete():
                    self._end_batch()

    # Checkpoints: what `Saves` needs of a loop.

    def before_save(self) -> tuple[StepMachine, Flag] | None:
        """Where to record a save that begins now, and the flag to hold meanwhile, if it is ours."""
        steps = self._steps
        left_alone = self._retired or steps.program_records("CHECKPOINT")
        if left_alone or not steps.recording or not self._is_idle():
            return None
        if not self._is_in_call():
            if self._call is not None:
                self._see_return()
            if self._in_forward:
                self._batches.end_forward(monotonic_ns())
            else:
                self._end_batch()
                self._undecided.settle(but_training=True)
        return steps, self._busy


def _mark(frame: FrameType) -> weakref.ref[set[int]]:
    """To hold the frame would keep the optimizer of a step that ran out of memory."""
    mark = frame.f_locals["stepring_mark"] = {id(frame)}
    return weakref.ref(mark)


def _program_imports_stepring() -> bool:
    for value in list(getattr(sys.modules.get("__main__"), "__dict__", {}).values()):
        if issubclass(type(value), ModuleType | type | FunctionType):
            home = vars(value).get("__name__") or getattr(value, "__module__", None)
            if isinstance(home, str) and home.partition(".")[0] == "stepring":
                return True
    return False
