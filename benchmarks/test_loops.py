"""`stepring run` is right about generated loops, or says that it cannot tell."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.loops.clock import Truth
from benchmarks.loops.habits import Plan
from benchmarks.loops.scoring import OUTCOMES, Score, missed_gates, score

TRUTH = Truth(20, 2, 2, 0, Counter(), Counter(productive=6, validation=2, rollout=1, chore=1))
ROLLOUTS = "Some validation may be rollouts."
UNATTRIBUTED = "Some time could not be attributed, so goodput is an upper bound."
GAPS = "Some time could not be attributed, so it counts as other time."
THREADS = "Several threads trained."


@pytest.mark.timeout(1200)
def test_500_loops_are_right_or_say_that_they_may_not_be(show):
    # In a new process, since each loop is a fork, and must find no recorder and no thread.
    command = [sys.executable, "-m", "benchmarks.loops", "--seed", "102", "--count", "500"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    show(*done.stdout.splitlines())
    assert done.returncode == 0, done.stdout[-300:] + done.stderr


def outcome(*notes, batches=20, validations=2, owned_s=0, truths=(TRUTH,), **buckets):
    report = {
        "spans": [
            {"name": "BATCH", "count": batches},
            {"name": "VALIDATION", "count": validations},
        ],
        "time_s": {"productive": 6, "warmup": 0, "validation": 2, "other": 2} | buckets,
        "findings": [{"type": "unattributed", "cost_s": owned_s}],
        "diagnosis": {"notes": notes},
    }
    return score(Plan(), truths, 0, report).outcome


def test_a_count_is_exact_and_a_bucket_within_a_twentieth_of_wall_time():
    assert outcome() == outcome(productive=6.4, other=1.6) == "right"
    assert outcome(productive=6.6, other=1.4) == outcome(input=0.6) == "wrong"
    assert outcome(batches=21) == outcome(validations=1) == "wrong"


def test_a_note_excuses_only_what_it_is_about():
    taken_for_validation = {"validations": 4, "validation": 3, "other": 1}
    assert outcome(ROLLOUTS) == "wary"
    assert outcome(ROLLOUTS, **taken_for_validation) == "unsure"
    assert outcome(UNATTRIBUTED, THREADS, **taken_for_validation) == "wrong"
    assert outcome(ROLLOUTS, batches=21) == outcome(ROLLOUTS, validations=1) == "wrong"
    assert outcome(ROLLOUTS, validation=4, other=0) == "wrong"
    assert outcome(THREADS, truths=[TRUTH, TRUTH]) == "unsure"


def test_time_that_is_passed_as_productive_must_be_owned_up_to_in_full():
    assert outcome(UNATTRIBUTED, owned_s=1, productive=7, other=1) == "unsure"
    assert outcome(UNATTRIBUTED, owned_s=0.3, productive=7, other=1) == "wrong"


def test_a_note_that_gaps_count_as_other_time_is_neither_a_doubt_nor_an_excuse():
    assert outcome(GAPS, owned_s=1) == "right"
    assert outcome(GAPS, owned_s=1, productive=7, other=1) == "wrong"


def test_one_wrong_loop_or_over_a_tenth_in_doubt_misses_a_gate():
    right, wary, unsure, wrong, harmed = (Score(Plan(), each) for each in OUTCOMES)
    assert not missed_gates([right] * 9 + [unsure])
    assert missed_gates([right] * 8 + [unsure])
    assert missed_gates([right] * 9 + [wary, unsure])
    assert missed_gates([right] * 99 + [wrong])
    assert missed_gates([right] * 99 + [harmed])
