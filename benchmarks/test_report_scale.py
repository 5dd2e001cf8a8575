"""`stepring report` on large runs is quick, small, linear, and still right."""

import json
import os
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest

from benchmarks.large.job import REDONE_STEPS, Job, write_job

MOST_CLOCK_READS = 1.5
MOST_MB = 1000
MANY_RANKS, MOST_CLOCK_READS_OF_MANY, MOST_MB_OF_MANY = 16_384, 1, 2000
MOST_GROWTH = 11
ROUNDS = 2

# A child inherits its parent's peak memory, so the command has a small parent of its own.
_TIMED = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
peak_kb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - began, peak_kb / 1000, file=sys.stderr)
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    clock_reads: float  # for each event


@pytest.fixture
def cost_of(tmp_path, clock_call, show):
    """`cost_of(job)` writes it, and times the whole command, Python's start included."""

    def cost_of(job, *, html=False, rounds=ROUNDS):
        path = tmp_path / "large"
        try:
            truth = write_job(path, job)
            os.sync()  # or the write-back would be timed too
            options = ["--html", "page.html"] if html else []
            results, clocks = [], []
            for _ in range(rounds):
                clocks += [clock_call.time_one() for _ in range(5)]
                results.append(timed_report(path, job, truth, options))
        finally:
            shutil.rmtree(path, ignore_errors=True)
        seconds, megabytes = min(each[0] for each in results), max(each[1] for each in results)
        cost = Cost(seconds, megabytes, seconds * 1e9 / truth.events / min(clocks))
        show(
            f"report{' --html' * html}, {job.ranks:,} ranks, {job.events:,} events,"
            f" {job.attempts} attempts, {'50 ms' if job.flush_ns else 'full'} chunks:"
            f" {seconds:.1f} s, {cost.clock_reads:.2f} clock reads an event, {megabytes:.0f} MB"
        )
        assert megabytes < (MOST_MB_OF_MANY if job.ranks == MANY_RANKS else MOST_MB)
        return cost

    return cost_of


def timed_report(path, job, truth, options):
    command = [sys.executable, "-m", "stepring", "report", path, "--json", *options]
    done = subprocess.run([sys.executable, "-c", _TIMED, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["complete"]
    assert report["events"]["recorded"] == truth.events
    assert report["metrics"]["training_batch_count"] == truth.batches
    faults = [(fault["rank"], fault["lost_steps"]) for fault in report["faults"]]
    assert faults == [(rank, REDONE_STEPS) for rank in truth.killed]
    (found,) = [each for each in report["findings"] if each["type"] != "compute_bound"]
    assert (found["type"], found["rank"], found["phase"]) == ("straggler", truth.straggler, "DATA")
    assert found["cost_s"] == pytest.approx(truth.straggler_cost_s, rel=0.05)
    return [float(figure) for figure in done.stderr.split()[-2:]]


def test_a_thousand_ranks_are_reported_in_linear_time(cost_of, show):
    small, large = cost_of(Job(1024, 10_000_000)), cost_of(Job(1024, 100_000_000))
    show(f"report, ten times the events: {large.seconds / small.seconds:.1f} times the time")
    assert large.seconds <= MOST_GROWTH * small.seconds
    assert large.clock_reads <= MOST_CLOCK_READS


def test_full_chunks_and_the_page_stay_within_the_same_bounds(cost_of):
    assert cost_of(Job(1024, 100_000_000, flush_ns=0), html=True).clock_reads <= MOST_CLOCK_READS


def test_sixteen_thousand_ranks_take_a_clock_read_an_event(cost_of):
    assert cost_of(Job(MANY_RANKS, 100_000_000)).clock_reads <= MOST_CLOCK_READS_OF_MANY


def test_two_ranks_are_reported_quickly_in_memory_that_does_not_grow(cost_of):
    small, large = (cost_of(Job(2, events), rounds=1) for events in (4_000_000, 40_000_000))
    assert large.megabytes < 1.2 * small.megabytes
    assert large.clock_reads <= MOST_CLOCK_READS


def test_hundreds_of_attempts_are_told_apart(cost_of):
    cost_of(Job(16, 10_000_000, attempts=300), rounds=1)
