"""Checks the native reader of stacks on any Python."""

import json
from pathlib import Path

from support.processes import run_command

BUSY_RANK = Path(__file__).with_name("busy_rank.py")


def walk_a_busy_rank(python, module, count):
    tally = json.loads(run_command([python, BUSY_RANK, module, count, 1], timeout=3000).stdout)
    assert tally["false"] == []
    assert tally["true"] > count / 2
    assert {"down", "flicker", "consume", "short_lived", "made"} <= set(tally["functions"])
    return tally
