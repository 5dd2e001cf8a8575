"""What a node's flusher takes, in the steady state, for 8 ranks at 100 steps a second."""

import contextlib
import os
import subprocess
import sys
import time

import psutil
import pytest

import stepring
from benchmarks.counting_receiver import CountingReceiver

RANKS = 8
SPANS_A_STEP = 5
WARM_UP_S = 6  # past the imports
MEASURED_S = 20
MOST_OF_A_CORE, MOST_PRIVATE_MB = 0.01, 80

# Ranks keep time by one clock, as a collective would have them do.
RANK = """
import select, sys, time
import stepring

with stepring.start() as recorder:
    print(flush=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        with recorder.span("DATA"):
            pass
        with recorder.span("BATCH"):
            with recorder.span("FORWARD"):
                pass
            with recorder.span("BACKWARD"):
                time.sleep(0.01 - time.monotonic() % 0.01)
            with recorder.span("OPTIMIZER"):
                pass
    assert recorder.flush(60)
"""


@contextlib.contextmanager
def training(run_path, settings):
    place = {"STEPRING_DIR": str(run_path.parent), "STEPRING_RUN": run_path.name}
    environment = {**os.environ, **place, "WORLD_SIZE": str(RANKS), **settings}
    with contextlib.ExitStack() as stack:  # a rank ends when its input is closed
        for rank in range(RANKS):
            process = subprocess.Popen(
                [sys.executable, "-c", RANK],
                env=environment | {"RANK": str(rank)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            assert stack.enter_context(process).stdout.readline()
        yield


def flusher_of(run_path):
    (flusher,) = (
        process
        for process in psutil.process_iter(["cmdline"])
        if (process.info["cmdline"] or [])[-2:] == ["stepring-flusher", str(run_path)]
    )
    return flusher


def cpu_s(process):
    """All its threads' time, from the process's CPU clock: /proc/PID/stat is only to 10 ms."""
    return time.clock_gettime(~process.pid << 3 | 2)  # as clock_getcpuclockid(3) makes it


@pytest.mark.parametrize("everything", [False, True], ids=["defaults", "everything"])
def test_flusher_load(everything, tmp_path, show):
    run_path = tmp_path / "run"
    with CountingReceiver() as receiver:
        otlp = {"STEPRING_ENDPOINT": receiver.endpoint, "STEPRING_PROTOCOL": "grpc"}
        with training(run_path, otlp if everything else {}):
            time.sleep(WARM_UP_S)
            flusher = flusher_of(run_path)
            began, used = time.monotonic(), cpu_s(flusher)
            time.sleep(MEASURED_S)
            share = (cpu_s(flusher) - used) / (time.monotonic() - began)
            private_mb = flusher.memory_full_info().uss / 1e6
        psutil.wait_procs([flusher], 10)
        received = receiver.counts()

    report = stepring.open_run(run_path).report()
    events = report["events"]
    assert events["dropped"] == 0
    assert events["recorded"] > 0.9 * RANKS * 100 * (WARM_UP_S + MEASURED_S) * 2 * SPANS_A_STEP
    if everything:
        assert received["logs"] >= events["recorded"]  # and findings, if any
        assert received["traces"] == events["recorded"] // 2 - RANKS  # less each start and end
        assert received["metrics"]
    what = "OTLP logs, traces and metrics, and findings" if everything else "default settings"
    show(f"| Flusher for 8 ranks, {what} | {share:.2%} of a core | {private_mb:.0f} MB |")
    assert share < MOST_OF_A_CORE
    assert private_mb < MOST_PRIVATE_MB
