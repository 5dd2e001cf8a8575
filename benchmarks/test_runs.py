"""`stepring runs` hardly slows with the runs that it has seen, and finds the slow host."""

import json
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.fleet import write_fleet

MOST_GROWTH = 2
ROUNDS = 5


def timed(folder, *flags):
    began = time.perf_counter()
    command = [sys.executable, "-m", "stepring", "runs", folder, *flags]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return time.perf_counter() - began, printed


@pytest.mark.parametrize("ranks_a_host", [1, 8])
def test_ten_times_the_runs_take_at_most_twice_as_long(ranks_a_host, tmp_path, monkeypatch, show):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    sizes, unseen_s = (100, 1000), []
    for runs in sizes:
        write_fleet(Path(str(runs)), runs, random.Random(runs), ranks_a_host=ranks_a_host)
        seconds, printed = timed(str(runs), "--json")
        unseen_s.append(seconds)
        fleet = json.loads(printed)
        assert (len(fleet["runs"]), len(fleet["hosts"])) == (runs, 50)
        assert fleet["hosts"][0]["host"] == "node-17"
        assert timed(str(runs), "--json")[1] == printed
    assert [host["host"] for host in fleet["hosts"] if host["suspect"]] == ["node-17"]

    title, ratios = f"runs, {4 * ranks_a_host} ranks each", []
    show(f"{title}, unseen: {unseen_s[0]:.1f} s for 100, {unseen_s[1]:.1f} s for 1,000")
    for flags in ([], ["--json"]):
        rounds = [[timed(str(runs), *flags)[0] for runs in sizes] for _ in range(ROUNDS)]
        few, many = map(min, zip(*rounds, strict=True))
        ratios.append(many / few)
        show(f"{title}, seen{', JSON' * len(flags)}: {few:.2f} s, {many:.2f} s, {many / few:.2f}x")
    assert max(ratios) <= MOST_GROWTH
