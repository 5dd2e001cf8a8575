"""Real ranks that stall and hang, and the lines that the report names."""

import pytest

import stepring
from stepring.model.report import own_frame
from support.journal import events
from support.processes import run_script, run_stepring, start_script, wait_until
from support.serving import serve_process

pytestmark = pytest.mark.usefixtures("stacks", "pauses")

JOB = """\
import ctypes, os, sys, time
import stepring

def fetch():
    time.sleep(0.9)  # stalls

def save():
    time.sleep(0.6)

def deadlock():
    ctypes.PyDLL(None).pause()  # holds the GIL

def wait_for_peer():
    time.sleep(600)  # waits

def main(rank):
    with stepring.start(run="job", dir=".", rank=rank) as recorder:
        for step in range(40):
            with recorder.span("DATA"):
                if (rank, step) == (1, 20):
                    fetch()  # calls fetch
            with recorder.span("BATCH"):
                with recorder.span("FORWARD"):
                    time.sleep(0.03)
                    if (rank, step) == (1, 30):
                        deadlock()  # calls deadlock
                with recorder.span("BACKWARD"):
                    if step == 30:
                        wait_for_peer()
            if step == 19:
                with recorder.checkpoint():
                    save()

main(int(sys.argv[1]))  # begins
"""


def line(source, comment):
    return next(n for n, text in enumerate(source.splitlines(), 1) if text.endswith(f"# {comment}"))


def found(path, kind, rank=None):
    findings = stepring.open_run(path).report()["findings"]
    return next((f for f in findings if f["type"] == kind and rank in (None, f["rank"])), None)


def stacks_in(report):
    return (
        {f["id"]: (f["stack"], f["stacks"]) for f in report["findings"] if f["stacks"]},
        [fault["stack"] for fault in report["faults"]],
    )


def test_a_stall_and_a_hang_get_their_own_lines_live_offline_and_elsewhere(tmp_path):
    (tmp_path / "train.py").write_text(JOB)
    launch = "import os, sys; os.execv(sys.executable, [sys.executable, 'train.py', sys.argv[1]])"
    ranks = [start_script(launch, rank, env={"WORLD_SIZE": "3"}) for rank in range(3)]

    def hang_with_all_stacks():
        hang = (tmp_path / "job/journal").exists() and found("job", "hang", 1)
        return hang and sum(len(group["ranks"]) for group in hang["stacks"]) == 3 and hang

    try:
        live = wait_until(hang_with_all_stacks, 60)
        ranks[1].kill()
        wait_until(lambda: stepring.open_run("job").report()["faults"])
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    wait_until(lambda: stepring.open_run("job").report()["state"] == "failed")

    place = f"train.py:{line(JOB, 'holds the GIL')} deadlock"
    outer = f"train.py:{line(JOB, 'begins')} <module>"
    assert live["ongoing"]
    assert live["stack"] == [outer, f"train.py:{line(JOB, 'calls deadlock')} main", place]
    assert live["summary"].endswith(f" Rank 1 was at {place}.")
    assert [(group["ranks"], group["stack"][-1]) for group in live["stacks"]] == [
        ([1], place),
        ([0, 2], f"train.py:{line(JOB, 'waits')} wait_for_peer"),
    ]
    report = stepring.open_run("job").report()
    assert found("job", "hang")["stack"] == report["faults"][0]["stack"] == live["stack"]

    run_stepring("export", "job", "-o", "job.jsonl")
    run_stepring("import", "job.jsonl", "-o", "copy")
    assert stacks_in(stepring.open_run("copy").report()) == stacks_in(report)
    with serve_process() as server:
        run_stepring("export", "job", "--otlp", server.http, "--protocol", "http/protobuf")
    assert stacks_in(stepring.open_run("served/job").report()) == stacks_in(report)

    # The stacks changed nothing else.
    lines = (tmp_path / "job.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "bare.jsonl").write_text("".join(t for t in lines if "PYTHON_STACK" not in t))
    run_stepring("import", "bare.jsonl", "-o", "bare")
    bare = stepring.open_run("bare").report()
    assert (bare["time_s"], bare["wall_s"]) == (report["time_s"], report["wall_s"])
    assert [(f["id"], f["cost_s"], f["stack"]) for f in bare["findings"]] == [
        (f["id"], f["cost_s"], None) for f in report["findings"]
    ]


def test_a_stall_is_named_by_its_line_and_not_by_the_checkpoint_before_it():
    run_script(JOB.replace("range(40)", "range(30)"), 1)
    findings = stepring.open_run("job").report()["findings"]
    (stall,) = [f for f in findings if (f["type"], f["phase"]) == ("stall", "DATA")]
    assert [frame.partition(":")[2] for frame in stall["stack"][1:]] == [
        f"{line(JOB, 'calls fetch')} main",
        f"{line(JOB, 'stalls')} fetch",
    ]
    assert stall["stack"][-1] in stall["summary"]


def test_a_busy_loop_that_collects_garbage_is_standing_still():
    source = """\
import gc, time, stepring

def retry():
    junk, until = [[] for _ in range(100_000)], time.monotonic() + 1.2
    while time.monotonic() < until: gc.collect()  # spins

with stepring.start(run="job", dir=".") as recorder:
    for step in range(25):
        with recorder.span("BATCH"):
            retry() if step == 15 else time.sleep(0.03)
"""
    run_script(source)
    assert sum(event["event"] == "GC_START" for event in events("job")) > 2
    assert found("job", "stall")["stack"][-1].endswith(f":{line(source, 'spins')} retry")


def test_the_option_turns_stacks_off():
    run_script(JOB.replace("range(40)", "range(21)"), 1, env={"STEPRING_STACKS": "false"})
    assert "PYTHON_STACK" not in {event["event"] for event in events("job")}


LOADER = """\
import os, sys, time

def _worker_loop():
    os.write(1, b"ready\\n")
    time.sleep(600)  # reads

def bystander():
    os.write(1, b"ready\\n")
    time.sleep(600)

if __name__ == "__main__":
    import multiprocessing, stepring
    with stepring.start(run="job", dir=".") as recorder:
        context = multiprocessing.get_context(sys.argv[1])
        for target in (_worker_loop, _worker_loop, bystander):
            context.Process(target=target, daemon=True).start()
        input()
        for step in range(12):
            with recorder.span("BATCH"):
                time.sleep(0.03)
        with recorder.span("DATA"):
            input()
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_are_read_however_they_were_started(tmp_path, method):
    """The loop is torch's by its name alone. The next test has the real one."""
    (tmp_path / "worker.py").write_text(LOADER)
    launch = "import os, sys; os.execv(sys.executable, [sys.executable, 'worker.py', sys.argv[1]])"
    with start_script(launch, method) as rank:
        try:
            assert [rank.stdout.readline() for _ in range(3)] == ["ready\n"] * 3
            print(file=rank.stdin, flush=True)
            hang = wait_until(lambda: (h := found("job", "hang")) and h["stacks"] and h, 60)
        finally:
            rank.communicate("\n")
    workers = [group["stack"] for group in hang["stacks"] if group["workers"]]
    assert workers == [[f"worker.py:{line(LOADER, 'reads')} _worker_loop"]]


def test_a_data_loaders_stuck_worker_is_named():
    source = """\
import time, torch, stepring

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        time.sleep(1.5 if index == 20 else 0)  # reads
        return index

with stepring.start(run="job", dir=".") as recorder:
    for batch in recorder.iterate(torch.utils.data.DataLoader(Data(), num_workers=2)):  # loops
        with recorder.span("BATCH"):
            time.sleep(0.03)
"""
    run_script(source)
    findings = stepring.open_run("job").report()["findings"]
    (stall,) = [f for f in findings if (f["type"], f["phase"]) == ("stall", "DATA")]
    assert own_frame(stall["stack"]).endswith(f":{line(source, 'loops')} <module>")
    assert stall["summary"].endswith(f":{line(source, 'reads')} __getitem__.")


@pytest.mark.parametrize(
    ("stack", "own"),
    [
        (["a.py:1 f", "b.py:2 g", "site-packages/x/y.py:3 h", "python3.12/queue.py:4 get"], 1),
        (["<string>:1 <module>", "<frozen importlib._bootstrap>:2 load", "..."], 0),
        (["a.py:1 f", "/src/stepring/recording/_wrappers.py:2 timed"], 0),
        (["site-packages/mine/a.py:1 f", "site-packages/torch/nn/b.py:2 g"], 0),
        (["site-packages/torch/nn/b.py:2 g", "python3.11/threading.py:3 wait"], None),
    ],
)
def test_the_programs_own_innermost_frame_is_picked(stack, own):
    assert own_frame(stack) == (None if own is None else stack[own])
