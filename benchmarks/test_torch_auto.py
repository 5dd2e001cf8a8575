"""What auto-instrumentation adds to a batch of a plain PyTorch loop.

A real batch's figure is the one to publish: its work empties the caches, so the same hooks cost
more there. Both tests also show what hooks that do nothing cost.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import stepring
from benchmarks.gates import Work, added_table, best_costs

IDLE_BATCHES, REAL_BATCHES, ROUNDS = 500, 10, 1000
IDLE_LIMIT, REAL_LIMIT = 25, 100  # clock reads
RUN = (sys.executable, "-m", "stepring", "run", "--")


@contextlib.contextmanager
def loop_process(name, kind, count, launcher=()):
    """A `Work` that a process of its own does."""
    total = str(count * ROUNDS)
    command = [*launcher, sys.executable, "-m", "benchmarks.torch_loop", kind, total]
    environment = {"PYTHONPATH": str(Path(__file__).parents[1]), "STEPRING_ON_FULL": "wait"}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | environment
    ) as process:

        def loop(count):
            os.write(process.stdin.fileno(), b"%d\n" % count)
            assert process.stdout.readline() == b"\n"

        assert process.stdout.readline() == b"\n"
        yield Work(name, loop, count)
    assert process.returncode == 0


def assert_recorded(batches):
    report = stepring.open_run().report()
    counts = {row["name"]: row["count"] for row in report["spans"]}
    names = ("DATA", "BATCH", "BACKWARD", "OPTIMIZER", "FORWARD")
    assert {name: counts.get(name) for name in names} == dict.fromkeys(names, batches)
    assert report["events"]["dropped"] == 0


def added_reads(title, kind, count, with_stepring, clock_call, show):
    with (
        loop_process("python", kind, count) as bare,
        loop_process("python again (the control)", kind, count) as control,
        loop_process("empty hooks in the same places", f"{kind}-empty", count) as empty,
        with_stepring as hooked,
    ):
        timers = {work.name: work.time_one for work in (bare, control, empty, hooked)}
        read_ns, *best = best_costs(timers, clock_call, ROUNDS)
    show(*added_table(title, timers, read_ns, *best))
    assert_recorded(count * ROUNDS)
    return (best[-1] - best[0]) / read_ns


def test_hooks_with_the_work_taken_out(clock_call, show):
    title = "A batch of plain PyTorch with the work taken out"
    hooked = loop_process("stepring's hooks", "idle-hooked", IDLE_BATCHES)
    assert added_reads(title, "idle", IDLE_BATCHES, hooked, clock_call, show) <= IDLE_LIMIT


def test_stepring_run_on_a_real_batch(clock_call, show):
    title = "A real batch of plain PyTorch"
    hooked = loop_process("stepring run -- python", "real", REAL_BATCHES, RUN)
    assert added_reads(title, "real", REAL_BATCHES, hooked, clock_call, show) <= REAL_LIMIT
