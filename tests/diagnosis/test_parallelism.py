"""Jobs whose collectives were recorded, and so can be replayed."""

import random

import pytest

import stepring
from stepring.live._findings import LiveFindings
from stepring.live._follower import Follower
from stepring.live._series import RunSeries
from support.jobs import Script
from support.pipeline import REDUCE_S, SEND_S, WORK, Pipeline
from support.processes import run_stepring


def diagnose(factor=lambda *_: 1, replicas=2, stages=2, **options):
    """The findings that blame something, the report, and what the fault truly cost."""
    wall_s = Pipeline("run", replicas, stages, **options).train(factor=factor)
    healthy_s = Pipeline("healthy", replicas, stages, **options).train()
    report = stepring.open_run("run").report()
    findings = [each for each in report["findings"] if each["type"] != "compute_bound"]
    return findings, report, wall_s - healthy_s


def slow(ranks, phase, by, steps=range(1000)):
    return lambda rank, step, now: by if rank in ranks and now == phase and step in steps else 1


@pytest.mark.parametrize(("replicas", "stages"), [(4, 1), (1, 4), (2, 2), (8, 4)])
def test_a_healthy_job_has_no_finding_and_no_slowdown(replicas, stages):
    findings, report, _ = diagnose(replicas=replicas, stages=stages)
    assert (findings, report["diagnosis"]["notes"]) == ([], [])
    assert report["parallelism"]["layout"] == {"dp": replicas, "pp": stages}
    assert report["parallelism"]["slowdown"] == pytest.approx(1.01, abs=0.03)


def test_communication_and_bubble_are_those_of_the_schedule():
    _, report, _ = diagnose(replicas=2, stages=3, noise=0)
    passes_s = WORK["FORWARD"] + WORK["BACKWARD"]
    figures = report["parallelism"]
    assert figures["bubble_s"] == pytest.approx(80 * 2 * passes_s, rel=0.03)
    # Each way, a step waits for both hops of the first microbatch, and two of each later one.
    assert figures["communication_s"] == pytest.approx(80 * (REDUCE_S + 16 * SEND_S), rel=0.03)


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize(
    ("phase", "by"),
    [("DATA", 40), ("FORWARD", 2), ("BACKWARD", 1.5), ("BACKWARD", 1.12), ("OPTIMIZER", 9)],
)
def test_a_straggler_is_named_in_any_phase_with_its_cost(stages, phase, by):
    (found,), _, cost_s = diagnose(slow([1], phase, by), 4, stages)
    assert (found["type"], found["ranks"], found["phase"]) == ("straggler", [1], phase)
    assert found["cost_s"] == pytest.approx(cost_s, rel=0.1)


def test_a_small_delay_is_costed_from_where_it_began_in_a_window():
    (found,), _, cost_s = diagnose(slow([1], "BACKWARD", 1.09, range(25, 1000)), 4, 1)
    assert found["ranks"] == [1]
    assert found["steps"][0][0] == pytest.approx(25, abs=3)
    assert found["cost_s"] == pytest.approx(cost_s, rel=0.15)


def test_three_quarters_of_many_ranks_that_turn_slow_at_input_are_named():
    ranks = [rank for rank in range(16) if rank % 4]
    (found,), _, _ = diagnose(slow(ranks, "DATA", 60, range(18, 1000)), 16, 1)
    assert (found["type"], found["ranks"], found["phase"]) == ("straggler", ranks, "DATA")


@pytest.mark.parametrize("replicas", [2, 3, 4])
def test_a_few_ranks_that_take_turns_to_be_slow_are_not_taken_for_noise(replicas):
    def in_turn(rank, step, phase):
        return 2 if (rank, phase) == (step % replicas, "FORWARD") else 1

    (found,), _, cost_s = diagnose(in_turn, replicas, 1)
    assert found["type"] == "straggler"
    assert (found["pattern"], found["phase"]) == ("rotating", "FORWARD")
    assert found["cost_s"] == pytest.approx(cost_s, rel=0.1)


def test_small_delays_in_any_phase_of_any_rank_are_a_busy_hosts_and_name_nobody():
    rng = random.Random(1)
    delays = {"DATA": 26, "FORWARD": 1.6, "BACKWARD": 1.3, "OPTIMIZER": 7}
    unlucky = [(rng.randrange(2), rng.choice(list(delays))) for _ in range(1000)]
    findings, _, _ = diagnose(
        lambda rank, step, phase: delays[phase] if (rank, phase) == unlucky[step] else 1, 2, 1
    )
    assert [each for each in findings if each["type"] == "straggler"] == []


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_stage_that_waits_for_input_is_named(replicas):
    first_stage = list(range(replicas))
    (found,), _, cost_s = diagnose(slow(first_stage, "DATA", 40), replicas, 4)
    assert (found["type"], found["ranks"], found["phase"]) == ("input_bound", first_stage, "DATA")
    assert found["cost_s"] == pytest.approx(cost_s, rel=0.1)


def test_a_stage_of_one_rank_is_heavy_if_it_always_was_and_straggles_if_it_turned_slow():
    (found,), _, cost_s = diagnose(slow([2], "BACKWARD", 1.5), 1, 4)
    assert (found["type"], found["rank"], found["phase"]) == ("stage_imbalance", 2, "BACKWARD")
    assert found["cost_s"] == pytest.approx(cost_s, rel=0.1)
    Pipeline("later", 1, 4).train(factor=slow([2], "BACKWARD", 1.5, range(50, 83)))
    (found,) = stepring.open_run("later").report()["findings"]
    assert (found["type"], found["rank"], found["steps"]) == ("straggler", 2, [[50, 82]])


def test_a_heavy_stage_costs_what_moving_its_layers_would_save():
    def moved(rank, _, phase):
        return 1 if phase != "FORWARD" else 1.6 if rank >= 6 else 0.8

    (found,), report, cost_s = diagnose(moved, 2, 4)
    assert (found["type"], found["rank"], found["ranks"]) == ("stage_imbalance", None, [6, 7])
    assert found["cost_s"] == pytest.approx(cost_s, rel=0.1)
    lost = 1 - 1 / report["parallelism"]["slowdown"]
    assert lost == pytest.approx(cost_s / (report["wall_s"] - 1), abs=0.02)


def test_batches_of_unequal_size_are_no_straggler():
    def size(rank, step, phase):
        passes = phase in ("FORWARD", "BACKWARD")
        return random.Random(step * 4 + rank).uniform(0.6, 1.4) if passes else 1

    (found,), _, cost_s = diagnose(size, 4, 1)
    assert (found["type"], found["ranks"]) == ("work_imbalance", [])
    assert found["cost_s"] == pytest.approx(cost_s, rel=0.15)


def test_the_rank_that_all_slow_transfers_have_in_common_is_named():
    (found,), _, cost_s = diagnose(slow([5], "COMM", 5), 4, 3)
    assert (found["type"], found["ranks"], found["phase"]) == ("slow_link", [5], "COMM")
    assert found["cost_s"] == pytest.approx(cost_s, rel=0.1)


@pytest.mark.parametrize(("first", "sure"), [(0, False), (30, True)])
def test_a_slow_majority_is_named_and_with_more_confidence_if_it_turned_slow(first, sure):
    (found,), _, _ = diagnose(slow([0, 1, 3], "FORWARD", 2, range(first, 83)), 4, 1)
    assert (found["type"], found["ranks"]) == ("straggler", [0, 1, 3])
    assert (found["confidence"] > 0.8) == sure


@pytest.mark.parametrize(("replicas", "first"), [(8, 0), (4, 30)])
def test_a_fast_minority_makes_no_straggler_of_the_rest(replicas, first):
    findings, _, _ = diagnose(slow([2], "BACKWARD", 0.5, range(first, 83)), replicas, 1)
    assert findings == []


def test_a_stall_is_put_on_the_rank_that_paused_and_not_on_the_stages_that_waited():
    (found,), _, _ = diagnose(slow([3], "BACKWARD", 20, [50]), 2, 3)
    assert [found[key] for key in ("type", "rank", "phase", "step")] == ["stall", 3, "BACKWARD", 50]


def test_a_wait_in_a_collective_that_was_not_recorded_is_not_taken_for_work():
    job = Pipeline("run", 4, 1)
    for step in range(60):
        for rank in range(4):
            job.emit(rank, "DATA_START")
            job.now[rank] += 0.03 if rank == 2 else 0.001
            job.emit(rank, "DATA_END")
            job.emit(rank, "BATCH_START", step)
            job.emit(rank, "FORWARD_START")
        job.now = [max(job.now) + 0.05] * 4  # as a broadcast of buffers does
        for rank in range(4):
            job.emit(rank, "FORWARD_END")
        job.meet(dict.fromkeys(range(4), {"op": "all_reduce", "group": "0,1, 2,3"}), 0.005)  # noqa: RUF024
        for rank in range(4):
            job.emit(rank, "BATCH_END")
    job.train(0)
    (found,) = stepring.open_run("run").report()["findings"]
    assert (found["ranks"], found["phase"]) == ([2], "DATA")
    assert found["cost_s"] == pytest.approx(60 * 0.029, rel=0.05)


def test_a_transfer_that_computing_hides_is_no_communication():
    for rank in range(2):
        with Script("run", 0, rank) as script:
            for step in range(43):
                script.emit(step, "BATCH_START", step)
                call = {"op": "all_reduce", "group": "world", "blocking": False}
                script.emit(step + 0.1, "COMM_START", thread=1, **call)
                script.span("BACKWARD", step + 0.1, step + 0.7)
                script.emit(step + 0.9, "COMM_END", thread=1, wait_ns=200_000_000)
                script.emit(step + 1, "BATCH_END")
            script.end(43)
    figures = stepring.open_run("run").report()["parallelism"]
    assert figures["communication_s"] == pytest.approx(40 * 0.2, rel=0.01)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"absent": [3]}, "not in view"),
        ({"describe": lambda call: call | {"enqueued": True}}, "only being enqueued"),
        ({"describe": lambda call: None if call["op"] == "recv" else call}, "no match"),
        ({"describe": lambda call: call | {"group": "nowhere"}}, "no match"),
        ({"describe": lambda call: call | {"peer": 1e30, "seq": -1.5}}, "no match"),
        ({"describe": lambda call: None}, "no collective was recorded"),
    ],
)
def test_where_the_record_lacks_what_the_replay_needs_nobody_is_named(options, why):
    findings, report, _ = diagnose(slow([1], "FORWARD", 3), **options)
    assert not any(each["ranks"] for each in findings)
    assert why in " ".join(report["diagnosis"]["notes"])
    assert (report["parallelism"] or {}).get("slowdown") is None


def test_calls_in_an_order_that_cannot_have_ended_are_refused():
    for rank in range(2):
        with Script("run", 0, rank) as script:
            for step in range(20):
                script.emit(step, "BATCH_START", step)
                for at, op in enumerate(("barrier", "all_gather")[:: 1 - 2 * rank]):
                    script.emit(step + at / 2, "COMM_START", op=op, group="world")
                    script.emit(step + at / 2 + 0.2, "COMM_END")
                script.emit(step + 1, "BATCH_END")
            script.end(20)
    report = stepring.open_run("run").report()
    assert "in a circle" in " ".join(report["diagnosis"]["notes"])
    assert report["parallelism"]["slowdown"] is None


def test_data_parallel_ranks_are_still_compared_by_their_times_with_no_replay():
    def enqueued(call):
        return call | {"enqueued": True}

    (found,), _, _ = diagnose(slow([1], "DATA", 40), 4, 1, describe=enqueued)
    assert (found["type"], found["ranks"], found["phase"]) == ("straggler", [1], "DATA")


def test_the_terminal_top_and_the_metrics_show_the_layout_and_its_costs():
    figures = diagnose()[1]["parallelism"]
    assert "The pipeline's bubble took 2.4" in run_stepring("report", "run").stdout
    assert "dp 2 x pp 2   slowdown 1.0" in run_stepring("top", "run").stdout
    series = RunSeries(Follower("run", live=True))
    LiveFindings(series, since_ns=0, log=None, warn=pytest.fail).update()
    values = {(each.name, each.labels.get("axis")): each.value for each in series.finding_points}
    assert values["stepring_layout_size", "pp"] == 2
    assert values["stepring_communication_seconds", None] == figures["communication_s"]
