"""One rank of the real four-rank runs. It records no span itself: stepring's hooks do it all.

Two cores cannot compute for four ranks, so most of each phase is a sleep that stands for a device's
time. The models, their sharding, the schedules and every collective are real.
"""

import gc
import statistics
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import stepring
from benchmarks.scorecard.clock import Clock
from benchmarks.scorecard.plans import MESH_RANKS, MESH_STEPS, MICROBATCHES, MeshPlan
from benchmarks.scorecard.truth import HEALTHY

_DEVICE_S = {"DATA": 0.001, "FORWARD": 0.032, "BACKWARD": 0.06, "OPTIMIZER": 0.006}
_BATCH, _WIDTH, _BLOCKS = 8, 16, 2
_TRIAL_STEPS = 10


class _Pause(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, spend):
        context.spend = spend
        spend("FORWARD")
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        context.spend("BACKWARD")
        return gradient, None


class _Block(nn.Module):
    def __init__(self, spend: Callable[[str], None]) -> None:
        super().__init__()
        self.up, self.down = (nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(2))
        self.spend = spend

    def forward(self, inputs):
        return inputs + self.down(_Pause.apply(self.up(inputs).relu(), self.spend))


class Training:
    """One run, in a world of its own. `step_s` is what a healthy step was seen to take."""

    def __init__(self, plan: MeshPlan, rank: int, steps: int, step_s: float) -> None:
        self.plan, self.rank, self.step_s = plan, rank, step_s
        self.clock = Clock([0.0] * steps)

    def train(self, store: Path) -> None:
        patience = timedelta(seconds=120)
        dist.init_process_group("gloo", f"file://{store}", patience, MESH_RANKS, self.rank)
        model, learn = self._pipeline() if self.plan.layout == "pp" else self._model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        optimizer.register_step_pre_hook(lambda *_: self._spend("OPTIMIZER"))
        batches = torch.randn(len(self.clock.slept_s), _BATCH, _WIDTH)
        for inputs in DataLoader(batches, batch_size=None, collate_fn=self._load):
            learn(inputs)
            optimizer.step()
            optimizer.zero_grad()
            self.clock.batch_ends.append(time.monotonic())

    def _model(self) -> tuple[nn.Module, Callable]:
        layout = self.plan.layout
        model = nn.Sequential(*(_Block(self._spend) for _ in range(_BLOCKS)))
        if layout == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            sizes = {"fsdp": {"dp": 4}, "tp": {"tp": 4}, "fsdp_tp": {"dp": 2, "tp": 2}}[layout]
            mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
            for block in model if "tp" in sizes else ():
                styles = {"up": ColwiseParallel(), "down": RowwiseParallel()}
                parallelize_module(block, mesh["tp"], styles)
            for module in (*model, model) if "dp" in sizes else ():
                fully_shard(module, mesh=mesh["dp"])
        return model, lambda inputs: nn.functional.mse_loss(model(inputs), inputs).backward()

    def _pipeline(self) -> tuple[nn.Module, Callable]:
        model = _Block(self._spend)
        stage = PipelineStage(model, self.rank, MESH_RANKS, torch.device("cpu"))
        kind = ScheduleGPipe if self.plan.gpipe else Schedule1F1B
        schedule = kind(stage, MICROBATCHES, loss_fn=nn.functional.mse_loss)

        def learn(inputs) -> None:
            given = [inputs] if stage.is_first else []
            schedule.step(*given, target=inputs if stage.is_last else None)

        return model, learn

    def _load(self, batch):
        with self.clock.not_training():
            self._spend("DATA")
        return batch

    def _spend(self, phase: str) -> None:
        plan, step = self.plan, len(self.clock.batch_ends)
        calls = turns = _BLOCKS if phase in ("FORWARD", "BACKWARD") else 1
        if plan.layout == "pp" and calls > 1:
            calls, turns = MICROBATCHES, MICROBATCHES + MESH_RANKS - 1
        time.sleep(_DEVICE_S[phase] / turns)
        if (phase, self.rank) == (plan.phase, plan.rank) and step >= plan.first:
            self.clock.sleep(step, plan.delay * self.step_s / calls)


def main(rank: int, scratch: Path, seed: int, plans: dict[Path, MeshPlan]) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)  # the ranks of a tensor-parallel group must have the same batches
    trial = Training(MeshPlan(HEALTHY, next(iter(plans.values())).layout), rank, _TRIAL_STEPS, 0)
    trial.train(scratch / "store")
    step_s = float(statistics.median(np.diff(trial.clock.batch_ends)))
    for run, plan in plans.items():
        dist.destroy_process_group()
        gc.collect()  # or stepring would wait for the last run's optimizer to step as well
        training = Training(plan, rank, MESH_STEPS, step_s)
        on_hang = "abort" if plan.cause == HEALTHY else "report"  # an abort fails the scorecard
        with stepring.start(
            run=run.name, dir=str(run.parent), auto_instrument=True, on_hang=on_hang
        ):
            training.train(scratch / f"{run.name}.store")
        training.clock.save(scratch, run, rank)
    dist.destroy_process_group()
