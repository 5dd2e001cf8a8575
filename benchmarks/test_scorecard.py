"""The diagnosis names the cause and its cost, and leaves healthy runs alone."""

import shutil
from dataclasses import replace

import pytest

from benchmarks.scorecard.real import make_real
from benchmarks.scorecard.scoring import Score, missed_gates, score
from benchmarks.scorecard.simulated import make_simulated
from benchmarks.scorecard.table import table, totals
from benchmarks.scorecard.truth import HEALTHY, Truth

TRUTH = Truth("straggler", 0, "", delay=0.2, loss_s=10, ranks=[1], phase="DATA", steps=[0, 9])
FOUND = {
    "type": "straggler",
    "rank": 1,
    "ranks": [1],
    "phase": "DATA",
    "pattern": "fixed",
    "cost_s": 11.4,
}


@pytest.mark.parametrize(
    ("kind", "make", "least"), [("real", make_real, 56), ("simulated", make_simulated, 280)]
)
def test_causes_and_costs_are_right_with_no_false_alarm(kind, make, least, tmp_path, capsys):
    scores = [score(run) for run in make(tmp_path / kind, seed=1)]  # tuned on 0
    shutil.rmtree(tmp_path / kind)  # pytest would keep several sets, each of many megabytes
    with capsys.disabled():
        print("", *table(f"{kind} runs", scores), sep="\n")
    assert len(scores) >= least
    if missed := missed_gates(scores):
        pytest.fail("\n".join(missed), pytrace=False)


@pytest.mark.parametrize(
    "flaw",
    [
        {"type": "stall"},
        {"rank": 0},
        {"phase": "BACKWARD"},
        {"pattern": "rotating"},
        {"cost_s": 11.6},
        {"cost_s": 8.4},
    ],
    ids=str,
)
def test_each_flaw_in_a_finding_misses_a_gate(flaw):
    assert not missed_gates([Score("run", TRUTH, [FOUND], dropped=0)])
    assert missed_gates([Score("run", TRUTH, [FOUND | flaw], dropped=0)])


def test_one_false_alarm_or_dropped_event_misses_a_gate():
    healthy = Truth(HEALTHY, 0, "")
    clean = [Score("run", healthy, [], dropped=0)] * 99
    assert not missed_gates(clean)
    assert missed_gates([*clean, Score("run", healthy, [FOUND], dropped=0)])
    assert missed_gates([*clean, Score("run", healthy, [], dropped=1)])


def test_hard_cases_count_in_the_total_and_in_no_gate():
    in_backward, small = replace(TRUTH, phase="BACKWARD"), replace(TRUTH, delay=0.19)
    unplaced = FOUND | {"phase": "BACKWARD", "rank": None, "ranks": [0, 1]}
    scores = [
        Score("right", TRUTH, [FOUND], dropped=0),
        Score("vague", in_backward, [unplaced], dropped=0),
        Score("wrong", in_backward, [unplaced | {"rank": 0}], dropped=0),
        Score("silent", small, [FOUND | {"type": "compute_bound"}], dropped=0),
    ]
    assert [each.outcome for each in scores] == [each.name for each in scores]
    assert not missed_gates(scores)
    (total,) = (row for row in totals("", scores) if row.startswith("ALL FAULTS"))
    assert total.split()[2:7] == ["4", "1", "1", "1", "1"]
