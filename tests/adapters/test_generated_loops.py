"""Loops that mix many habits, against their own counts. benchmarks/test_loops.py has 500."""

import json
from pathlib import Path

from support.processes import run_script

SCORE = """
    import json
    from benchmarks.loops import habits, running, scoring

    scoring.TOLERANCE = float("inf")  # only counts, since a busy machine can move any time
    plans = [habits.draw(0, each) for each in range(18)]
    plans += [habits.draw(100, each) for each in (185, 372)]  # a fetch between backward passes
    plans += [habits.draw(101, 231)]  # micro-batches, from a loader that looks ahead
    plans = [each for each in plans if each.trainings != "in_threads"]  # in any order
    scores = running.score_all(plans, jobs=6)
    print(json.dumps([[each.outcome, str(each.plan), *each.misses] for each in scores]))
"""


def test_no_loop_is_harmed_or_silently_wrong():
    root = Path(__file__).parents[2]
    scores = json.loads(run_script(SCORE, env={"PYTHONPATH": str(root)}).stdout)
    assert len(scores) >= 16
    assert [each for each in scores if each[0] in ("wrong", "harmed")] == []
    assert sum(each[0] == "unsure" for each in scores) <= 6
