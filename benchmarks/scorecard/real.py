"""Launches the real two-rank PyTorch DDP runs, and takes their truth from their own clocks.

The true loss is the injected delay as it was really slept: in each step the longer of the two
ranks' sleeps, since the other rank waits for it. A hang's is from its start to the job's end.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import stepring
from benchmarks.scorecard.plans import PLANS, STEP_S, STEPS, Plan
from benchmarks.scorecard.truth import HEALTHY, Truth, is_made

_ROOT = Path(__file__).parents[2]
_MOST_S_A_RUN = 60


def make_real(directory: Path, seed: int, only: str = "") -> list[Path]:
    """The runs whose names contain `only`. Those already in `directory` are not made again."""
    runs = {
        number: run
        for number, plan in enumerate(PLANS)
        if only in (run := directory.resolve() / f"{plan.cause}-{seed}-{number:02}").name
    }
    missing = [number for number, run in runs.items() if not is_made(run)]
    hangs = [number for number in missing if PLANS[number].cause == "hang"]
    others = [number for number in missing if number not in hangs]
    # Importing PyTorch takes as long as a run, so a pair of processes goes on until it hangs.
    pairs = max(len(hangs), 1)
    for pair in range(pairs):
        if numbers := others[pair::pairs] + hangs[pair : pair + 1]:
            _run_pair({number: runs[number] for number in numbers}, seed)
    return list(runs.values())


def _run_pair(runs: dict[int, Path], seed: int) -> None:
    for run in runs.values():
        shutil.rmtree(run, ignore_errors=True)
    last = PLANS[list(runs)[-1]]
    with tempfile.TemporaryDirectory() as scratch:
        orders = [f"{number}={run}" for number, run in runs.items()]
        ranks = [_launch(rank, [scratch, str(seed), *orders]) for rank in range(2)]
        try:
            for rank, process in enumerate(ranks):
                if (last.cause, last.rank) != ("hang", rank) and (
                    status := process.wait(_MOST_S_A_RUN * (len(runs) + 1))
                ):
                    raise RuntimeError(f"rank {rank} of {orders} exited with status {status}")
        finally:
            ended_at = time.monotonic()
            for process in ranks:
                process.kill()  # as a launcher does to the rank that is left
                process.wait()
        for number, run in runs.items():
            files = (Path(scratch, f"{run.name}.{rank}") for rank in range(2))
            clocks = [json.loads(file.read_text()) for file in files]
            _truth_of(PLANS[number], seed, clocks, ended_at).save(run)
    _await_journal(list(runs.values())[-1])


def _launch(rank: int, arguments: list[str]) -> subprocess.Popen:
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("STEPRING_", "OTEL_"))
    }
    environment |= {"RANK": str(rank), "WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "benchmarks.scorecard.ddp_rank", *arguments]
    return subprocess.Popen(command, cwd=_ROOT, env=environment)


def _await_journal(run: Path) -> None:
    """The flusher writes of a killed rank a moment after its death."""
    deadline = time.monotonic() + _MOST_S_A_RUN
    while stepring.open_run(run).report()["state"] == "running":
        if time.monotonic() > deadline:
            raise TimeoutError(f"{run} is still running, though its ranks have ended")
        time.sleep(0.1)


def _truth_of(plan: Plan, seed: int, clocks: list[dict], ended_at: float) -> Truth:
    lost_s = [max(pair) for pair in zip(*(clock["slept_s"] for clock in clocks), strict=True)]
    step_s = _healthy_step_s(clocks[0]["batch_ends"], lost_s)
    job = ", ".join([f"2 ranks, {STEPS} steps of {step_s * 1e3:.0f} ms", *plan.features()])
    if plan.cause == HEALTHY:
        return Truth(HEALTHY, seed, job)
    loss_s, delay_s = sum(lost_s), plan.delay * STEP_S
    if plan.cause == "hang":
        loss_s = delay_s = ended_at - clocks[plan.rank]["hung_at"]
    whole_job = plan.rank is None or plan.cause == "checkpoint_pressure"
    return Truth(
        plan.cause,
        seed,
        job,
        delay=delay_s / step_s,
        loss_s=loss_s,
        ranks=[] if whole_job else [plan.rank],
        phase=plan.phase,
        steps=[plan.first, plan.last],
    )


def _healthy_step_s(ends: list[float], lost_s: list[float]) -> float:
    """Over several steps, as they differ with accumulation, and a delay can show a step later."""
    count = 4
    return statistics.median(
        (ends[step + count] - ends[step] - sum(lost_s[step + 1 : step + count + 1])) / count
        for step in range(len(ends) - count)
    )
