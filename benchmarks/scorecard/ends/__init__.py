"""Runs real jobs that leak, are killed or fill a disk, and scores the warning and the fault."""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import stepring
from benchmarks.scorecard.ends import rank
from tests.support.confinement import UnavailableError, cgroup, small_disk

_GROWTH = "memory_growth"
_PLANS = {  # a job's limit, and all that its report must say
    "leak": (None, {_GROWTH}),
    "leak_until_killed": ("memory", {_GROWTH, "out_of_memory"}),
    "allocate_until_killed": ("memory", {"out_of_memory"}),
    **dict.fromkeys(("warm_up", "cache", "jump", "sawtooth", "kill"), (None, set())),
    **dict.fromkeys(("fill", "save"), ("disk", {"disk_full"})),
}
_MOST_S_A_RUN = 120
_STEP_ERROR = 0.1  # of the step at which the kill was foreseen


def score_ends(directory: Path, seed: int, only: str) -> Iterator[tuple[str, str | None, str, str]]:
    """The fields of an Outcome for each job."""
    draw = random.Random(seed)
    for job, (limit, expected) in _PLANS.items():
        run, size = directory.resolve() / f"{job}-{seed}", draw.uniform(1, 2)
        if only not in run.name:
            continue
        done, cause = run.with_name(f"{run.name}.done"), max(expected, default=None)
        try:
            if not done.exists():
                _run(job, size, limit, run)
                done.touch()
        except UnavailableError as reason:
            yield run.name, cause, "not run", str(reason)
        else:
            yield run.name, cause, *_judge(stepring.open_run(run).report(), expected)


def _run(job: str, size: float, limit: str | None, run: Path) -> None:
    shutil.rmtree(run, ignore_errors=True)
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("STEPRING_", "OTEL_"))}
    environment |= {"STEPRING_DIR": str(run.parent), "STEPRING_RUN": run.name}
    place = cgroup("memory", 320 << 20) if limit == "memory" else contextlib.nullcontext()
    with place as group, tempfile.TemporaryDirectory() as scratch:
        prefix = group.prefix if group else []
        if limit == "disk":
            prefix = small_disk(Path(scratch, "small"), 8)
        command = [*prefix, sys.executable, rank.__file__, job, str(size)]
        subprocess.run(
            command, env=environment, cwd=scratch, stderr=subprocess.DEVNULL, timeout=_MOST_S_A_RUN
        )
        deadline = time.monotonic() + _MOST_S_A_RUN
        while stepring.open_run(run).report()["state"] == "running" and time.monotonic() < deadline:
            time.sleep(0.1)
        time.sleep(0.5)  # for the helper's last sample


def _judge(report: dict, expected: set[str]) -> tuple[str, str]:
    growths = [each for each in report["findings"] if each["type"] == _GROWTH]
    found = {each["cause"] for each in report["faults"]} - {None} | {g["type"] for g in growths}
    result = "right" if found == expected else "wrong" if found - expected else "null"
    words = ", ".join(sorted(found))
    if growths and report["faults"]:
        foreseen, step = growths[0]["evidence"]["limit_step"], report["faults"][0]["step"]
        words += f", at step {step} and foreseen for {foreseen:.0f}"
        result = "wrong" if abs(foreseen - step) > _STEP_ERROR * step else result
    return result, words
