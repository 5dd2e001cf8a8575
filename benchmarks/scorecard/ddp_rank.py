"""One rank of the real two-rank runs.

Two cores cannot compute for two ranks and a flusher without disturbing one another, so most of each
phase is a sleep that stands for a device's time. Gradients are real, and so is their reduction.
"""

import contextlib
import os
import re
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepring
from benchmarks.scorecard.clock import Clock
from benchmarks.scorecard.plans import CHECKPOINT_EVERY, STEP_S, STEPS, Plan
from benchmarks.scorecard.truth import HEALTHY

_DEVICE_S = {"FORWARD": 0.008, "BACKWARD": 0.013, "OPTIMIZER": 0.002, "CHECKPOINT": 0.01}
_HANG_TIMEOUT = timedelta(seconds=5)
_BATCH, _WIDTH = 32, 128


class Training:
    def __init__(self, plan: Plan, rank: int, scratch: Path, run: Path) -> None:
        self.plan, self.rank, self.clock = plan, rank, Clock([0.0] * STEPS)
        self.save_clock = partial(self.clock.save, scratch, run, rank)
        group = dist.new_group(timeout=_HANG_TIMEOUT) if plan.cause == "hang" else None
        norm = nn.BatchNorm1d(_WIDTH) if plan.buffers else nn.LayerNorm(_WIDTH)
        layers = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), norm, nn.ReLU(), nn.Linear(_WIDTH, 1))
        self.model = nn.parallel.DistributedDataParallel(layers, process_group=group)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.epochs = 4 if plan.epochs else 1
        rows = _BATCH * STEPS // self.epochs
        data = TensorDataset(torch.randn(rows, _WIDTH), torch.randn(rows, 1))
        self.loader = DataLoader(data, _BATCH)

    def train(self, recorder: stepring.Recorder) -> None:
        for _ in range(self.epochs):
            with recorder.span("EPOCH"):
                for inputs, targets in recorder.iterate(self._batches()):
                    step = len(self.clock.batch_ends)
                    with recorder.span("BATCH"):
                        self._learn(recorder, step, inputs, targets)
                    self.clock.batch_ends.append(time.monotonic())
                    with self.clock.not_training():
                        self._save(recorder, step)
                if self.plan.epochs:
                    with recorder.span("VALIDATION"), torch.no_grad(), self.clock.not_training():
                        time.sleep(3 * STEP_S)
                        dist.all_reduce(self.model.module(inputs).mean())

    def _batches(self):
        batches = iter(self.loader)
        for _ in range(len(self.loader)):
            with self.clock.not_training():
                batch = next(batches)
                self._spend("DATA", len(self.clock.batch_ends))
            yield batch

    def _learn(self, recorder, step, inputs, targets) -> None:
        updates = (step + 1) % self.plan.accumulation == 0
        with contextlib.nullcontext() if updates else self.model.no_sync():
            with recorder.span("FORWARD"):
                loss = nn.functional.mse_loss(self.model(inputs), targets)
                self._spend("FORWARD", step)
            with recorder.span("BACKWARD"):
                self._spend("BACKWARD", step)
                loss.backward()
        if updates:
            with recorder.span("OPTIMIZER"):
                self.optimizer.step()
                self.optimizer.zero_grad()
                self._spend("OPTIMIZER", step)

    def _save(self, recorder, step) -> None:
        plan = self.plan
        if step == STEPS // 2 and self.rank in plan.long_checkpoint:
            with recorder.checkpoint():
                time.sleep(30 * STEP_S)
        if (step + 1) % CHECKPOINT_EVERY:
            return
        if plan.cause == "checkpoint_skew":
            with recorder.checkpoint():
                self._spend("CHECKPOINT", step)
        elif plan.cause == "checkpoint_pressure" and plan.rank in (None, self.rank):
            with recorder.checkpoint():  # all of its time is the fault
                self._inject("CHECKPOINT", step)

    def _spend(self, phase: str, step: int) -> None:
        if phase in _DEVICE_S:
            time.sleep(_DEVICE_S[phase])
        self._inject(phase, step)

    def _inject(self, phase: str, step: int) -> None:
        plan = self.plan
        if (plan.cause, plan.phase, plan.first, plan.rank) == ("hang", phase, step, self.rank):
            self.clock.hung_at = time.monotonic()
            self.save_clock()
            time.sleep(120)  # the launcher kills it long before, unless that has died
            os._exit(1)
        if seconds := plan.sleep_s(phase, step, self.rank):
            self.clock.sleep(step, seconds)


def main(rank: int, scratch: Path, seed: int, plans: dict[Path, Plan]) -> None:
    ((run, plan),) = plans.items()
    torch.set_num_threads(1)
    torch.manual_seed(2 * seed + rank)
    store = f"file://{scratch}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    training = Training(plan, rank, scratch, run)
    on_hang = "abort" if plan.cause == HEALTHY else "report"  # an abort fails the scorecard
    try:
        with stepring.start(run=run.name, dir=str(run.parent), on_hang=on_hang) as recorder:
            training.train(recorder)
    except RuntimeError as error:
        if plan.cause != "hang" or not re.search("Timed out|timeout", str(error)):
            raise
        training.save_clock()
        os._exit(0)  # PyTorch's own exit would lengthen the hang by a second or so
    training.save_clock()
    dist.destroy_process_group()
