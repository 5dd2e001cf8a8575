"""Collectives and the layout, in real gloo jobs that make no call to record them."""

import os
from collections import Counter

import pytest

import stepring
from support import parallel_job as job
from support.journal import own_events
from support.processes import json_lines, run_command, torchrun, warnings_in

KINDS = [kind.__name__ for kind in job.KINDS]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parallel")
    env = {"STEPRING_DIR": str(directory), "GLOO_SOCKET_IFNAME": "lo"}
    earlier = os.getcwd()
    os.chdir(directory)
    try:
        result = run_command(torchrun(job.__file__, ranks=4), env=env)
    finally:
        os.chdir(earlier)
    assert warnings_in(result.stderr) == []
    return directory, json_lines(result.stdout)


def starts(path, name, rank):
    return [e for e in own_events(path) if e["event"] == f"{name}_START" and e["rank"] == rank]


def test_results_are_the_same_bit_for_bit(launch):
    assert len(launch[1]) == 4
    for line in launch[1]:
        unrecorded, recorded = line["digests"]
        assert recorded == unrecorded
        assert list(recorded) == KINDS


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("ddp", lambda rank: {"dp": rank}),
        ("by_hand", lambda rank: {"dp": rank}),
        ("fsdp", lambda rank: {"dp": rank}),
        ("tensor", lambda rank: {"tp": rank}),
        ("mesh", lambda rank: {"dp": rank // 2, "tp": rank % 2}),
        ("pipeline", lambda rank: {"pp": rank // 2, "dp": rank % 2}),
    ],
)
def test_the_layout_is_given_and_the_slow_rank_is_named(launch, kind, layout):
    path = launch[0] / kind
    given = [(e["rank"], e["attributes"]) for e in own_events(path) if e["event"] == "RANK_LAYOUT"]
    assert sorted(given, key=str) == [(rank, layout(rank)) for rank in range(4)]
    report = stepring.open_run(path).report()
    assert report["parallelism"]["slowdown"] > 1
    stragglers = [each for each in report["findings"] if each["type"] == "straggler"]
    assert (stragglers[0]["ranks"], stragglers[0]["phase"]) == ([job.SLOW_RANK], "BACKWARD")
    for rank in range(4):
        assert [each["step"] for each in starts(path, "BATCH", rank)] == list(range(job.STEPS))
    assert [e for e in own_events(path) if e["event"] == "COMM_END" and "status" in e] == []


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("ddp", {"broadcast world": 1, "all_reduce world": 2}),
        ("by_hand", {"all_reduce world": 1, "barrier world": 1}),
        ("fsdp", {"all_gather world": 4, "reduce_scatter world": 2, "all_reduce world": 1}),
        ("tensor", {"all_reduce world later": 3, "all_reduce world": 1}),
        (
            "mesh",
            {
                "all_reduce tp later": 3,
                "all_gather dp": 1,
                "reduce_scatter dp": 1,
                "all_reduce world": 1,
            },
        ),
        ("pipeline", {"send pp later": 4, "recv pp later": 4, "all_reduce dp later": 4}),
    ],
)
def test_each_call_of_a_step_is_recorded_once(launch, kind, expected):
    for rank in range(4):
        calls = [
            e["attributes"] for e in starts(launch[0] / kind, "COMM", rank) if e.get("step") == 5
        ]
        names = [
            f"{c['op']} {c['group']}{'' if c.get('blocking', True) else ' later'}" for c in calls
        ]
        assert Counter(names) == expected
        assert {each["peer"] for each in calls if "peer" in each} <= {(rank + 2) % 4}
        assert not any("enqueued" in each for each in calls)


@pytest.mark.parametrize("phase", ["FORWARD", "BACKWARD"])
def test_a_pipelines_step_is_one_batch_of_microbatches_on_every_stage(launch, phase):
    expected = [(step, each) for step in range(job.STEPS) for each in range(job.MICROBATCHES)]
    for rank in range(4):
        found = starts(launch[0] / "pipeline", phase, rank)
        assert [(each["step"], each["attributes"]["microbatch"]) for each in found] == expected
