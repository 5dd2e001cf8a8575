"""Ranks that rightly do different things: they have uneven inputs, or one validates or saves."""

import random

import pytest

import stepring
from support.jobs import Script

WORK_S = 0.04


def train(batches, *, comm=False, barrier=True, epochs=6, aside=None, delays=None, hang=None):
    """Data parallelism. `batches` is each rank's in an epoch, and one that has no more waits.

    `aside` is a span, its rank, its seconds, and after every how many steps it comes. `delays` has
    the seconds added to DATA by rank and job's step. At the step `hang`, the last rank stops.
    """
    noise, ranks = random.Random(1), range(len(batches))
    scripts = [Script("run", 0, rank, steps_given=False) for rank in ranks]
    free, own_steps, step = [1.0 for _ in ranks], [0 for _ in ranks], 0

    def meet(op, members):
        end = max(free[rank] for rank in members) + 0.001
        for rank in members:
            if comm:
                scripts[rank].emit(free[rank], "COMM_START", op=op, group="world")
                scripts[rank].emit(end, "COMM_END")
            free[rank] = end

    def spend(rank, name, seconds, status="ok"):
        start, free[rank] = free[rank], free[rank] + seconds * noise.uniform(0.99, 1.01)
        scripts[rank].span(name, start, free[rank], status=status)

    for _ in range(epochs):
        for index in range(max(batches)):
            busy = [rank for rank in ranks if index < batches[rank]]
            for rank in busy:
                if step == hang and rank == ranks[-1]:
                    scripts[rank].emit(free[rank], "DATA_START")
                    for script in scripts:
                        with script:
                            script.end(free[rank] + 900, "failed")
                    return stepring.open_run("run").report()
                spend(rank, "DATA", 0.002 + (delays or {}).get((rank, step), 0))
                scripts[rank].emit(free[rank], "BATCH_START", own_steps[rank])
                spend(rank, "FORWARD", WORK_S / 2)
                scripts[rank].emit(free[rank], "BACKWARD_START")
                free[rank] += WORK_S / 2
            meet("all_reduce", ranks)
            step += 1
            for rank in busy:
                scripts[rank].emit(free[rank], "BACKWARD_END")
                spend(rank, "OPTIMIZER", 0.001)
                scripts[rank].emit(free[rank], "BATCH_END")
                own_steps[rank] += 1
                if index + 1 == batches[rank]:
                    spend(rank, "DATA", 0.0001, "skipped")
            if aside and step % aside[3] == 0:
                spend(aside[1], aside[0], aside[2])
                if barrier:
                    meet("barrier", ranks)
    for script in scripts:
        with script:
            script.end(max(free) + 0.01)
    return stepring.open_run("run").report()


def blamed(report):
    kinds = ("straggler", "stall", "hang", "input_imbalance", "slowdown", "checkpoint_skew")
    return [(each["type"], each["rank"]) for each in report["findings"] if each["type"] in kinds]


@pytest.mark.parametrize("comm", [False, True])
@pytest.mark.parametrize("batches", [(20, 30), (30, 20), (25, 26), (5, 90), (30, 10, 29, 20)])
def test_ranks_that_run_out_of_input_are_not_blamed_for_waiting(batches, comm):
    report = train(batches, comm=comm)
    assert blamed(report) == []
    assert [each["batches"] for each in report["per_rank"]] == [6 * each for each in batches]
    assert any("Inputs are uneven" in note for note in report["diagnosis"]["notes"])


@pytest.mark.parametrize("comm", [False, True])
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("batches", [(20, 30), (29, 30)])
def test_a_stall_is_still_put_on_its_rank_once_step_numbers_have_drifted(batches, rank, comm):
    report = train(batches, comm=comm, delays={(rank, 125): 1})
    assert blamed(report) == [("stall", rank)]
    assert report["findings"][0]["cost_s"] == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("comm", [False, True])
def test_a_straggler_is_still_named_with_uneven_inputs(comm):
    report = train((28, 30, 26), comm=comm, delays={(2, step): 0.02 for step in range(180)})
    assert ("straggler", 2) in blamed(report)
    assert {rank for _, rank in blamed(report)} == {2}


@pytest.mark.parametrize("comm", [False, True])
@pytest.mark.parametrize("step", [91, 100, 115])
def test_a_hang_is_put_on_the_rank_that_stopped_and_not_one_with_fewer_steps(step, comm):
    assert blamed(train((20, 30), comm=comm, hang=step)) == [("hang", 1)]


def test_a_stall_at_the_start_of_an_epoch_is_no_uneven_input():
    report = train((30, 30), delays={(0, 90): 1})
    assert (blamed(report), report["diagnosis"]["notes"]) == ([("stall", 0)], [])


@pytest.mark.parametrize("comm", [False, True])
@pytest.mark.parametrize("barrier", [False, True])
@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize(
    ("name", "every"), [("VALIDATION", 25), ("CHECKPOINT", 10), ("VALIDATION", 1)]
)
def test_one_ranks_validation_or_save_is_counted_and_is_no_stall(name, every, rank, barrier, comm):
    report = train((25, 25, 25), comm=comm, barrier=barrier, aside=(name, rank, 0.5, every))
    assert blamed(report) == []
    time, count = report["time_s"], 150 // every
    assert report["metrics"][f"training_{name.lower()}_count"] == count
    assert time[name.lower()] == pytest.approx(count * 0.5, rel=0.02)
    assert time["productive"] == pytest.approx(150 * (WORK_S + 0.002), rel=0.05)
    assert sum(time.values()) == pytest.approx(report["wall_s"])
