"""Which hosts are blamed, and in what order."""

import random
from pathlib import Path

import pytest

from stepring.fleet import RunRow, survey
from stepring.fleet._hosts import rank_hosts
from stepring.fleet._rows import Job, Part
from support.fleet import STEPS, write_fleet, write_job
from support.jobs import Script


def test_the_one_slow_host_among_50_is_the_only_suspect():
    fleet = survey(write_fleet(Path("runs"), 120, random.Random(1)))
    assert (len(fleet.runs), len(fleet.hosts)) == (120, 50)
    assert [host.host for host in fleet.hosts if host.suspect] == ["node-17"]
    worst = fleet.hosts[0]
    assert worst.runs == sum("node-17" in run.hosts for run in fleet.runs)
    assert worst.straggler_s == pytest.approx(worst.straggler_runs * STEPS * 0.05, rel=0.2)
    assert any(host.faults or host.straggler_runs for host in fleet.hosts[1:])


@pytest.mark.parametrize(
    ("ends", "faults", "exceptions"),
    [
        ({1: (0.01, None)}, {"b": 1}, {}),
        ({1: (0.01, None), 0: (2, None), 2: (2, None)}, {"b": 1}, {}),  # then the launcher's kills
        ({0: (0.02, None), 1: (0.01, None), 2: (0.03, None)}, {}, {}),  # the scheduler's
        ({2: (0.01, "bad batch")}, {}, {"c": 1}),
        ({2: (0.01, "CUDA out of memory. Tried to allocate")}, {}, {"c": 1}),
        ({2: (0.01, "CUDA error: uncorrectable ECC error encountered")}, {"c": 1}, {}),
    ],
)
def test_a_fault_counts_only_against_a_machine_that_caused_it(ends, faults, exceptions):
    write_job("runs/job", "abc", ends=ends)
    fleet = survey("runs")
    assert [(run.state, run.faults) for run in fleet.runs] == [("failed", 1)]
    assert {host.host: host.faults for host in fleet.hosts if host.faults} == faults
    assert {host.host: host.exceptions for host in fleet.hosts if host.exceptions} == exceptions
    assert not any(host.suspect for host in fleet.hosts)


def test_a_hang_counts_against_the_host_that_stopped_and_not_the_one_that_timed_out():
    for rank, host in enumerate("abc"):
        with Script("runs/job", 0, rank, **{"host.name": host}) as process:
            process.batches(0, *range(1, 30))
            if host == "c":
                process.emit(29, "DATA_START", 28)
                process.emit(640, "PROCESS_LOST")
                continue
            process.emit(29, "BATCH_START", 28)
            process.emit(29.5, "BACKWARD_START", 28)
            raised = {"exception.type": "Timeout", "stepring.outcome": "failed"}
            process.emit(630 + rank, "PROCESS_END", **raised)
    worst, *others = survey("runs").hosts
    assert (worst.host, worst.faults, worst.fault_s > 590) == ("c", 1, True)
    assert [(host.faults, host.exceptions) for host in others] == [(0, 0)] * 2


def history(host, runs, *, failed=0, straggled=0, role="other"):
    parts = (Part(host, role, 1, n < failed, 0, 0, n < straggled, 0) for n in range(runs))
    return [Job(RunRow("job", "job", "finished"), [part]) for part in parts]


def others(count=20, **options):
    return [job for number in range(count) for job in history(f"other-{number}", 40, **options)]


def suspects(jobs):
    return [host.host for host in rank_hosts(jobs) if host.suspect]


@pytest.mark.parametrize("straggled", [6, 30])
def test_one_fault_in_one_run_ranks_below_a_habit(straggled):
    jobs = history("new", 1, failed=1) + history("slow", 40, straggled=straggled) + others()
    assert [host.host for host in rank_hosts(jobs)[:2]] == ["slow", "new"]
    assert suspects(jobs) == ["slow"]


def test_the_host_that_is_used_most_does_not_lead_for_that():
    jobs = history("busy", 2000, failed=100) + history("odd", 40, failed=4) + others(failed=2)
    assert rank_hosts(jobs)[0].host == "odd"
    assert suspects(jobs) == []


def test_a_host_is_not_blamed_for_always_having_rank_0():
    jobs = history("first", 40, straggled=30, role="lead") + others()
    jobs += history("second", 20, straggled=15, role="lead") + history("second", 20)
    assert suspects(jobs) == []
    assert suspects(history("first", 40, straggled=30, role="lead") + others()) == ["first"]


def test_a_lone_host_has_nobody_to_be_worse_than():
    (host,) = rank_hosts(history("only", 40, failed=30, role="alone"))
    assert (host.suspect, host.fault_runs, host.expected_fault_runs) == (False, 30, None)


def test_equal_hosts_seldom_give_a_suspect():
    rng = random.Random(0)

    def fleet():
        for number in range(30):
            runs = rng.choice([1, 5, 20, 60])
            failed, straggled = (sum(rng.random() < p for _ in range(runs)) for p in (0.03, 0.15))
            yield from history(f"node-{number}", runs, failed=failed, straggled=straggled)

    assert sum(bool(suspects(list(fleet()))) for _ in range(100)) <= 5
