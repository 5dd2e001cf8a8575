"""The buckets, on runs whose times are known exactly."""

import math
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stepring
from stepring.goodput._advice import best_interval, slowdown
from support.jobs import Script


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def report_of(path):
    return stepring.open_run(path).report()


def buckets(report):
    return {name: seconds for name, seconds in report["time_s"].items() if seconds}


def test_the_worked_example(run):
    with Script(run, 0) as first:
        first.batches(0, 5, 13, 16, 19, 22, 25)
    with Script(run, 30) as second:
        second.batches(2, 35, 43, 46, 49)
        second.end(49)
    report = report_of(run)
    assert buckets(report) == {
        "startup": 5,
        "warmup": 5,
        "productive": 15,
        "downtime": 5,
        "restart": 5,
        "reprocessing": 14,
    }
    assert (report["state"], report["wall_s"], report["goodput"]) == ("finished", 49, 15 / 49)
    (fault,) = report["faults"]
    bill = {"detection_s": 0, "downtime_s": 5, "restart_s": 5, "reprocessing_s": 14, "cost_s": 24}
    assert fault.items() >= {"kind": "unknown", "rank": 0, "lost_steps": 3, **bill}.items()
    assert report["metrics"].items() >= {
        ("training_batch_count", 8),
        ("training_batch_time_ms", 34_000),
        ("training_time_ms", 15_000),
        ("training_lost_step_count", 3),
        ("training_fault_count", 1),
        ("training_auto_restart_downtime_ms", 5000),
        ("training_manual_downtime_ms", 0),
        ("training_system_restart_time_ms", 5000),
        ("training_reprocessing_time_ms", 14_000),
    }


def test_each_instant_is_in_the_first_bucket_that_fits(run):
    with Script(run, 0) as job:
        job.span("DATA", 1, 2)  # start-up comes first
        job.emit(2, "EPOCH_START")
        job.batches(0, 2, 6)
        job.span("DATA", 7, 9)
        job.emit(9, "BATCH_START")
        job.span("CHECKPOINT", 10, 11)
        job.emit(13, "BATCH_END")
        job.span("LOGGING", 14, 17)
        job.emit(17, "VALIDATION_START")
        job.span("DATA", 17, 18)
        job.span("BATCH", 18, 22)
        job.emit(22, "VALIDATION_END")
        job.span("BATCH", 22, 28, status="failed")
        job.span("DATA", 28, 40, thread=9)  # blocks nobody
        job.batches(3, 40, 44)
        job.emit(44, "CHECKPOINT_ASYNC_END")
        job.end(50)
    report = report_of(run)
    assert buckets(report) == {
        "startup": 2,
        "input": 2,
        "checkpoint": 1,
        "validation": 5,
        "productive": 4 + 1 + 3 + 1 + 12 + 4,
        "other": 3 + 6 + 6,
    }
    assert report["metrics"].items() >= {
        ("training_batch_count", 3),
        ("training_evaluation_passes", 1),
        ("training_validation_time_ms", 5000),
        ("training_checkpoint_sync_time_ms", 1000),
        ("training_checkpoint_async_time_ms", 33_000),
        ("training_checkpoint_time_ms", 34_000),
    }


def test_the_lead_rank_is_cut_off_at_another_ranks_fault(run):
    with Script(run, 0) as lead, Script(run, 0, rank=1) as other:
        lead.batches(0, 1, 2, 3)
        lead.span("CHECKPOINT", 3, 4)
        lead.batches(2, 5, 9)
        lead.emit(20, "PROCESS_LOST")
        other.batches(0, 1, 2, 3)
        other.emit(7, "PROCESS_LOST")
    with Script(run, 25) as lead, Script(run, 24, rank=1) as other:
        lead.batches(2, 26, 27, 28)
        lead.end(28)
        other.end(28)
    report = report_of(run)
    assert buckets(report) == {
        "startup": 1,
        "productive": 3,
        "checkpoint": 1,
        "detection": 3,
        "downtime": 17,
        "restart": 2,
        "reprocessing": 1,
    }
    assert [(f["rank"], f["lost_steps"], f["cost_s"]) for f in report["faults"]] == [(1, 1, 23)]


def test_a_clean_stop_is_manual_downtime_and_no_fault(run):
    with Script(run, 0) as first:
        first.batches(0, 0, 1, 2)
        first.end(2, "stopped")
    with Script(run, 10) as second:
        second.batches(2, 10, 11)
        second.end(11)
    report = report_of(run)
    assert (report["faults"], buckets(report)) == ([], {"productive": 3, "downtime": 8})
    metrics = report["metrics"]
    assert (metrics["training_manual_downtime_ms"], metrics["training_lost_step_count"]) == (
        8000,
        0,
    )


def test_lost_steps_are_unknown_if_nobody_gave_a_step(run):
    for start in (0, 10):
        with Script(run, start, steps_given=False) as job:
            job.batches(0, start, start + 1, start + 2)
            job.emit(start + 2, "PROCESS_LOST")
    report = report_of(run)
    assert [fault["lost_steps"] for fault in report["faults"]] == [None, None]
    assert report["metrics"]["training_lost_step_count"] is None
    assert buckets(report) == {"productive": 4, "downtime": 8}


def test_a_step_repeated_within_an_attempt_is_never_lost(run):
    with Script(run, 0) as first:
        first.batches(0, 0, 1, 2, 3)
        first.batches(1, 3, 4, 5)
    with Script(run, 5):
        pass  # dies before its first batch
    with Script(run, 6) as third:
        third.batches(1, 6, 7, 8, 9)
        third.batches(1, 9, 10)
        third.end(10)
    report = report_of(run)
    assert [fault["lost_steps"] for fault in report["faults"]] == [2, 0]
    assert buckets(report) == {"productive": 7, "downtime": 1, "reprocessing": 2}


def test_a_wait_that_lost_its_end_does_not_swallow_the_run(run):
    with Script(run, 0) as job:
        job.batches(0, 0, 1)
        job.emit(1, "DATA_START")
        job.batches(1, 2, 3, 4)
        job.end(4)
    assert buckets(report_of(run)) == {"productive": 3, "input": 1}


def test_time_that_is_missing_from_the_record_is_not_productive(run):
    with Script(run, 0) as job:
        job.batches(0, 0, 1)
        job.appender.skip_to(100)
        job.batches(50, 50, 51)
        job.end(51)
    report = report_of(run)
    assert (buckets(report), report["complete"]) == ({"productive": 2, "other": 49}, False)


def test_an_exception_followed_by_silence_is_the_fault(run):
    with Script(run, 0) as job:
        job.batches(0, 0, 1)
        job.emit(2, "EXCEPTION_DETECTED")
        job.batches(1, 2, 3)
    assert (report_of(run)["state"], report_of(run)["faults"]) == ("unknown", [])
    with Script(run, 5) as job:
        job.batches(2, 5, 6)
        job.emit(8, "EXCEPTION_DETECTED", **{"exception.type": "OSError"})
    assert [(f["kind"], f["detection_s"]) for f in report_of(run)["faults"]] == [
        *(("unknown", 0), ("exception", 2)),
    ]


def test_a_sender_with_no_process_end_has_finished_once_training_has(run):
    for start in (0, 10):
        with Script(run, start, **{".received": "unnumbered"}) as job:
            job.emit(start, "TRAINING_START")
            job.batches(start, start, start + 1)
            job.emit(start + 1, "TRAINING_END")
    report = report_of(run)
    assert (report["state"], report["faults"]) == ("finished", [])
    assert report["metrics"]["training_manual_downtime_ms"] == 9000


def faulty_job(path, faults):
    """Attempts of 1,000 one-second steps, with a save of 2 s after 500."""
    for attempt in range(faults + 1):
        at = 2000 * attempt
        with Script(path, at) as job:
            job.batches(500 * attempt, *range(at, at + 501))
            job.span("CHECKPOINT", at + 500, at + 502)
            job.batches(500 * attempt + 500, *range(at + 502, at + 1003))
            job.emit(at + 1002, "PROCESS_LOST" if attempt < faults else "PROCESS_END")
    return report_of(path)["checkpoint_advice"]


def test_advice_needs_evidence_and_is_close_to_youngs(tmp_path):
    scant = faulty_job(tmp_path / "scant", 1)
    assert (scant["enough_evidence"], scant["interval_s"], scant["cost_s"]) == (False, None, 2)
    advice = faulty_job(tmp_path / "ample", 3)
    assert (advice["between_faults_s"], advice["current_interval_s"]) == (4008 / 3, 1000)
    assert advice["interval_s"] == pytest.approx(math.sqrt(2 * 2 * 4008 / 3), rel=0.03)
    assert advice["interval_steps"] == round(advice["interval_s"])
    assert 1000 < advice["saving_s"] < 1500  # 1,500 s were in fact redone


@pytest.mark.parametrize(("cost", "between"), [(1, 86_400), (60, 3600), (300, 1000)])
def test_no_other_interval_does_noticeably_better(cost, between):
    advised = slowdown(best_interval(cost, between), cost, between)
    assert advised <= 1.001 * min(slowdown(t, cost, between) for t in range(1, between))


NAMES = ["BATCH", "BATCH", "DATA", "VALIDATION", "CHECKPOINT", "EPOCH", "OWN"]
ANY_EVENT = st.tuples(
    st.integers(-2, 6),  # some are out of order
    st.sampled_from(
        [f"{name}_{edge}" for name in NAMES for edge in ("START", "END")]
        + ["CHECKPOINT_ASYNC_END", "EXCEPTION_DETECTED", "BATCH", "BATCH", "BATCH"]
    ),
    st.none() | st.integers(0, 6),
    st.sampled_from([0, 0, 0, 1]),
    st.sampled_from(["ok", "ok", "ok", "failed"]),
)
ANY_PROCESS = st.tuples(
    st.integers(0, 2),
    st.integers(-20, 30),
    st.lists(ANY_EVENT, max_size=25),
    st.sampled_from([None, "PROCESS_LOST", "finished", "stopped", "failed"]),
)


@given(st.lists(ANY_PROCESS, min_size=1, max_size=5))
def test_in_any_job_buckets_are_never_negative_sum_to_wall_time_and_survive_rereading(processes):
    path = tempfile.mkdtemp(dir=".")
    live, at = None, 0
    for rank, pause, events, ending in processes:
        at += pause
        with Script(path, at, rank) as job:
            for index, (delay, name, step, thread, status) in enumerate(events):
                at += delay
                if name == "BATCH":
                    job.span(name, at, at := at + 1, step, thread, status)
                else:
                    job.emit(at, name, step, thread, status)
                if index % 4 == 0:
                    job.appender.commit()
                    live = live or stepring.open_run(path)
                    check_buckets(live.report())
            if ending == "PROCESS_LOST":
                job.emit(at, ending)
            elif ending:
                job.end(at, ending)
    offline = report_of(path)
    assert live is None or live.report() == offline
    for use in range(1, offline["uses"] + 1):
        check_buckets(stepring.open_run(path, use=use).report())


def check_buckets(report):
    assert min(report["time_s"].values()) >= 0
    assert sum(report["time_s"].values()) == pytest.approx(report["wall_s"])
    assert all(value is None or value >= 0 for value in report["metrics"].values())
