"""A hook for each call that a loop makes of PyTorch. Those of every batch are `LoopBase`'s."""

import sys
from threading import get_ident
from time import monotonic_ns
from types import FunctionType, ModuleType

from stepring.adapters.torch.loop._acts import Pass
from stepring.adapters.torch.loop._inference import Inference
from stepring.recording import Around, Flag, Sequel, StepMachine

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
        if self._busy or self.resting or self._stepping or self._retired or self._is_in_call():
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

    def _add_pass(self, iterator: object) -> Pass:
        """Its start was not seen."""
        source = self._passes[id(iterator)] = Pass(iterator)
        return source

    # Forward passes.

    def call_compiled(self, module: object, /, *args: object, **kwargs: object) -> Around:
        """A compiled module warns if it finds a global hook, so we stop watching meanwhile."""
        if self._calls.lapsed or (self._stepping and get_ident() == self._thread):
            self._calls.unwatch()
        if not self._is_idle() or not self._calls.unwatch():
            return
        self._begin_call(module, args or kwargs)
        _, error = yield None
        self._calls.see_return() if error is None else self._calls.watch()

    def export(self) -> Around:
        """A strict export fails if it finds a global hook."""
        if self._calls.unwatch():
            yield None
            self._calls.watch()

    # Backward passes and steps.

    def grad(self, /, *args: object, **kwargs: object) -> Around | Sequel | None:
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
        if self._stepping:
            self._leave_step_that_raised()
        if self._busy or self.resting or self._stepping or not self._follows_this_thread():
            return
        self._see_return()
        batches, undecided = self._batches, self._undecided
        if batches.passes or not training:
            self._end_batch()
        if not training:
            call = undecided.add_evaluation(monotonic_ns())
        elif self._in_forward or self._join_batch(len(undecided.acts), None, 0):
            batches.end_forward(monotonic_ns())
            batches.passes += 1
            self._in_forward = undecided.first_batch = False
            self.work.learn(batches)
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

    # Checkpoints: what `Saves` needs of a loop.

    def before_save(self) -> tuple[StepMachine, Flag] | None:
        """Where to record a save that begins now, and the flag to hold meanwhile, if it is ours."""
        steps = self._steps
        left_alone = self._retired or steps.program_records("CHECKPOINT")
        if left_alone or not steps.recording or not self._is_idle():
            return None
        if not self._is_in_call():
            self._see_return()
            if self._in_forward:
                self._batches.end_forward(monotonic_ns())
            else:
                self._end_batch()
                self._undecided.settle(but_training=True)
        return steps, self._busy


def _program_imports_stepring() -> bool:
    for value in list(getattr(sys.modules.get("__main__"), "__dict__", {}).values()):
        if issubclass(type(value), ModuleType | type | FunctionType):
            home = vars(value).get("__name__") or getattr(value, "__module__", None)
            if isinstance(home, str) and home.partition(".")[0] == "stepring":
                return True
    return False
