"""Jobs that stop moving."""

import time

import pytest

import stepring
from support.ddp import FOREVER, STEP_S, Job
from support.jobs import T0


def hangs(path):
    return [f for f in stepring.open_run(path).report()["findings"] if f["type"] == "hang"]


def sleeper(rank, step, phase, seconds=FOREVER):
    return lambda *where: seconds if where == (rank, step, phase) else 0


def ago(seconds):
    """A start for a job that is still running."""
    return (time.time_ns() - T0) / 1e9 - seconds


def beat(job):
    for script in job.scripts:
        script.appender.commit(alive_ns=time.time_ns())


@pytest.mark.parametrize("phase", ["DATA", "FORWARD", "OPTIMIZER"])
@pytest.mark.parametrize("rank", [0, 2])
def test_the_sleeper_is_named_and_not_the_rank_that_timed_out(tmp_path, rank, phase):
    Job(tmp_path, 3, skew=0.1).train(range(60), sleeper(rank, 50, phase)).time_out(1, after=30)
    report = stepring.open_run(tmp_path).report()
    (hang,) = report["findings"]  # and so it is not called compute-bound
    assert (hang["type"], hang["rank"], hang["step"], hang["phase"]) == ("hang", rank, 50, phase)
    assert (hang["ongoing"], hang["cost_s"]) == (False, pytest.approx(30, abs=0.2))
    assert report["faults"][0]["rank"] == 1


def test_a_sleeper_that_wakes_after_the_timeout_is_still_named(tmp_path):
    job = Job(tmp_path).train(range(21), sleeper(1, 20, "FORWARD"))
    job.now[1] = job.heard[1] + 10.2
    job.emit(1, "FORWARD_END")
    job.emit(1, "BACKWARD_START")
    job.time_out(0, after=10)
    assert [(each["rank"], each["phase"]) for each in hangs(tmp_path)] == [(1, "FORWARD")]


def test_a_sleeper_whose_record_just_stops_is_still_named(tmp_path):
    job = Job(tmp_path).train(range(21), sleeper(1, 20, "FORWARD"))
    job.now[0] = job.heard[0] + 30
    job.emit(0, "EXCEPTION_DETECTED")
    job.commit()
    assert [(each["rank"], each["phase"]) for each in hangs(tmp_path)] == [(1, "FORWARD")]


def test_no_rank_is_named_when_all_are_at_the_same_place(tmp_path):
    Job(tmp_path).train(range(21), sleeper(1, 20, "BACKWARD")).time_out(0, after=30)
    (hang,) = hangs(tmp_path)
    assert (hang["rank"], hang["ranks"], hang["phase"]) == (None, [0, 1], "BACKWARD")


def test_a_rank_that_runs_out_of_data_and_leaves_is_named(tmp_path):
    job = Job(tmp_path).train(range(20))
    job.emit(1, "PROCESS_END", **{"stepring.outcome": "finished"})
    job.now[1] = FOREVER
    job.train([20])
    job.now[0] = job.heard[0] + 30
    job.emit(0, "PROCESS_LOST")
    job.commit()
    assert [(each["rank"], each["phase"]) for each in hangs(tmp_path)] == [(1, "BETWEEN")]


def test_a_crash_is_no_hang_however_long_its_victims_wait(tmp_path):
    job = Job(tmp_path).train(range(21), sleeper(1, 20, "FORWARD"))
    job.now = [job.heard[0] + 600, job.heard[1] + 0.01]
    job.everyone("PROCESS_LOST")
    job.commit()
    assert hangs(tmp_path) == []


def test_a_hang_is_reported_while_it_lasts(tmp_path):
    job = Job(tmp_path, start=ago(10)).train(range(21), sleeper(1, 20, "FORWARD"))
    beat(job)
    report = stepring.open_run(tmp_path).report()
    (hang,) = report["findings"]
    assert (hang["rank"], hang["ongoing"]) == (1, True)
    assert [row["phase"] for row in report["per_rank"]] == ["BACKWARD", "FORWARD"]
    assert report["per_rank"][1]["phase_age_s"] > 6


@pytest.mark.parametrize(("earlier", "hung"), [(None, False), (50, False), (1, True)])
def test_the_limit_for_a_checkpoint_is_learned_from_earlier_ones(tmp_path, earlier, hung):
    job = Job(tmp_path, start=ago(105 + (earlier or 0))).train(range(20))
    if earlier:
        job.save(earlier)
    job.train(range(20, 40)).save(FOREVER).train([40])
    beat(job)
    assert [(each["rank"], each["phase"]) for each in hangs(tmp_path)] == [(0, "CHECKPOINT")] * hung


def test_a_checkpoint_of_thirty_steps_is_no_hang_or_stall(tmp_path):
    Job(tmp_path).train(range(50)).save(30 * STEP_S).train(range(50, 100)).finish()
    found = stepring.open_run(tmp_path).report()["findings"]
    assert {each["type"] for each in found} <= {"checkpoint_pressure", "compute_bound"}


def test_a_window_waits_out_its_grace_for_ranks_that_are_late_or_unseen(tmp_path):
    (rules := tmp_path / "rules.yaml").write_text("window: {steps: 10, grace_s: 20}")
    job = Job(tmp_path, start=ago(30), about={"stepring.world_size": "3"})
    job.train(range(50), sleeper(1, 25, "DATA"), sync=None)
    job.commit()
    run = stepring.open_run(tmp_path, rules=rules)
    assert run.report()["diagnosis"]["windows"] == 0
    beat(job)
    diagnosis = run.report()["diagnosis"]
    assert (diagnosis["windows"], diagnosis["late_ranks"], diagnosis["unseen_ranks"]) == (
        4,
        [1],
        [2],
    )
    assert run.report()["diagnosis"] == diagnosis  # each is analysed once


def test_a_window_does_not_wait_for_a_dead_rank(tmp_path):
    job = Job(tmp_path, start=ago(6)).train(range(50), sleeper(1, 25, "DATA"), sync=None)
    job.now[1] = job.heard[1]
    job.emit(1, "PROCESS_LOST")
    job.commit()
    diagnosis = stepring.open_run(tmp_path, window=10).report()["diagnosis"]
    assert (diagnosis["windows"], diagnosis["dead_ranks"]) == (4, [1])


@pytest.mark.parametrize("name", ["VALIDATION", "CHECKPOINT", "log"])
def test_a_fatal_hang_does_not_teach_its_own_limit(tmp_path, name):
    job = Job(tmp_path).train(range(20))
    with job.span(name):
        job.now = [now + 1 for now in job.now]
    job.train(range(20, 40)).emit(1, f"{name}_START")
    job.now[1] = FOREVER
    job.train([40]).time_out(0, after=100)
    assert [(each["rank"], each["phase"]) for each in hangs(tmp_path)] == [(1, name)]


def test_a_rank_that_never_reaches_its_first_step_is_named(tmp_path):
    job = Job(tmp_path)
    job.now[1] = FOREVER
    job.heard[1] = 0
    job.train([0]).time_out(0, after=1800)
    assert [(each["rank"], each["step"]) for each in hangs(tmp_path)] == [(1, 0)]


def test_between_batches_the_rank_that_is_in_another_span_than_the_rest_is_named(tmp_path):
    job = Job(tmp_path, 4).train(range(20))
    for rank in range(4):
        job.emit(rank, "log_START" if rank == 3 else "VALIDATION_START")
    job.time_out(0, after=1800)
    assert [(each["ranks"], each["phase"]) for each in hangs(tmp_path)] == [([3], "log")]
