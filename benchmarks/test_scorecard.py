"""The diagnosis names the cause and its cost, and leaves healthy runs alone."""

import shutil
from dataclasses import replace
from functools import partial

import pytest

from benchmarks.scorecard.causes import cause_table, missed_cause_gates, score_causes
from benchmarks.scorecard.parallel import make_parallel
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
    "host": None,
    "cost_s": 10.9,
    "confidence": 0.5,
}


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("kind", "make", "least"),
    [
        ("real", make_real, 106),
        ("simulated", make_simulated, 280),
        ("no-collectives", partial(make_simulated, collectives=False), 280),
        ("parallel", make_parallel, 180),
    ],
)
def test_causes_and_costs_are_right_with_no_false_alarm(kind, make, least, tmp_path, capsys):
    scores = [score(run) for run in make(tmp_path / kind, seed=4)]  # tuned on 0 to 3
    shutil.rmtree(tmp_path / kind)  # pytest would keep several sets, each of many megabytes
    with capsys.disabled():
        print("", *table(f"{kind} runs", scores), sep="\n")
    assert len(scores) >= least
    if missed := missed_gates(scores):
        pytest.fail("\n".join(missed), pytrace=False)


@pytest.mark.timeout(1200)
def test_the_cause_is_right(tmp_path, show):
    outcomes = score_causes(tmp_path, seed=3)  # tuned on 0 to 2
    show(*cause_table(outcomes))
    assert missed_cause_gates(outcomes) == []


@pytest.mark.parametrize(
    "flaw",
    [
        {"type": "stall"},
        {"rank": 0},
        {"ranks": [1, 2]},
        {"phase": "BACKWARD"},
        {"pattern": "rotating"},
        {"cost_s": 11.1},
        {"cost_s": 8.9},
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


@pytest.mark.parametrize(("delay", "least"), [(0.2, 97), (0.05, 90)])
def test_each_size_of_delay_has_its_own_gate(delay, least):
    truth = replace(TRUTH, delay=delay, phase="BACKWARD")
    right = Score("run", truth, [FOUND | {"phase": "BACKWARD"}], dropped=0)
    silent = Score("run", truth, [], dropped=0)
    assert not missed_gates([right] * least + [silent] * (100 - least))
    assert missed_gates([right] * (least - 1) + [silent] * (101 - least))


@pytest.mark.parametrize("error", [0.021, -0.021])
def test_net_goodput_must_be_within_two_points_in_nineteen_runs_of_twenty(error):
    near, far = (Score("run", TRUTH, [FOUND], 0, each) for each in (error * 0.9, error))
    assert not missed_gates([near] * 19 + [far])
    assert missed_gates([near] * 18 + [far])


def test_sure_findings_must_be_right_nine_times_in_ten():
    sure = FOUND | {"confidence": 0.9}
    right = Score("run", TRUTH, [sure], dropped=0)
    one_too_many = Score("run", TRUTH, [FOUND, sure | {"type": "slow_link"}], dropped=0)
    assert not missed_gates([right] * 9 + [one_too_many])
    assert missed_gates([right] * 8 + [one_too_many])


def test_a_stage_of_one_rank_may_have_either_type_with_its_own_cost():
    truth = replace(TRUTH, other_type="stage_imbalance", other_loss_s=5)
    stage = FOUND | {"type": "stage_imbalance", "pattern": None, "cost_s": 5}
    assert not missed_gates([Score("run", truth, [each], dropped=0) for each in (FOUND, stage)])
    assert missed_gates([Score("run", truth, [stage | {"phase": "FORWARD"}], dropped=0)])
    assert missed_gates([Score("run", TRUTH, [stage], dropped=0)])


def test_unseen_waits_count_in_the_total_and_in_no_gate():
    unseen = replace(TRUTH, phase="BACKWARD", collectives=False)
    unplaced = FOUND | {"phase": "BACKWARD", "rank": None, "ranks": [0, 1]}
    scores = [
        Score("right", TRUTH, [FOUND], dropped=0),
        Score("vague", unseen, [unplaced], dropped=0),
        Score("wrong", unseen, [unplaced | {"rank": 0}], dropped=0),
        Score("silent", unseen, [FOUND | {"type": "compute_bound"}], dropped=0),
    ]
    assert [each.outcome for each in scores] == [each.name for each in scores]
    assert not missed_gates(scores)
    (total,) = (row for row in totals("", scores) if row.startswith("ALL FAULTS"))
    assert total.split()[2:7] == ["4", "1", "1", "1", "1"]
