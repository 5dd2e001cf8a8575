"""What the verdict says when the command failed and its ranks did not."""

import dataclasses
import sys

from stepring.live._follower import follow
from stepring.views._verdict import judge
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
