"""Runs real jobs with one known cause each, and scores the `cause` of their findings."""

import contextlib
import multiprocessing
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import stepring
from benchmarks.scorecard import cause_rank
from benchmarks.scorecard.cause_plans import CausePlan, cause_plans
from benchmarks.scorecard.ends import score_ends
from tests.support.confinement import UnavailableError, cgroup

_EXPLAINED = ("straggler", "stall", "slowdown", "hang", "input_imbalance")
_LEAST_RIGHT, _MOST_WRONG = 0.95, 0.02
_MOST_S_A_RUN = 120
_SLEEP = f"cause_rank.py:{cause_rank.Faults.sleep.__code__.co_firstlineno + 1} "
_FORKS = multiprocessing.get_context("forkserver")


class Outcome(NamedTuple):
    run: str
    cause: str | None
    result: str  # right, wrong, null, no finding, no stack or not run
    found: str = ""


def score_causes(directory: Path, seed: int, only: str = "") -> list[Outcome]:
    """One job at a time, since each needs its cores. Those in `directory` are not run again."""
    _FORKS.set_forkserver_preload(["torch._dynamo", "torch.distributed"])
    directory.mkdir(parents=True, exist_ok=True)
    outcomes = []
    for plan in cause_plans(seed):
        run = directory.resolve() / f"{plan.name}-{seed}"
        if only not in run.name:
            continue
        done = run.with_name(f"{run.name}.done")
        try:
            if not done.exists():
                run_job(plan, run)
        except UnavailableError as reason:
            outcomes.append(Outcome(run.name, plan.cause, "not run", str(reason)))
            continue
        done.touch()
        outcomes.append(judge(plan, run.name, stepring.open_run(run).report()["findings"]))
    return outcomes + [Outcome(*each) for each in score_ends(directory, seed, only)]


def run_job(plan: CausePlan, run: Path) -> None:
    shutil.rmtree(run, ignore_errors=True)
    limited = plan.fault == "quota" or plan.host == "throttled"
    place = cgroup("cpu", len(os.sched_getaffinity(0))) if limited else contextlib.nullcontext()
    with place as group, tempfile.TemporaryDirectory() as scratch:
        ranks = [
            _FORKS.Process(target=_run_rank, args=(plan, rank, run, group, f"file://{scratch}/a"))
            for rank in range(plan.ranks)
        ]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(_MOST_S_A_RUN)
                if process.exitcode != 0:
                    raise RuntimeError(f"a rank of {run.name} has exit status {process.exitcode}")
        finally:
            for process in filter(lambda each: each.is_alive(), ranks):
                process.kill()
                process.join()
    deadline = time.monotonic() + _MOST_S_A_RUN
    while stepring.open_run(run).report()["state"] == "running" and time.monotonic() < deadline:
        time.sleep(0.1)


def _run_rank(plan: CausePlan, rank: int, *arguments) -> None:
    for name in [name for name in os.environ if name.startswith(("STEPRING_", "OTEL_"))]:
        del os.environ[name]
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(plan.ranks)}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    cause_rank.main(plan, rank, *arguments)


def judge(plan: CausePlan, name: str, findings: list[dict]) -> Outcome:
    """By the costliest finding in the fault's steps. A pause is judged by its stall or hang."""
    types = ("stall", "hang") if plan.first == plan.last else _EXPLAINED
    found = [
        each
        for each in findings
        if each["type"] in types
        and any(first <= plan.last and plan.first <= last for first, last in each["steps"])
    ]
    if not found:
        return Outcome(name, plan.cause, "no finding")
    chief = max(found, key=lambda each: each["cost_s"])
    if chief["cause"] != plan.cause:
        result = "wrong" if chief["cause"] else "null"
    elif plan.shape == "hang" and _SLEEP not in (chief["stack"] or [""])[-1]:
        result = "no stack"
    else:
        result = "right"
    share = f" {chief['evidence']['cause_share']:.0%}" if chief["cause"] else ""
    return Outcome(name, plan.cause, result, f"{chief['type']}, {chief['cause']}{share}")


def missed_cause_gates(outcomes: list[Outcome]) -> list[str]:
    results = Counter(each.result for each in outcomes if each.result != "not run")
    missed = []
    if results["right"] < _LEAST_RIGHT * results.total():
        missed.append(f"the cause is right in {results['right']} of {results.total()}, under 95%")
    if results["wrong"] and results["wrong"] >= _MOST_WRONG * results.total():
        missed.append(f"the cause is wrong in {results['wrong']} of {results.total()}, 2% or more")
    return missed


def cause_table(outcomes: list[Outcome]) -> Iterator[str]:
    yield "real jobs with a known cause"
    for each in outcomes:
        yield f"{each.run:36}{each.cause or 'none':16}{each.result:12}{each.found}"
    counts = Counter(each.result for each in outcomes).most_common()
    yield ", ".join(f"{count} {result}" for result, count in counts)
    yield from (f"MISSED: {each}" for each in missed_cause_gates(outcomes))
