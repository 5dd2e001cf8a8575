"""What the verdict says when only the command failed, and how evidence is worded."""

import dataclasses
import sys

from stepring.diagnosis import load_rules
from stepring.live._follower import follow
from stepring.views import evidence_rows
from stepring.views._evidence import _IF_SO, _LABELS, _UNSHOWN
from stepring.views._verdict import judge
from support.ddp import FOREVER, Job
from support.findings import finding
from support.jobs import Script
from support.processes import run_command

ADVICE = "No rank recorded the failure"


def test_a_command_that_fails_after_its_ranks_finished_still_gets_its_report():
    train = "import stepring\nwith stepring.start().span('BATCH'): pass"
    shell = ["sh", "-c", '"$0" -c "$1"; exit 3', sys.executable, train]
    result = run_command([sys.executable, "-m", "stepring", "run", "--", *shell], code=3)
    assert "cannot print the report" not in result.stderr
    assert ADVICE in result.stderr


def test_the_fault_of_an_earlier_attempt_is_not_blamed_for_it():
    for start, outcome in ((0, "failed"), (10, "finished")):
        with Script("run", start) as rank:
            rank.batches(start, start + 1, start + 2)
            rank.end(start + 3, outcome)
    report = follow("run").report()
    assert (report.state, len(report.faults)) == ("finished", 1)
    assert judge(dataclasses.replace(report, state="failed")).next[0].startswith(ADVICE)


def test_evidence_has_labels_and_units_and_leaves_out_a_rules_workings():
    evidence = {"delay_s": 0.031, "limit_gb": 80, "chronic": 1, "unsure": 0, "my_wait_s": 2}
    assert [row[1:] for row in evidence_rows(finding(evidence=evidence))] == [
        ("Mean delay of a step that was held up", "31 ms"),
        ("Memory limit", "80 GB"),
        ("My wait", "2 s"),
    ]


def test_all_evidence_of_the_built_in_rules_has_a_label():
    keys = {key for rule in load_rules().rules for key in (*rule.reads, *dict(rule._derived))}
    assert keys - {*_LABELS, *_IF_SO, *_UNSHOWN} == set()


def test_a_timeout_is_not_given_as_the_error_of_the_rank_that_was_absent():
    job = Job("run").train(range(50))
    job.train([50], lambda r, _, p: FOREVER if (r, p) == (1, "DATA") else 0).time_out(0, 60)
    report = follow("run").report()
    absent = dataclasses.replace(report.findings[0], evidence={"absent_ranks": 1})
    fault = dataclasses.replace(report.faults[0], rank=1, host="node-1", victims=(0,))
    error = judge(dataclasses.replace(report, findings=(absent,), faults=(fault,))).error
    assert error.startswith("Rank 1 on node-1 hung at step 50")
    assert "took rank 0 with it. The wait for it ended in RuntimeError" in error
