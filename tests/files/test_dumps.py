"""`stepring import` of PyTorch's Flight Recorder dumps."""

import json
import os
import pickle
from pathlib import Path

import pytest

import stepring
from stepring.cli._files import import_files
from support.jobs import T0
from support.processes import run_script

GROUPS = {"0": [0, 1, 2, 3], "1": [0, 1], "2": [2, 3], "3": [0, 2], "4": [1, 3]}


def entry(group, seq, name="all_reduce", state="scheduled", **more):
    return {
        "process_group": (group, "undefined"),
        "collective_seq_id": seq,
        "p2p_seq_id": seq,
        "profiling_name": f"nccl:{name}",
        "time_created_ns": T0 + seq,
        "input_sizes": [[4]],
        "input_dtypes": ["Float"],
        "state": state,
        "retired": state == "completed",
        "timeout_ms": 60_000,
        **more,
    }


def write(folder, entries, form="pickle", *, history=False, status=()):
    """Each group has finished 9 collectives. `status` has any other counts, by rank and group."""
    folder.mkdir()
    for rank, own in entries.items():
        names = [name for name, members in GROUPS.items() if rank in members]
        counts = {name: dict(status).get((rank, name), 9) for name in names}
        done = [entry(name, seq, state="completed") for name in names for seq in range(7, 10)]
        dump = {
            "pg_config": {name: {"ranks": str(GROUPS[name])} for name in names},
            "pg_status": {
                str(2 * number): {"last_enqueued_collective": counts[name]}
                for number, name in enumerate(names)
            },
            "entries": done * history + own,
        }
        data = json.dumps(dump).encode() if form == "json" else pickle.dumps(dump)
        (folder / f"trace_{rank}").write_bytes(data)
    (folder / "notes.txt").write_text("not a dump")
    return folder


def hangs(folder):
    import_files([str(folder)], f"{folder}-run")
    findings = stepring.open_run(f"{folder}-run").report()["findings"]
    return [(each["ranks"] if each["rank"] is not None else None) for each in findings]


THREE_IS_ABSENT = {0: [entry("3", 10)], 1: [entry("4", 10)], 2: [entry("2", 10)], 3: []}


@pytest.mark.parametrize("history", [False, True])
@pytest.mark.parametrize("form", ["pickle", "json"])
def test_the_chain_leads_to_the_rank_that_enqueued_nothing(tmp_path, form, history):
    assert hangs(write(tmp_path / "d", THREE_IS_ABSENT, form, history=history)) == [[3]]


def test_a_rank_that_has_not_finished_what_its_peer_has_is_named(tmp_path):
    entries = {rank: [entry("0", 10)] for rank in range(4)}
    entries[2].insert(0, entry("2", 9))  # only rank 3's status shows that it has finished that
    assert hangs(write(tmp_path / "d", entries)) == [[2]]


def test_a_status_that_counts_sends_is_not_taken_for_collectives(tmp_path):
    entries = {rank: [entry("0", 10)] for rank in range(3)} | {3: []}
    assert hangs(write(tmp_path / "d", entries, status={(3, "0"): 5000})) == [[3]]


def test_a_peer_is_numbered_within_its_group(tmp_path):
    entries = {0: [entry("1", 10)], 1: [entry("4", 1, "recv 0<-1")], 2: [entry("3", 10)], 3: []}
    assert hangs(write(tmp_path / "d", entries)) == [[3]]


@pytest.mark.parametrize("history", [False, True])
def test_the_parts_of_a_finished_batch_of_sends_are_not_waited_in(tmp_path, history):
    batch = [entry("4", 1, "send 1->0"), entry("4", 1, "recv 1<-0")]
    batch += [entry("4", 1, "coalesced", "completed")] * history
    assert hangs(write(tmp_path / "d", THREE_IS_ABSENT | {3: batch}, history=history)) == [[3]]


@pytest.mark.parametrize(("state", "named"), [("started", [1]), ("scheduled", None)])
def test_where_all_have_enqueued_it_only_timing_shows_who_never_began(tmp_path, state, named):
    entries = {rank: [entry("0", 10, state=state)] for rank in range(4)} | {1: [entry("0", 10)]}
    assert hangs(write(tmp_path / "d", entries)) == [named]


@pytest.mark.parametrize("odd", [{"name": "_all_gather_base"}, {"input_sizes": [[5]]}])
def test_another_call_or_size_is_a_mismatch(tmp_path, odd):
    entries = {rank: [entry("0", 10)] for rank in range(4)} | {1: [entry("0", 10, **odd)]}
    assert hangs(write(tmp_path / "d", entries)) == [[1]]
    assert stepring.open_run(tmp_path / "d-run").report()["findings"][0]["pattern"] == "mismatch"


@pytest.mark.parametrize("history", [False, True])
def test_a_healthy_job_has_no_hang(tmp_path, history):
    assert hangs(write(tmp_path / "d", {rank: [] for rank in range(4)}, history=history)) == []


def test_a_job_that_moved_between_its_dumps_has_no_hang(tmp_path, capsys):
    later = [
        entry("0", 10, state="completed", time_discovered_completed_ns=T0 + 99),
        entry("0", 11),
    ]
    assert hangs(write(tmp_path / "d", {0: [], 1: later, 2: later, 3: later}, history=True)) == []
    assert "was moving" in capsys.readouterr().err


@pytest.mark.parametrize("lost", [0, 3])
def test_a_missing_dump_is_noted(tmp_path, capsys, lost):
    os.remove(write(tmp_path / "d", THREE_IS_ABSENT) / f"trace_{lost}")
    assert hangs(tmp_path / "d") == [[3]]
    assert f"no dump of rank {lost}" in capsys.readouterr().err


def test_a_call_that_may_have_timed_out_for_a_rank_with_no_dump_is_not_its_fault(tmp_path):
    entries = {
        rank: [each | {"retired": True} for each in THREE_IS_ABSENT[rank]] for rank in range(3)
    }
    assert hangs(write(tmp_path / "d", entries, history=True)) == [[3]]


def test_dumps_that_count_sends_but_lack_them_leave_a_doubt(tmp_path, capsys):
    entries = THREE_IS_ABSENT | {0: [entry("3", 10, pg_id=4)]}
    assert hangs(write(tmp_path / "d", entries, history=True, status={(0, "3"): 15})) == [[3]]
    assert stepring.open_run(tmp_path / "d-run").report()["findings"][0]["confidence"] == 0.7
    assert "leave out sends" in capsys.readouterr().err


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps({"entries": [Trap()]}),
        pickle.dumps(Trap(), protocol=0),
        pickle.dumps({"entries": [entry("0", 1)]})[:-30],
        b"",
        b'{"entries": [{"process_group"',
        b"[" * 100_000,
        b"\x80\x02Nr\xff\xff\xff\x7f.",  # the memo's last place
        b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little"),
        b"\x80\x02})" + b"q\x00h\x00\x86" * 200 + b"Ns.",  # a key that doubles 200 times
        b"\x80\x02" + b"]" * 400_000,
        pickle.dumps({"entries": [entry("0", 1)] * 100_000}),
        pickle.dumps({"entries": [entry("0", 1) | {"time_created_ns": "soon"}]}),
    ],
    ids=lambda data: f"{len(data)} bytes",
)
def test_a_bad_dump_is_left_out_and_runs_nothing(tmp_path, capsys, data):
    (write(tmp_path / "d", THREE_IS_ABSENT) / "trace_0").write_bytes(data)
    assert hangs(tmp_path / "d") == [[3]]
    assert "trace_0: left out" in capsys.readouterr().err
    assert not stepring.open_run(tmp_path / "d-run").report()["complete"]
    assert not os.path.exists("ran")


def test_two_dumps_of_one_rank_are_refused(tmp_path):
    folders = [str(write(tmp_path / name, THREE_IS_ABSENT)) for name in "ab"]
    with pytest.raises(ValueError, match="second dump of rank 0"):
        import_files(folders, str(tmp_path / "run"))


GLOO = """
    import contextlib, datetime, os
    import torch, torch.distributed as dist

    def dump(folder, data):
        os.makedirs(folder, exist_ok=True)
        with open(f"{folder}/trace_{rank}", "wb") as file:
            file.write(data)

    def meet(place):
        store.set(f"{place} {rank}", "")
        store.wait([f"{place} {each}" for each in range(3)])

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    c10d = torch._C._distributed_c10d
    rank = next((rank for rank in (1, 2) if os.fork() == 0), 0)
    store = dist.FileStore("store", 3)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
    for _ in range(3):
        dist.all_reduce(torch.ones(4))
    meet("idle")
    dump("healthy", c10d._dump_fr_trace())
    work = None if rank == 1 else dist.all_reduce(torch.ones(4), async_op=True)
    dump("waiting", c10d._dump_fr_trace_json())
    meet("dumped")
    (work or dist.all_reduce(torch.ones(4), async_op=True)).wait()
    meet("idle again")
    if rank != 1:
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(torch.ones(4))
    meet("over")
    dump("timed-out", c10d._dump_fr_trace())
    for _ in range(2 * (rank == 0)):
        os.wait()
    os._exit(0)
"""


def test_the_dumps_of_a_real_gloo_job():
    run_script(GLOO)
    assert [hangs(Path(each)) for each in ("healthy", "waiting", "timed-out")] == [[], [[1]], [[1]]]
