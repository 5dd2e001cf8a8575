"""Past `max_journal_mb` the detail goes, and the totals stay exact."""

import random
from pathlib import Path

import pytest

import stepring
from support.jobs import Script
from support.processes import run_stepring

SMALL, LARGE = 1 << 19, 1 << 30
# These are made from the detail.
OF_DETAIL = ("net_goodput", "loss_s", "fixes", "findings", "diagnosis", "folded", "run")


def totals(report):
    return {key: value for key, value in report.items() if key not in OF_DETAIL}


def train(job, at, steps, seed):
    """With every kind of time, and spans and a background save that stay open across folds."""
    draw = random.Random(seed)
    job.emit(at, "TRAINING_START")
    job.emit(at, "a long one_START", thread=7)
    for step in steps:
        job.span("DATA", at, at := at + draw.uniform(0.001, 0.01))
        job.emit(at, "BATCH_START", step)
        job.span("FORWARD", at, at := at + draw.uniform(0.01, 0.1))
        job.emit(at, "BATCH_END", status="failed" if step % 5000 == 77 else "ok")
        if step % 3000 == 2999:
            job.span("VALIDATION", at, at := at + 3)
            job.emit(at, "CHECKPOINT_ASYNC_END")
            job.emit(at, "CHECKPOINT_START")
            job.emit(at := at + 2, "CHECKPOINT_SYNC_END")
            job.emit(at, "EXCEPTION_DETECTED", **{"exception.type": "Handled"})
        if step % 1000 == 0:
            job.appender.commit()
    job.emit(at, "a long one_END", thread=7)
    return at


def write_job(path, max_bytes, resume_at, rank=0):
    with Script(path, 0, rank, max_bytes=max_bytes) as job:
        at = train(job, 5, range(24_000), 1)
        job.emit(at, "BATCH_START", 24_000)
        job.emit(at + 1, "PROCESS_LOST")
    with Script(path, at + 60, rank, max_bytes=max_bytes) as job:
        job.end(train(job, at + 70, range(resume_at, resume_at + 27_000), 2))
    return stepring.open_run(path).report()


# The redoing ends in the first segment, among the folded events, and after them.
@pytest.mark.parametrize("resume_at", [23_900, 15_000, 0])
def test_a_folded_run_has_the_totals_of_one_that_kept_everything(resume_at):
    folded, whole = write_job("small", SMALL, resume_at), write_job("large", LARGE, resume_at)
    assert totals(folded) == totals(whole)
    assert whole["net_goodput"] <= folded["net_goodput"] <= folded["goodput"]
    assert folded["faults"][0]["lost_steps"] >= 23_995 - resume_at
    assert (whole["folded"], folded["folded"]["exact"], folded["complete"]) == (None, True, True)
    kept = stepring.open_run("small").spans()
    assert set(range(folded["folded"]["until_step"] + 2, resume_at + 27_000)) <= set(kept["step"])


def test_an_unforeseen_end_of_the_redoing_is_estimated_and_the_report_says_so():
    folded, whole = write_job("small", SMALL, 15_000, 1), write_job("large", LARGE, 15_000, 1)
    assert not folded["folded"]["exact"]
    assert folded["time_s"] == pytest.approx(whole["time_s"], rel=0.05, abs=3)
    assert "is an estimate" in " ".join(run_stepring("report", "small").stdout.split())


def test_a_reader_that_is_overtaken_catches_up_from_the_totals():
    with Script("job", 0, max_bytes=SMALL) as job:
        at = 0
        run = None
        for first in range(0, 60_000, 20_000):
            at = train(job, at, range(first, first + 20_000), first)
            job.appender.commit()
            run = run or stepring.open_run("job")
            assert totals(run.report()) == totals(stepring.open_run("job").report())
    assert run.report()["metrics"]["training_batch_count"] == 60_000 - 12


def test_damaged_totals_count_as_unreadable_bytes_and_trimmed_events():
    recorded = write_job("job", SMALL, 23_900)["events"]["recorded"]
    for path in Path("job").rglob("totals"):
        path.write_bytes(path.read_bytes()[:-1])
    report = stepring.open_run("job").report()
    assert (report["complete"], report["folded"]) == (False, None)
    assert report["events"]["recorded"] + report["events"]["trimmed"] == recorded
    sizes = [path.stat().st_size for path in Path("job").rglob("totals")]
    assert report["events"]["skipped_bytes"] == sum(sizes)


def test_a_recorder_stays_in_its_bound_and_the_report_says_what_has_detail():
    with stepring.start(max_journal_mb=1, on_full="wait") as recorder, recorder.span("TRAINING"):
        for _ in range(500_000):
            with recorder.span("BATCH"):
                pass
    files = [path for path in Path(recorder.path, "journal").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) <= 1 << 20
    report = stepring.open_run().report()
    assert (report["events"]["recorded"], report["complete"]) == (1_000_004, True)
    assert [(row["name"], row["count"]) for row in report["spans"]] == [
        ("BATCH", 500_000),
        ("TRAINING", 1),
    ]
    assert 0 < report["folded"]["from_s"] < report["folded"]["until_s"] < report["wall_s"]
    assert "there is detail" in " ".join(run_stepring("report").stdout.split())
