"""What recording adds to a 100 ms step of 100 collectives, on two real gloo ranks.

A step's wall time varies by more than the whole gate, so this adds up processor time: what the
wrappers add to the training thread, and the rank's share of all that the flusher uses.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import stepring
from benchmarks.collective_rank import CALLS, KINDS, PAIRS, WATCHED_STEPS
from benchmarks.test_flusher_load import cpu_s, flusher_of

RANKS, STEP_S, MOST = 2, 0.1, 0.005


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_of_100_collectives(kind, tmp_path, show):
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "STEPRING_DIR": str(tmp_path),
        "STEPRING_RUN": "run",
        "WORLD_SIZE": str(RANKS),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-m", "benchmarks.collective_rank", kind],
                    env=environment | {"RANK": str(rank)},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                )
            )
            for rank in range(RANKS)
        ]
        call_s = sum(float(each.stdout.readline()) for each in ranks) / RANKS / 1e9
        flusher = flusher_of(tmp_path / "run")
        used_s = cpu_s(flusher)
        assert [each.stdout.readline() for each in ranks] == [b"\n"] * RANKS
        flusher_s = (cpu_s(flusher) - used_s) / WATCHED_STEPS / RANKS
        for each in ranks:
            each.stdin.close()

    report = stepring.open_run(tmp_path / "run").report()
    counts = [row["count"] for row in report["spans"] if row["name"] == "COMM"]
    assert counts == [(PAIRS + WATCHED_STEPS) * CALLS] * RANKS
    thread, background = call_s * CALLS / STEP_S, flusher_s / STEP_S
    show(
        f"| 100 {kind} collectives in 100 ms | {call_s * 1e6:.1f} µs a call | {thread:.2%} in the"
        f" thread | {background:.2%} in the flusher | {thread + background:.2%} in all |"
    )
    assert thread + background <= MOST
