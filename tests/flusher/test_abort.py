"""`on_hang="abort"`, with real ranks, signals and debuggers. "Nodes" are helpers of one machine."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import stepring
from stepring._ids import process_fingerprint
from stepring.diagnosis import Standing
from stepring.flusher.watchdog._board import Still
from stepring.flusher.watchdog._certainty import Look, is_certain, limit_s, shows_life
from stepring.flusher.watchdog._kernel import ProcessTable, kill
from stepring.live import follow
from support.collector import Collector
from support.jobs import Script
from support.processes import (
    helpers,
    run_command,
    run_script,
    run_stepring,
    start_script,
    torchrun,
    wait_until,
    warnings_in,
    write_script,
)

DDP = """
    import ctypes, os, signal
    import stepring, torch, torch.distributed as dist

    life = os.environ["TORCHELASTIC_RESTART_COUNT"]
    signal.signal(signal.SIGTERM, lambda *_: None)
    recorder = stepring.start(on_hang="abort", stacks=True)
    store = dist.FileStore("store" + life, 2)
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)

    def forward(step):
        if life == "0" and dist.get_rank() == 1 and step == 7:
            ctypes.PyDLL(None).sleep(3600)  # with the GIL

    recorder.step = 0 if life == "0" else 5
    for step in range(recorder.step, 10):
        with recorder.span("BATCH"):
            with recorder.span("FORWARD"):
                forward(step)
            with recorder.span("BACKWARD"):
                dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()
    recorder.close()
"""


def test_torchrun_restarts_a_job_whose_rank_hung_with_the_gil_and_the_hang_is_that_ranks(tmp_path):
    script = write_script(DDP)
    with Collector("http/protobuf") as collector:
        result = run_command(torchrun(script, restarts=1), env=collector.environ)
        wait_until(lambda: not helpers(tmp_path))
        told = [each.attributes for each in collector.findings]
        lost = [each.attributes for each in collector.logs if each.body == "PROCESS_LOST"]

    report = stepring.open_run().report()
    assert (report["state"], report["attempts"], report["complete"]) == ("finished", 2, True)
    (fault,) = report["faults"]
    assert (fault["kind"], fault["rank"], fault["step"], fault["victims"]) == ("aborted", 1, 7, [0])
    line = next(n for n, text in enumerate(DDP.splitlines(), 1) if "with the GIL" in text)
    assert fault["stack"][-1].endswith(f"{Path(script).name}:{line} forward")
    assert fault["cost_s"] > fault["detection_s"] >= 15
    assert [f["rank"] for f in report["findings"] if f["type"] == "hang"] == [1]
    assert "stepring ended the attempt" in " ".join(run_stepring("report").stdout.split())
    assert sum("ranks will be killed" in each for each in warnings_in(result.stderr)) == 1
    assert [each["stepring.outcome"] for each in lost] == ["aborted"] * 2
    hangs = [each for each in told if each["stepring.finding.type"] == "hang"]
    assert {each["stepring.finding.rank"] for each in hangs} == {1}


# Rank 0 waits in BACKWARD, as for a collective. Rank 1 does what is named, inside its batch.
JOB = """
    import contextlib, os, pdb, subprocess, sys, time
    import stepring

    recorder = stepring.start(on_hang="abort", stacks=True, sample_interval=0)
    what = sys.argv[1] if os.environ["RANK"] == "1" else "wait"

    def stand():
        print("still", flush=True)
        time.sleep(3600)

    def save_weights():
        stand()

    def work():
        if what == "writing":
            print("still", flush=True)
            with open(os.devnull, "wb", buffering=0) as file:
                while file.write(b"x"):
                    time.sleep(0.3)
        elif what == "computing":
            print("still", flush=True)
            while True:
                time.sleep(0.7)
                time.sleep(1.1)
        elif what == "pdb":
            pdb.set_trace(header="still")
        elif what == "saving":
            save_weights()
        elif what.isupper():
            with recorder.span(what):
                stand()
        stand()

    for step in range(9):
        with recorder.span("BATCH"):
            with recorder.span("FORWARD"):
                pass
            if what != "wait" and step == (0 if what == "starting" else 8):
                work()
            with recorder.span("BACKWARD"):
                if step == 8:
                    stand()
"""


@pytest.fixture
def start_job(shm_dir, tmp_path):
    started = []

    def start(name, what="hang", *, nodes=2, shared=True):
        for rank in range(2):
            (node := shm_dir / f"node{rank % nodes}").mkdir(exist_ok=True)
            env = {"RANK": str(rank), "WORLD_SIZE": "2", "STEPRING_SHM_DIR": str(node)}
            env |= {"STEPRING_RUN": name, "STEPRING_DIR": "runs" if shared else f"runs{rank}"}
            started.append(start_script(JOB, what, env=env | {"PYTHONUNBUFFERED": "1"}))
        for rank in started[-2:]:
            assert rank.stdout.readline() == "still\n"
        return started[-2:]

    yield start
    for rank in started:
        rank.kill()
        rank.communicate()
    wait_until(lambda: not helpers(tmp_path))
    for node in shm_dir.iterdir():
        shutil.rmtree(node)


@contextlib.contextmanager
def frozen(pid):
    """In a real cgroup, where the machine allows one."""
    for root, name, on, off in (
        ("/sys/fs/cgroup/freezer", "freezer.state", "FROZEN", "THAWED"),
        ("/sys/fs/cgroup", "cgroup.freeze", "1", "0"),
    ):
        group = Path(root, f"test-stepring-{pid}")
        if os.access(f"{root}/cgroup.procs", os.W_OK):
            group.mkdir()
            try:
                (group / "cgroup.procs").write_text(str(pid))
                (group / name).write_text(on)
                yield
            finally:
                (group / name).write_text(off)
                Path(root, "cgroup.procs").write_text(str(pid))
                group.rmdir()
            return
    os.kill(pid, signal.SIGSTOP)
    yield
    os.kill(pid, signal.SIGCONT)


TRACER = """
    import ctypes, sys
    assert ctypes.CDLL(None).ptrace(0x4206, int(sys.argv[1]), None, None) == 0  # PTRACE_SEIZE
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.stress
def test_a_hang_ends_all_nodes_and_nothing_else_ends_any(start_job, tmp_path):
    works = ("CHECKPOINT", "VALIDATION", "COMPILE", "starting", "saving", "writing", "computing")
    jobs = {what: start_job(what, what) for what in (*works, "pdb")}
    jobs |= {name: start_job(name) for name in ("stopped", "frozen", "traced")}
    jobs["apart"] = start_job("apart", shared=False)
    jobs["suspended"] = start_job("suspended", nodes=1)
    suspended = [*jobs["suspended"], *helpers(tmp_path / "runs/suspended"), jobs["stopped"][1]]

    def ended():
        return [name for name, job in jobs.items() if any(r.poll() is not None for r in job)]

    with contextlib.ExitStack() as stack:
        stack.enter_context(frozen(jobs["frozen"][1].pid))
        tracer = stack.enter_context(start_script(TRACER, jobs["traced"][1].pid))
        if not tracer.stdout.readline():  # Yama forbids it
            del jobs["traced"]
        for process in suspended:
            process.send_signal(signal.SIGSTOP)
            stack.callback(process.send_signal, signal.SIGCONT)
        hung = start_job("hung")
        wait_until(lambda: list(Path("runs/hung").glob("hangs/*.json")))
        time.sleep(5)  # so that the others have stood for well over the limit
        for helper in helpers(tmp_path / "runs/hung"):
            helper.kill()
        replaced = time.monotonic()
        assert [rank.wait(90) for rank in hung] == [-signal.SIGKILL] * 2
        assert time.monotonic() - replaced > 15
        assert ended() == []
    time.sleep(5)
    assert ended() == []
    for name in ("stopped", "frozen", "suspended"):  # which hang in earnest, now
        assert [rank.wait(90) for rank in jobs[name]] == [-signal.SIGKILL] * 2

    (fault,) = stepring.open_run("runs/hung").report()["faults"]
    assert (fault["kind"], fault["rank"], fault["victims"]) == ("aborted", 1, [0])
    assert "can see only 1 of its 2 ranks" in jobs["apart"][0].stderr.readline()


@pytest.mark.parametrize(
    ("option", "need"),
    [("flusher='inline', stacks=True", "needs the helper"), ("stacks=False", "needs stacks")],
)
def test_a_recorder_that_cannot_abort_says_so(option, need):
    result = run_script(f"import stepring; stepring.start(on_hang='abort', {option})")
    assert [need in each for each in warnings_in(result.stderr)] == [True]


def recorded(pid, fingerprint):
    with Script("run", 0, **{"process.pid": str(pid), "stepring.os_process": fingerprint}):
        pass
    return follow("run").read().processes[-1]


def test_a_process_that_has_only_a_ranks_id_is_neither_read_nor_signalled():
    with subprocess.Popen([sys.executable, "-c", "print(input())"], stdin=-1, stdout=-1) as other:
        earlier_owner = recorded(other.pid, process_fingerprint(os.getpid()))
        assert ProcessTable().vitals(earlier_owner) is None
        kill(earlier_owner)
        assert other.communicate(b"alive\n")[0] == b"alive\n"
    with subprocess.Popen(["sleep", "60"]) as rank:
        process = recorded(rank.pid, process_fingerprint(rank.pid))
        assert not ProcessTable().vitals(process).held
        rank.send_signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(rank.pid).status() == "stopped")
        assert ProcessTable().vitals(process).held
        kill(process)
        assert rank.wait(20) == -signal.SIGKILL


def look(place="batch", steps=9, spans=("BATCH",), frame="model.py:7 forward", **vitals):
    own = ProcessTable().vitals(recorded(os.getpid(), process_fingerprint(os.getpid())))
    vitals = own._make([0] * len(own))._replace(**vitals)
    stacks = [["main.py:3 train_and_evaluate", frame]]
    return Look(Standing(place, 0, (steps, steps), False, 3.0), None, spans, stacks, vitals)


@pytest.mark.parametrize(
    ("where", "limit"),
    [
        ({}, 15),
        ({"frame": "site-packages/torch/utils/checkpoint.py:40 checkpoint"}, 15),
        ({"frame": "site-packages/torch/_dynamo/eval_frame.py:7 compile_wrapper"}, 15),
        ({"place": "data"}, 60),
        ({"place": "elsewhere"}, 300),
        ({"in_storage": True}, 300),
        ({"frame": "serialization.py:9 _save"}, 1800),
        ({"steps": 2}, None),
        ({"spans": ["BATCH", "COMPILE"]}, None),
        ({"spans": ["CHECKPOINT_ASYNC"]}, None),
        ({"spans": ["run_eval"]}, None),
        ({"frame": "python3.11/pdb.py:9 interaction"}, None),
        ({"frame": "pydevd.py:9 do_wait_suspend"}, None),
        ({"place": "elsewhere", "frame": "site-packages/ipykernel/kernelapp.py:9 start"}, None),
        ({"place": "elsewhere", "frame": "python3.13/_pyrepl/reader.py:9 readline"}, None),
        ({"held": True}, None),
    ],
)
def test_a_ranks_limit_follows_from_where_it_stands(where, limit):
    assert limit_s(look(**where)) == limit


def test_work_is_a_sign_of_life_and_a_loggers_trickle_is_not():
    assert not shows_life(look(), look(bytes=1000, page_faults=10, children_cpu_s=0.01), 1)
    signs = {"own_bytes": 1, "bytes": 1e6, "page_faults": 1e4, "children_cpu_s": 1}
    for name, value in signs.items():
        assert shows_life(look(), look(**{name: value}), 1), name
    assert shows_life(look(), look()._replace(record="another"), 1)


def test_a_hang_is_certain_only_with_every_rank_past_the_limit_of_those_it_may_wait_for():
    hung, other = Still(0, "a", 20, 15, (7, 7), False), Still(1, "b", 20, 300, (7, 7), False)
    assert not is_certain([hung], 2)
    assert not is_certain([hung, other], 2)
    assert is_certain([hung, other._replace(in_collective=True)], 2)
    assert is_certain([hung, other._replace(steps=(8, 8))], 2)
    assert not is_certain([hung, other._replace(steps=(8, 8), quiet_s=5)], 2)
    assert not is_certain([hung, other._replace(steps=(8, 8), limit_s=1800)], 2)
    assert not is_certain([hung._replace(in_collective=True)], 1)


def test_an_abort_of_ranks_that_all_stood_at_one_place_blames_none():
    for rank in range(2):
        with Script("run", 0, rank) as process:
            process.batches(0, *range(10))
            process.emit(9, "BATCH_START", 9)
            process.emit(70, "PROCESS_LOST", **{"stepring.outcome": "aborted"})
    (fault,) = stepring.open_run("run").report()["faults"]
    assert (fault["kind"], fault["rank"], fault["detection_s"]) == ("aborted", None, 61)
    assert "The job hung at step 9" in run_stepring("report", "run", "--html", "page.html").stdout
