"""One rank of the real jobs of `--causes`. Each rank has a core, and all its faults are real."""

import contextlib
import gc
import mmap
import os
import subprocess
import time
from pathlib import Path

import stepring
from benchmarks.scorecard.cause_plans import REST_S, STEPS, WORK_S, CausePlan
from tests.support.confinement import Cgroup

_RIVALS = 2
_QUOTA = 0.2  # cores, where a rank would use 0.4


def compute(seconds: float) -> None:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(500))


class Faults:
    """Each method prepares a fault, and gives what a step calls, with whether it strikes there."""

    def __init__(self, plan: CausePlan, run: Path, group: Cgroup | None, core: int) -> None:
        self.plan, self.run, self.group, self.core = plan, run, group, core
        self.cleanup = contextlib.ExitStack()

    def sleep(self):
        return lambda now: now and time.sleep(self.plan.seconds)

    def compute(self):
        return lambda now: now and compute(self.plan.seconds)

    def collect(self):
        gc.disable()
        self.heap, spent_s = [], 0.01 * self.plan.seconds
        while spent_s < self.plan.seconds:
            more = min(len(self.heap) * (1.1 * self.plan.seconds / spent_s - 1), 10**6)
            self.heap += [[] for _ in range(int(more) + 30_000)]
            start = time.thread_time()
            gc.collect()
            spent_s = time.thread_time() - start
        gc.enable()
        return lambda now: now and gc.collect()

    def recompile(self):
        import torch

        @torch.compile(backend="eager", dynamic=False)
        def layers(x):
            for _ in range(60):
                x = x.sin() + 1
            return x

        return lambda now: layers(torch.ones(8 + now))

    def retrace(self):
        import jax
        import numpy as np

        @jax.jit
        def layers(x):
            for _ in range(12):
                x = jax.numpy.sin(x) / x.sum()
            return x

        return lambda now: layers(np.ones(8 + now, np.float32)).block_until_ready()

    def rivals(self):
        begun = []
        return lambda now: now and not begun and begun.append(self.start_rivals())

    def start_rivals(self) -> None:
        for _ in range(_RIVALS):
            loop = f"while kill -0 {os.getpid()}; do :; done"  # so that it never outlives the rank
            rival = subprocess.Popen(["sh", "-c", loop], stderr=subprocess.DEVNULL)
            os.sched_setaffinity(rival.pid, {self.core})
            self.cleanup.callback(rival.wait)
            self.cleanup.callback(rival.kill)

    def quota(self):
        begun = []
        return lambda now: now and not begun and begun.append(self.group.limit(_QUOTA))

    def write(self):
        path = self.run.with_name(f"{self.run.name}.{self.core}.data")
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT | os.O_DSYNC)
        path.unlink()
        self.cleanup.callback(os.close, file)
        block = mmap.mmap(-1, 4 << 20)
        block.write(os.urandom(len(block)))

        def write(now):
            end = time.monotonic() + self.plan.seconds * now
            while time.monotonic() < end:
                os.pwrite(file, block, 0)

        return write


def main(plan: CausePlan, rank: int, run: Path, group: Cgroup | None, store: str) -> None:
    core = sorted(os.sched_getaffinity(0))[-1 - rank]
    faults = Faults(plan, run, group, core)
    gc.freeze()  # a pass over all of a framework's objects would be a stall that no plan has
    fault = getattr(faults, plan.fault)()
    meet = _join(plan.ranks, rank, store)
    if group and rank == plan.rank:
        group.join()
    with faults.cleanup, stepring.start(run=run.name, dir=str(run.parent)) as recorder:
        os.sched_setaffinity(0, {core})
        if plan.host == "busy":
            faults.start_rivals()
        if plan.host == "throttled" and group:
            faults.start_rivals()
            group.limit(0.7)
        for step in range(STEPS):
            with recorder.span("BATCH"):
                for phase, spend, seconds in (
                    ("FORWARD", compute, WORK_S),
                    ("BACKWARD", meet, REST_S),
                    ("OPTIMIZER", time.sleep, 0.001),
                ):
                    with recorder.span(phase):
                        spend(seconds)
                        if phase == plan.phase:
                            fault(plan.strikes(rank, step))
            if step == 0 and plan.cause == "compile":
                gc.freeze()


def _join(size: int, rank: int, store: str):
    """Gives a sleep, after which the ranks wait for each other."""
    if size == 1:
        return time.sleep
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, world_size=size, rank=rank)
    gradients = torch.zeros(1024)
    dist.barrier()

    def meet(seconds: float) -> None:
        time.sleep(seconds)
        dist.all_reduce(gradients)

    return meet
