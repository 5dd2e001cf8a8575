"""Checks the native reader of stacks on any Python."""

import json
from pathlib import Path

from support.processes import run_command

BUSY_RANK = Path(__file__).with_name("busy_rank.py")


def walk_a_busy_rank(python, module, count):
    """Which functions a walk meets is chance, so it goes on until it has met each kind."""
    unseen = {"down", "flicker", "consume", "short_lived", "made"}
    for seed in range(1, 9):
        command = [python, BUSY_RANK, module, count, seed]
        tally = json.loads(run_command(command, timeout=3000).stdout)
        assert tally["false"] == []
        assert tally["true"] > count / 2
        if not (unseen := unseen - set(tally["functions"])):
            return tally
    raise AssertionError(f"no walk met {unseen}")
