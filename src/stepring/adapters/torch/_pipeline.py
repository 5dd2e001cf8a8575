"""Records each microbatch's FORWARD and BACKWARD in a step of PyTorch's or DeepSpeed's pipeline."""

import functools
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from stepring.adapters._patches import Patches
from stepring.recording import (
    Around,
    Method,
    StepMachine,
    after_import,
    around,
    current_options,
    current_recorder,
)

_SCHEDULES = "torch.distributed.pipelining.schedules"
_DEEPSPEED = "deepspeed.runtime.pipe.engine"
_INSTRUCTIONS = {
    "LoadMicroBatch": "DATA",
    "ForwardPass": "FORWARD",
    "BackwardPass": "BACKWARD",
    "OptimizerStep": "OPTIMIZER",
}


def around_steps(hook: Callable[[bool], Around | None]) -> None:
    """Put `hook` around each step of a pipeline, once there are any. It is told if that trains."""

    def step(schedule: Any, /, *args: object, **kwargs: object) -> Around | None:
        return hook(schedule._has_backward)

    _wrap(_SCHEDULES, {f"PipelineSchedule{each}.step": step for each in ("Single", "Multi")})
    _wrap(_DEEPSPEED, {"PipelineEngine.train_batch": lambda: hook(True)})
    _wrap(_DEEPSPEED, {"PipelineEngine.eval_batch": lambda: hook(False)})


def _wrap(module: str, hooks: dict[str, Method]) -> None:
    def wrap() -> None:
        patches = Patches()
        for path, hook in hooks.items():
            patches.wrap(sys.modules[module], path, hook)
        patches.warn_of_missing(module, module, "a pipeline's steps are not recorded in full")

    after_import(module, wrap)


@functools.cache
def attach() -> None:
    _Microbatches().attach()


class _Microbatches:
    def __init__(self) -> None:
        self._steps = StepMachine()
        self._counts: Counter[str] = Counter()  # of each phase in this step

    def attach(self) -> None:
        around_steps(self._step)
        hooks: dict[str, Method] = {
            "_PipelineStageBase.forward_one_chunk": self._forward,
            "_PipelineSchedule._compute_loss": self._loss,
            "_PipelineStageBase.backward_one_chunk": self._backward,
            "_PipelineStageBase.backward_weight_one_chunk": self._backward,
        }
        _wrap(_SCHEDULES, hooks)
        after_import(_DEEPSPEED, self._wrap_instructions)

    def _wrap_instructions(self) -> None:
        table = sys.modules[_DEEPSPEED].PipelineEngine._INSTRUCTION_MAP
        for kind, function in list(table.items()):
            if phase := _INSTRUCTIONS.get(kind.__name__):
                table[kind] = around(function, functools.partial(self._instruction, phase))

    def _instruction(self, phase: str, /, *args: object, **kwargs: object) -> Around:
        """DeepSpeed takes the microbatches in order."""
        microbatch = None if phase == "OPTIMIZER" else self._counts[phase]
        if not self._steps.program_records(phase) and self._begin(phase, microbatch):
            self._counts[phase] += 1
            _, error = yield None
            if error is None:
                self._steps.end(phase)

    def _step(self, training: bool) -> Around:
        recorder, steps = current_recorder(), self._steps
        if recorder is None or not training or StepMachine.any_in_phase():
            return
        options = current_options()
        if options.collectives or options.auto_instrument:
            self._counts.clear()
            steps.recorder = recorder
            steps.record_to(recorder)
            if not (steps.program_records("FORWARD") or steps.program_records("BACKWARD")):
                _, error = yield None
                steps.end_all(steps.status_after(error))
            steps.record_to(None)

    def _forward(self, stage: Any, /, *args: object, **kwargs: object) -> Around:
        if self._begin("FORWARD", args[0] if args else kwargs.get("fwd_chunk_id")):
            _, error = yield None
            if error is None and not stage.is_last:  # the last stage's takes in the loss
                self._steps.end_phase()

    def _loss(self) -> Around:
        _, error = yield None
        if error is None:
            self._steps.end("FORWARD")

    def _backward(self, stage: Any, /, *args: object, **kwargs: object) -> Around:
        if self._begin("BACKWARD", args[0] if args else kwargs.get("bwd_chunk_id")):
            _, error = yield None
            if error is None:
                self._steps.end("BACKWARD")

    def _begin(self, phase: str, microbatch: object) -> bool:
        self._steps.end_phase()
        attributes = None if microbatch is None else {"microbatch": microbatch}
        return self._steps.begin(phase, attributes=attributes)
