"""Collectives and the layout, in real gloo jobs that make no call to record them."""

import contextlib
from collections import Counter
from pathlib import Path

import pytest
import torch

import stepring
from stepring.adapters import Patches
from stepring.adapters.torch._layout import Layout
from support import parallel_job as job
from support.journal import own_events
from support.processes import json_lines, run_command, torchrun, warnings_in


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parallel")
    env = {"STEPRING_DIR": str(directory), "GLOO_SOCKET_IFNAME": "lo"}
    env["PYTHONPATH"] = str(Path(__file__).parents[1])
    with contextlib.chdir(directory):
        result = run_command(torchrun("-m", job.__name__, ranks=4), env=env, timeout=400)
    return directory, json_lines(result.stdout), warnings_in(result.stderr)


def starts(path, name, rank):
    return [e for e in own_events(path) if e["event"] == f"{name}_START" and e["rank"] == rank]


def test_results_are_the_same_bit_for_bit_and_so_are_compiled_graphs(launch):
    assert len(launch[1]) == 4
    for line in launch[1]:
        unrecorded, recorded = line["outcomes"]
        assert recorded == unrecorded
        assert len(recorded) == len(job.CASES)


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


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("compiled", {"all_reduce world ok": 4, "all_gather world ok": 2, "barrier world ok": 2}),
        ("modes", {"all_reduce world ok": 4}),
        ("subclasses", {}),
        ("unawaited", {"all_reduce world skipped": 2, "barrier world ok": 1}),
        ("groups", {"all_reduce 0,1,3 ok": 1, "barrier 0,1,3 ok": 1}),
        ("timeout", {"all_reduce world failed": 1, "barrier world ok": 1}),
        ("by_program", {"barrier row ok": 1}),
        ("turned_off", {}),
        ("broken", {}),
    ],
)
def test_an_odd_call_is_recorded_once_or_not_at_all(launch, case, expected):
    events = [each for each in own_events(launch[0] / case) if each["rank"] == 0]
    ends = {e["span_id"]: e.get("status", "ok") for e in events if e["event"] == "COMM_END"}
    assert expected == Counter(
        f"{each['attributes']['op']} {each['attributes']['group']} {ends[each['span_id']]}"
        for each in starts(launch[0] / case, "COMM", 0)
    )


def test_a_back_end_that_may_only_enqueue_is_marked(launch):
    (call,) = starts(launch[0] / "device", "COMM", 0)
    assert call["attributes"] == {
        "op": "all_reduce",
        "group": "world",
        "bytes": 16,
        "enqueued": True,
    }


def test_a_failure_of_ours_is_one_warning_for_each_rank(launch):
    assert [("hooks failed" in each, "on purpose" in each) for each in launch[2]] == [
        (True, True)
    ] * 4


def test_a_call_that_does_not_block_says_how_long_training_waited(launch):
    """Rank 0 waits for the slow stage's gradients."""
    events = [each for each in own_events(launch[0] / "pipeline") if each["rank"] == 0]
    began = {each["span_id"]: each for each in events if each["event"] == "COMM_START"}
    waits = [
        (each["attributes"]["wait_ns"], each["time_ns"] - began[each["span_id"]]["time_ns"])
        for each in events
        if each["event"] == "COMM_END" and "blocking" in began[each["span_id"]]["attributes"]
    ]
    assert all(0 < waited <= whole + 1e6 for waited, whole in waits)
    assert sum(waited for waited, _ in waits) > job.STEPS * job.DELAY_S * 1e9 / 2


@pytest.mark.parametrize(
    ("size", "names", "uses", "expected"),
    [
        (8, {"tp": [0, 1], "fsdp": [0, 2], "stage": [0, 4]}, {}, ["pp", "dp", "tp"]),
        (4, {"world": [0, 1, 2, 3], "a": [0, 1], "b": [0, 2]}, {"dp": [0, 2]}, ["dp", "a"]),
        (4, {}, {"dp_shard": [0, 1], "dp_replicate": [0, 2]}, ["dp_replicate", "dp_shard"]),
        (4, {"shard": [0, 1], "replicate": [0, 2]}, {}, ["dp_replicate", "dp_shard"]),
        (2, {"cp": [0, 1]}, {"dp_shard": [0, 1]}, ["cp"]),
        (4, {"tp": [0, 1]}, {}, []),  # what the other axis is for is not known
        (4, {"tp": [0, 3], "dp": [0, 1]}, {}, []),
        (4, {"world": [0, 1, 2, 3]}, {"pp": [0, 2]}, []),  # it would call the stages alike
    ],
)
def test_a_layout_is_given_only_where_the_axes_divide_the_world(size, names, uses, expected):
    layout = Layout()
    for name, ranks in names.items():
        layout.add_name(ranks, name)
    for use, ranks in uses.items():
        layout.add_use(ranks, use)
    assert list(layout.axes(size)) == expected


def test_a_hooked_method_compiles_with_its_instance():
    class Scale:
        def apply(self, x):
            return x * 2

    Patches().wrap(Scale, "apply", lambda: None)
    scale = Scale()
    compiled = torch.compile(lambda x: scale.apply(x + 1), backend="eager", fullgraph=True)
    assert compiled(torch.ones(1)).item() == 4


def test_a_collective_does_not_cut_short_what_is_recorded_in_hindsight(launch):
    """A pass's first batch is known for one only at its backward pass."""
    times = [
        starts(launch[0] / "fsdp", name, 0)[0]["time_ns"] for name in ("DATA", "FORWARD", "COMM")
    ]
    assert times[0] < times[1] < times[2]
