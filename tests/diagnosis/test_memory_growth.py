"""Scripted memory, at ten steps a second. tests/goodput/test_fault_causes.py has a real leak."""

import math
import random

import pytest

import stepring
from stepring.live import follow
from stepring.views._verdict import judge
from support.jobs import Script
from support.samples import Meter


def write(seconds, *shapes, limit=16, steps_per_s=10):
    """Each shape gives a rank's GB at a time."""
    for rank in range(len(shapes)):
        with Script("run", 0, rank, **{"host.name": "a"}) as process:
            process.batches(0, *(n / steps_per_s for n in range(round(seconds * steps_per_s) + 1)))
            process.end(seconds)
    with Meter("run") as meter:
        for at in range(1, seconds):
            sample(meter, at, shapes, limit)


def sample(meter, at, shapes, limit):
    used = [shape(at) for shape in shapes]
    room = {"rank_memory_free": limit - sum(used), "rank_memory_limit": limit}
    for rank, own in enumerate(used):
        meter.rank(at, rank, rank_memory_used=own, **room)


def found():
    findings = stepring.open_run("run").report()["findings"]
    return [each for each in findings if each["type"] == "memory_growth"]


def flat(_):
    return 2


def leak(at):
    return 2 + 0.01 * at


@pytest.mark.parametrize("seconds", [10, 300])
def test_a_leak_names_its_rank_and_the_step_at_which_the_shared_limit_is_reached(seconds):
    write(seconds, flat, leak)
    (finding,) = found()
    assert (finding["rank"], finding["host"], finding["cost_s"]) == (1, "a", 0)
    assert finding["evidence"]["limit_step"] == pytest.approx(12_000, rel=0.02)
    assert " MB a step, and will reach the memory limit of 16 GB" in finding["summary"]


def test_ranks_that_all_leak_reach_it_sooner():
    write(100, leak, leak)
    (finding,) = found()
    assert (finding["rank"], finding["ranks"]) == (None, [0, 1])
    assert finding["evidence"]["limit_step"] == pytest.approx(6_000, rel=0.02)


noise = random.Random(0)
LEAKS = {
    "after a warm-up": lambda at: leak(at) + min(at, 20) / 10,
    "under a sawtooth": lambda at: leak(at) + at % 7 / 10,
    "in noise": lambda at: leak(at) + noise.random() / 5,
    "that begins late": lambda at: leak(max(at - 280, 0)),
    "by stairs": lambda at: leak(at // 10 * 10),
}
HEALTHY = {
    "warm-up": lambda at, _: 2 + min(at, 4) / 4,
    "a cache that fills": lambda at, seconds: 2 + 3 * min(at / seconds, 0.7),
    "a cache that nears its size": lambda at, seconds: 5 - 3 * math.exp(-2 * at / seconds),
    "a logarithm": lambda at, _: 2 + math.log(at),
    "one jump": lambda at, seconds: 2 + at * 1e-5 + 3 * (at > seconds / 2),
    "a sawtooth": lambda at, seconds: 2 + 8 * (at / seconds % 0.34),
    "noise": lambda *_: 2 + noise.random(),
    "a trickle": lambda at, _: 2 + at * 2e-4,
}


@pytest.mark.parametrize("kind", LEAKS)
def test_a_leak_is_found(kind):
    write(400, LEAKS[kind], steps_per_s=1)
    (finding,) = found()
    assert finding["evidence"]["growth_mb_per_step"] == pytest.approx(10, rel=0.15)


@pytest.mark.parametrize("seconds", [15, 400])
@pytest.mark.parametrize("kind", HEALTHY)
def test_other_growth_is_not(kind, seconds):
    write(seconds, lambda at: HEALTHY[kind](at, seconds), steps_per_s=100 / seconds)
    assert found() == []


def test_a_follower_keeps_one_finding_up_to_date_and_drops_it_when_growth_stops():
    seen = {}
    with Script("run", 0, **{"host.name": "a"}) as process, Meter("run") as meter:
        process.appender.commit()
        follower = follow("run")
        for at in range(1, 91):
            process.batches(10 * (at - 1), *(at - 1 + n / 10 for n in range(11)))
            sample(meter, at, [lambda at: leak(min(at, 60))], 16)
            process.appender.commit(), meter.appender.commit()
            if at == 60:
                assert "hung" not in judge(follower.report()).headline
            if at % 5 == 0:
                seen[at] = [f for f in follower.report().findings if f.type == "memory_growth"]
    assert len({seen[at][0].id for at in range(20, 61, 5)}) == 1
    assert seen[60][0].evidence["left_s"] == pytest.approx(1340, rel=0.02)
    assert seen[5] == seen[80] == seen[90] == []
