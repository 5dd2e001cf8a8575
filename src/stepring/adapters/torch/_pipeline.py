"""Records each microbatch's FORWARD and BACKWARD in a step of torch.distributed.pipelining."""

import functools
import sys
from typing import Any

from stepring.adapters._patches import Patches
from stepring.recording import (
    Around,
    Method,
    StepMachine,
    after_import,
    current_options,
    current_recorder,
)

_SCHEDULES = "torch.distributed.pipelining.schedules"


def around_steps(hook: Method) -> None:
    """Put `hook` around each step of a schedule, once there are any."""

    def wrap() -> None:
        patches = Patches()
        for name in ("PipelineScheduleSingle", "PipelineScheduleMulti"):
            patches.wrap(sys.modules[_SCHEDULES], f"{name}.step", hook)
        patches.warn_of_missing(_SCHEDULES, "PyTorch", "a pipeline's steps are not recorded")

    after_import(_SCHEDULES, wrap)


@functools.cache
def attach() -> None:
    after_import(_SCHEDULES, _Microbatches().install)


class _Microbatches:
    def __init__(self) -> None:
        self._steps = StepMachine()

    def install(self) -> None:
        around_steps(self._step)
        patches, schedules = Patches(), sys.modules[_SCHEDULES]
        patches.wrap(schedules, "_PipelineStageBase.forward_one_chunk", self._forward)
        patches.wrap(schedules, "_PipelineSchedule._compute_loss", self._loss)
        for name in ("backward_one_chunk", "backward_weight_one_chunk"):
            patches.wrap(schedules, f"_PipelineStageBase.{name}", self._backward)
        patches.warn_of_missing(_SCHEDULES, "PyTorch", "some microbatches are not recorded")

    def _step(self, schedule: Any, /, *args: object, **kwargs: object) -> Around:
        recorder, steps = current_recorder(), self._steps
        if recorder is None or not schedule._has_backward or StepMachine.any_in_phase():
            return
        options = current_options()
        if options.collectives or options.auto_instrument:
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
        return self._steps.begin(phase, attributes={"microbatch": microbatch})
