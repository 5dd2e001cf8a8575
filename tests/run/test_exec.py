"""A rank that replaces its program with `exec`, and records again."""

import pytest

import stepring
from support.jobs import Script
from support.processes import helpers, run_script, wait_until


def program(start, rank, identity):
    return Script("run", start, rank, **{"stepring.os_process": identity})


def test_the_time_and_steps_of_both_programs_are_one_attempt():
    with program(0, 0, "x") as before:
        before.batches(0, 1, 2, 3)
        before.emit(4, "PROCESS_LOST")
    with program(5, 0, "x") as after:
        after.batches(2, 6, 7, 8, 9)
        after.end(9)
    report = stepring.open_run("run").report()
    assert (report["state"], report["attempts"], report["faults"]) == ("finished", 1, [])
    assert report["metrics"]["training_batch_count"] == report["per_rank"][0]["batches"] == 5
    time_s = {bucket: seconds for bucket, seconds in report["time_s"].items() if seconds}
    assert time_s == pytest.approx({"startup": 3, "productive": 5, "other": 1})
    assert "exec" in report["diagnosis"]["notes"][0]


def test_one_rank_of_two_that_execs_starts_no_new_attempt_and_a_later_death_is_a_fault():
    with program(0, 0, "x") as steady:
        steady.batches(0, 3, 4, 5)
        steady.end(7)
    with program(0, 1, "y") as before:
        before.emit(1, "PROCESS_LOST")
    with program(2, 1, "y") as after:
        after.batches(0, 3, 4, 5)
        after.emit(6, "PROCESS_LOST")
    report = stepring.open_run("run").report()
    assert (report["attempts"], report["ranks"]) == (1, [0, 1])
    assert [(fault["rank"], fault["step"]) for fault in report["faults"]] == [(1, 1)]


def test_a_process_that_closes_its_recorder_and_starts_another_is_not_joined():
    for start in (0, 5):
        with program(start, 0, "x") as each:
            each.batches(start, start + 1, start + 2)
            each.end(start + 2, "failed")
    assert stepring.open_run("run").report()["attempts"] == 2


@pytest.mark.parametrize(
    ("target", "batches", "faults"),
    [("sys.executable", 10, []), ("'/bin/true'", 5, []), ("'absent'", 5, ["killed"])],
)
def test_a_real_exec_is_no_fault_but_a_death_after_a_failed_one_is(
    target, batches, faults, tmp_path
):
    run_script(f"""
        import contextlib, os, sys, stepring
        with stepring.start(run="job") as recorder:
            for _ in range(5):
                with recorder.span("BATCH"):
                    pass
            if len(sys.argv) == 1:
                with contextlib.suppress(OSError):
                    os.execv({target}, [sys.executable, sys.argv[0], "again"])
                os._exit(0)
    """)
    wait_until(lambda: not helpers(tmp_path))
    report = stepring.open_run().report()
    assert (report["attempts"], report["metrics"]["training_batch_count"]) == (1, batches)
    assert [fault["kind"] for fault in report["faults"]] == faults
    assert ("ends at an exec" in str(report["diagnosis"]["notes"])) == ("true" in target)
