"""Who waits in what, for whom."""

import random
import time

import pytest

import stepring
from support.jobs import T0, Script
from support.processes import run_script

GRID = [{"dp": rank // 2, "tp": rank % 2} for rank in range(4)]


class Stopping:
    """A job that has done 20 steps of 0.1 s. Each further event comes 1 ms after the last."""

    def __init__(self, path, ranks=4, *, layout=(), unseen=(), live_s=None, **described):
        self.path, self.described = path, described
        self.now = 0.0 if live_s is None else (time.time_ns() - T0) / 1e9 - live_s - 2
        about = {"stepring.world_size": str(ranks)}
        seen = [rank for rank in range(ranks) if rank not in unseen]
        self.scripts = {rank: Script(path, self.now, rank, **about) for rank in seen}
        for rank, place in enumerate(layout):
            self.emit([rank], "RANK_LAYOUT", **place)
        for step in range(20):
            self.emit(seen, "BATCH_START", step)
            self.now += 0.096
            self.call(seen, "all_reduce").emit(seen, "COMM_END").emit(seen, "BATCH_END")

    def emit(self, ranks, name, step=None, **more):
        self.now += 0.001
        for rank in self.scripts.keys() & ranks:
            self.scripts[rank].emit(self.now, name, step, **more)
        return self

    def begin(self, ranks, phase):
        return self.emit(ranks, "BATCH_START", 20).emit(ranks, f"{phase}_START")

    def call(self, ranks, op, group="world", **more):
        if more.get("blocking") is False:  # on a track of its own
            more["thread"] = round(self.now * 1000) % 1000 + 1 << 32
        return self.emit(ranks, "COMM_START", op=op, group=group, **self.described, **more)

    def time_out(self, rank, after=30, message="Timed out"):
        self.now += after
        failure = {"exception.type": "RuntimeError", "exception.message": message}
        self.emit([rank], "EXCEPTION_DETECTED", **failure)
        self.emit([rank], "PROCESS_END", **failure, **{"stepring.outcome": "failed"})
        self.now += 0.5
        return self.emit(self.scripts.keys() - {rank}, "PROCESS_LOST")

    def hangs(self):
        for script in self.scripts.values():
            script.appender.commit(alive_ns=time.time_ns() * (self.now > 1000))
        self.report = stepring.open_run(self.path).report()
        return [each for each in self.report["findings"] if each["type"] == "hang"]

    def named(self):
        (hang,) = self.hangs()
        self.hang = hang
        return hang["ranks"] if hang["rank"] is not None else None


def test_a_rank_stuck_in_backward_is_named_and_has_the_fault(tmp_path):
    job = Stopping(tmp_path).begin(range(4), "BACKWARD").call([0, 1, 3], "all_reduce").time_out(1)
    assert (job.named(), job.hang["phase"], job.hang["confidence"]) == ([2], "BACKWARD", 0.95)
    assert "Ranks 0-1, 3 waited in all_reduce on all ranks" in job.hang["summary"]
    (fault,) = job.report["faults"]
    assert (fault["rank"], fault["victims"]) == (2, [0, 1, 3])
    assert (fault["open_spans"], fault["exception"]["type"]) == (
        ["BATCH", "BACKWARD"],
        "RuntimeError",
    )


@pytest.mark.parametrize(
    ("span", "live_s", "hung"),
    [(None, 8, False), (None, 70, True), ("CHECKPOINT", 70, False), ("mine", 70, False)],
)
def test_between_batches_an_awaited_rank_has_a_minute_but_for_long_work(
    tmp_path, span, live_s, hung
):
    job = Stopping(tmp_path, live_s=live_s).emit([0] * bool(span), f"{span}_START")
    found = job.begin([1, 2, 3], "BACKWARD").call([1, 2, 3], "all_reduce").hangs()
    assert [(f["ranks"], f["phase"], f["ongoing"]) for f in found] == [
        ([0], "BETWEEN", True)
    ] * hung


@pytest.mark.parametrize(("message", "blamed"), [("Timed out waiting 2000ms", 0), ("reset", 1)])
def test_a_timeout_shorter_than_the_limit_is_still_the_absent_ranks_fault(
    tmp_path, message, blamed
):
    job = Stopping(tmp_path, 2).begin([1], "BACKWARD").call([1], "all_reduce")
    assert len(job.time_out(1, 2, message).hangs()) == 1 - blamed
    assert job.report["faults"][0]["rank"] == blamed


def test_a_sleeper_that_wakes_into_the_collective_too_late_is_still_named(tmp_path):
    job = Stopping(tmp_path, 2).begin([0, 1], "BACKWARD").call([0], "all_reduce")
    job.now += 10
    job.emit([0], "COMM_END", status="failed")
    job.emit([0], "PROCESS_END", **{"stepring.outcome": "failed"})
    job.call([1], "all_reduce").emit([1], "COMM_END", status="failed")
    assert job.emit([1], "PROCESS_END", **{"stepring.outcome": "failed"}).named() == [1]


def test_a_kill_while_another_rank_works_between_batches_stays_the_killed_ranks(tmp_path):
    job = Stopping(tmp_path).call([1, 2, 3], "barrier")
    job.now += 5
    job.emit([2], "PROCESS_LOST").now += 0.5
    assert job.emit([0, 1, 3], "PROCESS_LOST").hangs() == []
    assert job.report["faults"][0]["rank"] == 2


def test_a_peer_outside_the_job_is_not_named(tmp_path):
    job = Stopping(tmp_path).begin(range(4), "FORWARD").call([0], "recv", peer=99)
    assert all(99 not in each["ranks"] for each in job.time_out(0).hangs())


def test_a_crash_is_no_hang(tmp_path):
    job = Stopping(tmp_path, 2).begin([0, 1], "BACKWARD").call([0], "all_reduce")
    job.emit([1], "PROCESS_LOST").now += 600
    assert job.emit([0], "PROCESS_LOST").hangs() == []
    assert job.report["faults"][0]["rank"] == 1


def test_the_chain_is_followed_across_groups(tmp_path):
    job = Stopping(tmp_path, layout=GRID).begin(range(4), "FORWARD")
    job.call([0, 1, 2], "all_gather", "tp").emit([0, 1], "COMM_END").call(
        [0, 1], "all_reduce", "dp"
    )
    assert job.time_out(0).named() == [3]


def test_a_pipelines_stuck_stage_is_named_though_it_is_the_furthest_on(tmp_path):
    job = Stopping(tmp_path).emit(range(4), "BATCH_START", 20).emit([2], "BACKWARD_START")
    for rank, peer in (0, 1), (1, 2), (3, 2):
        job.call([rank], "recv", peer=peer)
    assert job.time_out(0).named() == [2]


def test_a_pipeline_in_which_nobody_is_seen_to_wait_has_no_rank_named(tmp_path):
    job = Stopping(tmp_path, 2).emit([0, 1], "BATCH_START", 20)
    job.call([0], "send", peer=1).call([1], "recv", peer=0).emit([0, 1], "COMM_END")
    assert job.emit([0], "FORWARD_START").time_out(0).named() is None


def test_a_call_that_does_not_block_does_not_excuse_a_stuck_rank(tmp_path):
    job = Stopping(tmp_path, 2).begin([0, 1], "FORWARD").call([0, 1], "all_gather", blocking=False)
    assert job.call([0], "all_gather", blocking=False).time_out(0).named() == [1]


def test_a_send_that_nobody_has_come_for_does_not_make_a_circle(tmp_path):
    job = Stopping(tmp_path, 2).emit([0, 1], "BATCH_START", 20)
    job.call([1], "send", peer=0, blocking=False).emit([1], "BACKWARD_START")
    assert job.call([0], "barrier").time_out(0).named() == [1]
    assert (job.hang["pattern"], job.hang["confidence"]) == (None, 0.7)


def test_a_rank_still_in_a_collective_that_its_peers_have_left_is_named(tmp_path):
    job = Stopping(tmp_path, 3).emit(range(3), "BATCH_START", 20).call(range(3), "all_reduce")
    job.emit([0, 2], "COMM_END").emit([0, 2], "BATCH_END").emit([0, 2], "BATCH_START", 21)
    assert job.call([0, 2], "all_reduce").time_out(0).named() == [1]


@pytest.mark.parametrize("numbered", [{}, {"seq": 50}])
@pytest.mark.parametrize(("odd", "named"), [([2], [2]), ([2, 3], None)])
def test_a_mismatch_names_the_minority(tmp_path, odd, named, numbered):
    job = Stopping(tmp_path).begin(range(4), "FORWARD").call(odd, "broadcast", **numbered)
    assert job.call({0, 1, 2, 3} - {*odd}, "all_reduce", **numbered).time_out(0).named() == named
    assert job.hang["pattern"] == "mismatch"
    assert all(f"entered {op}" in job.hang["summary"] for op in ("broadcast", "all_reduce"))


def test_a_circle_is_told_and_nobody_is_named(tmp_path):
    job = Stopping(tmp_path).begin(range(4), "FORWARD")
    for rank, peer in (0, 1), (1, 2), (2, 0), (3, 0):
        job.call([rank], "recv", peer=peer)
    assert (job.time_out(3).named(), job.hang["ranks"]) == (None, [0, 1, 2])
    assert (job.hang["confidence"], job.report["faults"][0]["rank"]) == (0.7, 3)


def test_no_rank_is_named_when_all_have_entered_the_collective(tmp_path):
    job = (
        Stopping(tmp_path, layout=GRID).begin(range(4), "FORWARD").call([2, 3], "all_gather", "tp")
    )
    assert job.call([0, 1], "all_reduce", "dp").time_out(0).named() is None
    assert (job.hang["ranks"], job.hang["confidence"]) == ([2, 3], 0.7)


def test_enqueued_calls_name_the_rank_that_enqueued_fewer_with_less_confidence(tmp_path):
    job = Stopping(tmp_path, enqueued=True).begin(range(4), "BACKWARD")
    job.call([0, 1, 3], "all_reduce").emit([0, 1, 3], "COMM_END").time_out(0)
    assert (job.named(), job.hang["confidence"], job.report["faults"][0]["rank"]) == ([2], 0.7, 2)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_rank_that_may_be_waiting_for_another_node_is_not_named(tmp_path, blocking):
    job = Stopping(tmp_path, layout=GRID, unseen=(2, 3), live_s=30).begin([0, 1], "FORWARD")
    assert (
        job.call([0], "all_gather", "tp").call([1], "barrier", "dp", blocking=blocking).hangs()
        == []
    )


def test_one_node_names_its_own_stuck_rank(tmp_path):
    job = Stopping(tmp_path, layout=GRID, unseen=(2, 3), live_s=8).begin([0, 1], "FORWARD")
    assert job.call([0], "all_gather", "tp").named() == [1]


def test_a_rank_with_no_record_is_named_if_all_the_rest_wait_for_it(tmp_path):
    job = Stopping(tmp_path, unseen=[1]).begin(range(4), "BACKWARD").call(range(4), "all_reduce")
    assert (job.time_out(0).named(), job.hang["confidence"]) == ([1], 0.7)
    assert "Nothing was seen of rank 1" in job.hang["summary"]


@pytest.mark.parametrize("call", [{"op": "recv"}, {"op": "recv", "peer": -1}, {"group": "1,x"}])
def test_a_call_that_does_not_say_whom_it_is_with_names_nobody(tmp_path, call):
    job = Stopping(tmp_path, 2).begin([0, 1], "FORWARD").call([0, 1], **{"op": "barrier"} | call)
    assert job.time_out(0).named() is None


def test_a_long_collective_between_batches_that_all_have_entered_is_no_hang(tmp_path):
    assert Stopping(tmp_path, live_s=8).call(range(4), "broadcast").hangs() == []


def test_lost_events_do_not_upset_the_count_of_calls(tmp_path):
    job = Stopping(tmp_path, 3).call([0, 2], "all_reduce").emit([0, 2], "COMM_END")
    lossy = job.scripts[1].appender
    lossy.skip_to(lossy.cursor + 2)
    job.begin(range(3), "BACKWARD").call([0, 1], "all_reduce").time_out(0)
    assert (job.named(), job.hang["confidence"]) == ([2], 0.7)


@pytest.mark.parametrize("seed", range(20))
def test_whatever_is_called_a_rank_that_surely_waits_for_an_idle_one_is_not_named(tmp_path, seed):
    choose = random.Random(seed).choice
    job = Stopping(tmp_path, 6).begin(range(6), "FORWARD")
    for rank in range(5):
        for _ in range(choose(range(4))):
            op, group = choose(["send", "recv", "gather"]), choose(["world", "0,1,2", "tp", "9"])
            job.call([rank], op, group, peer=choose(range(7)), blocking=False)
    assert job.call(range(5), "barrier", "0,1,2,3,4,5").time_out(0).named() == [5]


DDP = """
    import datetime, os
    import stepring, torch, torch.distributed as dist

    rank = int(os.fork() == 0)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    store = dist.FileStore("store", 2)
    try:
        with stepring.start(run="job") as recorder:
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
            for step in range(5):
                if step == 4 and rank == 1:
                    store.wait(["gave up"])
                    break
                if step == 4:
                    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1.5))
                with recorder.span("BATCH"):
                    model(torch.ones(4)).backward()
    except RuntimeError:
        store.set("gave up", "")
        os.wait()
"""


def test_a_real_timeout_is_put_on_the_rank_that_stayed_between_batches():
    run_script(DDP)
    report = stepring.open_run("stepring-runs/job").report()
    hang, (fault,) = report["findings"][0], report["faults"]
    assert (hang["type"], hang["ranks"], hang["phase"]) == ("hang", [1], "BETWEEN")
    assert (fault["rank"], fault["victims"]) == (1, [0])
