"""Loops that mix many habits, against their own clocks. benchmarks/test_loops.py has 500."""

import json
from pathlib import Path

from support.processes import run_script

SCORE = """
    import json
    from benchmarks.loops import habits, running, scoring

    scoring.TOLERANCE = 0.15  # a busy machine may stop a loop between its clock and our hook
    plans = [habits.draw(0, each) for each in range(18)]
    plans += [habits.draw(100, each) for each in (185, 372)]  # a fetch between backward passes
    # A fetched batch that is split in two is a known miss: see docs/performance.md.
    scores = running.score_all([each for each in plans if each.step != "micro_batches"], jobs=6)
    print(json.dumps([[each.outcome, str(each.plan), *each.misses] for each in scores]))
"""


def test_no_loop_is_harmed_or_silently_wrong():
    root = Path(__file__).parents[2]
    scores = json.loads(run_script(SCORE, env={"PYTHONPATH": str(root)}).stdout)
    assert len(scores) >= 16
    assert [each for each in scores if each[0] in ("wrong", "harmed")] == []
    assert sum(each[0] == "unsure" for each in scores) <= 6
