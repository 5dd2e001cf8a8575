"""Spans that stand for several batches, or for part of a checkpoint, at times known exactly."""

import pytest

import stepring
from stepring.live._follower import follow
from stepring.report._compare import compare_runs
from support.jobs import Script


def calls(process, at, steps, seconds):
    """Each call waits 0.08 s for input, and runs eight batches."""
    for step in steps:
        process.span("DATA", at, at + 0.08, step)
        process.emit(at + 0.08, "BATCH_START", step, **{"stepring.batches": 8})
        process.emit(at := at + 0.08 + seconds, "BATCH_END")
    return at


def test_a_call_of_several_batches_counts_as_that_many_steps():
    with Script("run", 0) as first:
        at = calls(first, 1, [0], 5.8)
        at = calls(first, at, range(8, 80, 8), 0.8)
    with Script("run", 30) as second:
        second.end(calls(second, 31, range(64, 96, 8), 0.8))
    report = stepring.open_run("run").report()
    assert report["metrics"]["training_batch_count"] == 80 + 32
    assert report["faults"][0]["lost_steps"] == 16
    assert report["time_s"]["warmup"] == pytest.approx(5)
    assert report["time_s"]["reprocessing"] == pytest.approx(0.8 + 0.88)
    (rank,) = report["per_rank"]
    assert (rank["step"], rank["batches"], rank["batch_p50_s"]) == (95, 112, pytest.approx(0.1))


def test_such_calls_compare_with_single_batches():
    with Script("calls", 0) as process:
        process.end(calls(process, 1, range(0, 160, 8), 0.8))
    with Script("singles", 0) as process:
        process.batches(0, *(1 + 0.11 * n for n in range(161)))
        process.end(19)
    sides = compare_runs(follow("calls"), follow("singles"))
    assert [sides.a.step_mean_s, sides.b.step_mean_s] == pytest.approx([0.11, 0.11])
    assert sides.a.steps == 160 - 3 * 8  # its warm-up is three calls


def test_a_pause_in_such_a_call_is_one_stall():
    with Script("run", 0) as process:
        at = calls(process, 1, range(0, 160, 8), 0.8)
        at = calls(process, at, [160], 4.8)
        process.end(calls(process, at, range(168, 320, 8), 0.8))
    found = stepring.open_run("run").report()["findings"]
    stalls = [(each["step"], each["cost_s"]) for each in found if each["type"] == "stall"]
    assert stalls == [(160, pytest.approx(4, rel=0.05))]


@pytest.mark.parametrize("count", [3, 3000])
def test_the_files_of_a_checkpoint_are_one_duration(count):
    with Script("run", 0) as process:
        for step in range(count):
            process.batches(step, at := 4 * step, at + 1)
            process.span("CHECKPOINT", at + 1, at + 2, step)
            process.emit(at + 2, "CHECKPOINT_START", step, **{"stepring.continues": True})
            process.emit(at + 4, "CHECKPOINT_END")
        process.end(4 * count)
    (row,) = [r for r in stepring.open_run("run").report()["spans"] if r["name"] == "CHECKPOINT"]
    assert (row["count"], row["total_s"]) == (count, 3 * count)
    assert row["p50_s"] == pytest.approx(3, rel=0.01)


@pytest.mark.parametrize("minor", [False, True])
def test_ranks_that_leave_the_writing_to_rank_0_make_no_skew(minor):
    for rank in range(3):
        with Script("run", 0, rank) as process:
            for first in range(0, 100, 20):
                at = first * 0.15
                process.batches(first, *(at + 0.1 * n for n in range(21)))
                marks = {"stepring.minor": 1} if rank and minor else {}
                process.emit(at + 2, "CHECKPOINT_START", first + 19, **marks)
                process.emit(at + (2.01 if rank else 3), "CHECKPOINT_END")
            process.end(15)
    types = [each["type"] for each in stepring.open_run("run").report()["findings"]]
    assert types == ["checkpoint_pressure" if minor else "checkpoint_skew"]


def test_a_rank_that_did_not_load_the_checkpoint_is_still_compared_step_by_step():
    for rank, first in enumerate((500, 0, 0)):
        with Script("run", 0, rank, steps_given=rank == 0) as process:
            if first:
                process.emit(0.5, "STEP_INFERRED", first)
            for index in range(100):
                at, own_s = 1 + index * 0.2, 0.18 if rank == 2 else 0.08
                process.emit(at, "BATCH_START", first + index)
                process.span("FORWARD", at, at + own_s)
                process.span("BACKWARD", at + own_s, at + 0.199)
                process.emit(at + 0.199, "BATCH_END")
            process.end(21)
    found = stepring.open_run("run").report()["findings"]
    assert [(each["type"], each["rank"]) for each in found] == [("straggler", 2)]
