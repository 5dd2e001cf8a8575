"""What auto-instrumentation adds to a batch of a plain PyTorch loop.

A real batch varies by more than the whole gate. So the gate is on the hooks with the work taken
out, and the real loop, where they cost more, gives a figure.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import stepring
from benchmarks.gates import Gate, Work, added_costs

IDLE_BATCHES = 20_000
REAL_BATCHES, REAL_ROUNDS = 50, 400


@contextlib.contextmanager
def loop_process(name, kind, count, launcher=()):
    """A `Work` that a process of its own does."""
    total = str(REAL_BATCHES * REAL_ROUNDS)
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


def test_hooks_with_the_work_taken_out(measure, sdk_span, clock_call):
    with (
        loop_process("PyTorch hooks, a batch with no work", "idle-hooked", IDLE_BATCHES) as work,
        loop_process("no hooks", "idle", IDLE_BATCHES) as bare,
    ):
        done = measure(work, Gate(sdk_span, 1 / 2), Gate(clock_call), over=bare)
    assert_recorded(done)


def test_stepring_run_on_a_real_batch(clock_call, show):
    launcher = (sys.executable, "-m", "stepring", "run", "--")
    with (
        loop_process("python", "real", REAL_BATCHES) as bare,
        loop_process("python again (the control)", "real", REAL_BATCHES) as control,
        loop_process("stepring run -- python", "real", REAL_BATCHES, launcher) as hooked,
    ):
        timers = {work.name: work.time_one for work in (bare, control, hooked)}
        show(*added_costs("A real batch of plain PyTorch", timers, clock_call, REAL_ROUNDS))
    assert_recorded(REAL_BATCHES * REAL_ROUNDS)
