"""Launches the real PyTorch runs over gloo, and takes their truth from their own clocks.

The true loss is the injected delay as it was really slept: in each step the longest of the ranks'
sleeps, since the others wait for it. A hang's is from its start to the job's end.
"""

import gc
import importlib
import multiprocessing
import os
import shutil
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path

import stepring
from benchmarks.scorecard.clock import Clock, load_clock
from benchmarks.scorecard.plans import (
    LAYOUTS,
    MESH_RANKS,
    MESH_STEPS,
    PLANS,
    STEP_S,
    STEPS,
    MeshPlan,
    Plan,
    mesh_plans,
)
from benchmarks.scorecard.truth import HEALTHY, Truth, is_made

_MOST_S_A_RUN = 60
_JOBS_AT_ONCE = 3  # their ranks mostly sleep
# Importing these takes as long as a run, so ranks are forked from a process that has done so.
_PRELOADED = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining"]
_FORKS = multiprocessing.get_context("forkserver")
_REAPING = threading.Lock()  # a start polls every child, and an exit status can be read but once


def make_real(directory: Path, seed: int, only: str = "") -> list[Path]:
    """The runs whose names contain `only`. Those already in `directory` are not made again."""

    def named(label: str, plans) -> dict[Path, Plan | MeshPlan]:
        names = (f"{plan.cause}-{seed}-{label}{number:02}" for number, plan in enumerate(plans))
        pairs = zip(names, plans, strict=True)
        return {directory.resolve() / name: plan for name, plan in pairs if only in name}

    launches = [{run: plan} for run, plan in named("", PLANS).items()]
    # A layout's runs share their processes, whose first step is slow. They need the most of the
    # cores, so they are spread among the others.
    gap = len(launches) // (len(LAYOUTS) + 2) + 1
    for number, layout in enumerate(LAYOUTS):
        launches.insert(number * gap, named(f"{layout}-", mesh_plans(layout, seed)))
    missing = [{run: each[run] for run in each if not is_made(run)} for each in launches]
    _FORKS.set_forkserver_preload(_PRELOADED)
    with ThreadPoolExecutor(_JOBS_AT_ONCE) as pool:
        list(pool.map(lambda plans: _launch(plans, seed), filter(None, missing)))
    runs = sorted(run for plans in launches for run in plans)
    for run in runs:
        _await_journal(run)
    return runs


def _launch(plans: dict[Path, Plan | MeshPlan], seed: int) -> None:
    for run in plans:
        shutil.rmtree(run, ignore_errors=True)
    *_, last = plans.values()
    module, size = ("ddp_rank", 2) if isinstance(last, Plan) else ("mesh_rank", MESH_RANKS)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        ranks = [
            _FORKS.Process(target=_run_rank, args=(module, size, rank, scratch, seed, plans))
            for rank in range(size)
        ]
        try:
            with _REAPING:
                for process in ranks:
                    process.start()
            for rank, process in enumerate(ranks):
                if (last.cause, last.rank) != ("hang", rank):
                    wait([process.sentinel], _MOST_S_A_RUN * (len(plans) + 1))
                    with _REAPING:
                        if (status := process.exitcode) != 0:
                            names = [run.name for run in plans]
                            raise RuntimeError(f"rank {rank} of {names} has exit status {status}")
        finally:
            ended_at = time.monotonic()
            with _REAPING:
                for process in filter(lambda each: each.is_alive(), ranks):
                    process.kill()  # as a launcher does to the rank that is left
                    process.join()
        for run, plan in plans.items():
            clocks = [load_clock(scratch, run, rank) for rank in range(size)]
            if isinstance(plan, Plan):
                _truth_of(plan, seed, clocks, ended_at).save(run)
            else:
                _mesh_truth_of(plan, seed, clocks).save(run)


def _run_rank(module: str, size: int, rank: int, *arguments: object) -> None:
    for name in [name for name in os.environ if name.startswith(("STEPRING_", "OTEL_"))]:
        del os.environ[name]
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(size)}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    gc.freeze()  # a pass over all of PyTorch's objects would be a stall that no truth has
    importlib.import_module(f"benchmarks.scorecard.{module}").main(rank, *arguments)


def _await_journal(run: Path) -> None:
    """The flusher writes of a killed rank a moment after its death."""
    deadline = time.monotonic() + _MOST_S_A_RUN
    while stepring.open_run(run).report()["state"] == "running":
        if time.monotonic() > deadline:
            raise TimeoutError(f"{run} is still running, though its ranks have ended")
        time.sleep(0.1)


def _truth_of(plan: Plan, seed: int, clocks: list[Clock], ended_at: float) -> Truth:
    loss_s, step_s = _loss_and_step_s(clocks)
    job = ", ".join([f"2 ranks, {STEPS} steps of {step_s * 1e3:.0f} ms", *plan.features()])
    truth = Truth(
        plan.cause, seed, job, net_s=_net_s(clocks, step_s), saves=bool(plan.long_checkpoint)
    )
    if plan.cause == HEALTHY:
        return truth
    delay_s = plan.delay * STEP_S
    if plan.cause == "hang":
        loss_s = delay_s = ended_at - clocks[plan.rank].hung_at
    whole_job = plan.rank is None or plan.cause == "checkpoint_pressure"
    return replace(
        truth,
        delay=delay_s / step_s,
        loss_s=loss_s,
        ranks=[] if whole_job else [plan.rank],
        phase=plan.phase,
        steps=[plan.first, plan.last],
        saves=truth.saves or plan.phase == "CHECKPOINT",
    )


def _mesh_truth_of(plan: MeshPlan, seed: int, clocks: list[Clock]) -> Truth:
    loss_s, step_s = _loss_and_step_s(clocks)
    truth = Truth(plan.cause, seed, f"{plan}, {MESH_STEPS} steps of {step_s * 1e3:.0f} ms")
    truth = replace(truth, net_s=_net_s(clocks, step_s))
    if plan.cause == HEALTHY:
        return truth
    truth = replace(truth, delay=plan.delay, loss_s=loss_s, ranks=[plan.rank], phase=plan.phase)
    truth = replace(truth, steps=[plan.first, MESH_STEPS - 1])
    if plan.layout == "pp" and not plan.first:  # with no peer and no past, it is just a slow stage
        other_type = "input_bound" if plan.phase == "DATA" else "stage_imbalance"
        return replace(truth, other_type=other_type, other_loss_s=loss_s)
    return truth


def _net_s(clocks: list[Clock], step_s: float) -> float:
    """Rank 0's steps, less what any rank slept or spent on other things, since all wait for that.

    A second run without the fault would differ from this one by more than is being measured.
    """
    first, *_, last = clocks[0].batch_ends
    net_s, counted_to = last - first + step_s, first
    for began, ended in sorted(each for clock in clocks for each in clock.idle):
        if (ended := min(ended, last)) > counted_to:
            net_s -= ended - max(began, counted_to)
            counted_to = ended
    return net_s


def _loss_and_step_s(clocks: list[Clock]) -> tuple[float, float]:
    """A healthy step is taken over several, as they differ, and a delay can show a step later."""
    lost_s = [max(each) for each in zip(*(clock.slept_s for clock in clocks), strict=True)]
    ends, count = clocks[0].batch_ends, 4
    return sum(lost_s), statistics.median(
        (ends[step + count] - ends[step] - sum(lost_s[step + 1 : step + count + 1])) / count
        for step in range(len(ends) - count)
    )
