"""The program cannot tell that stepring has processes, and an exec is not the end of a rank."""

import os
import sys

import pytest

import stepring
from support.journal import events
from support.processes import (
    helpers,
    json_lines,
    missing,
    require_program,
    run_command,
    run_script,
    run_stepring,
    start_script,
    wait_until,
)

RUN = "stepring-runs/job"
PRELUDE = """
    import contextlib, ctypes, os, psutil, signal, stepring, sys, time
    from pathlib import Path

    signal.alarm(60)
    if os.environ.get("ROLE") == "subreaper":
        assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0
    signals = []
    signal.signal(signal.SIGCHLD, lambda *_: signals.append(1))
    signal.signal(signal.SIGALRM, lambda *_: os._exit(14))  # PID 1 would ignore it

    def helpers():
        tail = ["stepring-flusher", os.path.abspath("stepring-runs/job")]
        found = psutil.process_iter(["cmdline"])
        return [each for each in found if (each.info["cmdline"] or [])[-2:] == tail]

    def wait_for_all():
        ended = []
        with contextlib.suppress(ChildProcessError):
            while True:
                ended.append(os.wait()[0])
        return ended

    def replace_helper(recorder):
        (helper,) = helpers()
        helper.kill()
        while helpers() in ([], [helper]):
            time.sleep(0.01)
        recorder.emit("E")
        assert recorder.flush(20)
"""


def as_role(role):
    if role != "PID 1":
        return {"env": {"ROLE": role}}
    prefix = [require_program("unshare"), "-Urmpf", "--mount-proc", "--kill-child"]
    if run_command([*prefix, "true"], code=None).returncode != 0:
        missing("PID namespaces are not allowed here")
    return {"prefix": prefix}


def streams(tmp_path):
    wait_until(lambda: not helpers(tmp_path))
    stepring.open_run(RUN).report()  # which saves a ring that no helper was left to drain
    lines = json_lines(run_stepring("export", RUN, "--format=jsonl", "--output=-").stdout)
    return [line for line in lines if "resource" in line]


@pytest.mark.parametrize("role", ["ordinary", "subreaper", "PID 1"])
def test_no_wait_and_no_signal_tells_of_a_helper_or_its_replacement(role):
    script = """
    with stepring.start(run="job") as recorder:
        assert wait_for_all() == []
        replace_helper(recorder)
        assert wait_for_all() == []
    while helpers():
        time.sleep(0.01)
    assert (wait_for_all(), signals) == ([], [])
    if (child := os.fork()) == 0:
        os._exit(0)
    assert (wait_for_all(), signals) == ([child], [1])
    """
    assert run_script(PRELUDE + script, **as_role(role)).stderr == ""
    assert "E" in [event["event"] for event in events(RUN)]


def test_a_worker_leaves_the_replacement_to_the_rank_that_would_adopt_it():
    script = """
    with stepring.start(run="job") as recorder:
        workers = []
        for _ in range(4):
            if (worker := os.fork()) == 0:
                recorder.emit("WORKER")
                Path(f"ready-{os.getpid()}").touch()
                signal.pause()
            workers.append(worker)
        while len(list(Path().glob("ready-*"))) < 4:
            time.sleep(0.01)
        for _ in range(2):
            replace_helper(recorder)
        for worker in workers:
            os.kill(worker, signal.SIGKILL)
        assert sorted(wait_for_all()) == sorted(workers)
    """
    run_script(PRELUDE + script, **as_role("subreaper"))


def test_a_launcher_that_is_pid_1_has_only_its_ranks_for_children():
    script = """
    if len(sys.argv) > 1:
        from stepring.recording.process import _helper_command
        _helper_command._RETIREMENT_S = 30  # on a busy machine, a helper is slow to end
        with stepring.start(run="job") as recorder:
            replace_helper(recorder)
            assert [child.pid for child in psutil.Process(1).children()] == [os.getpid()]
    else:
        command = [sys.executable, __file__, "rank"]
        rank = os.posix_spawn(sys.executable, command, os.environ)
        assert (os.wait(), wait_for_all()) == ((rank, 0), [])
    """
    run_script(PRELUDE + script, **as_role("PID 1"))


def test_a_subreapers_kill_is_reported_and_its_memory_is_let_go(tmp_path):
    script = """
    recorder = stepring.start(run="job")
    print(flush=True)
    sys.stdin.readline()
    """
    with start_script(PRELUDE + script, **as_role("subreaper")) as rank:
        rank.stdout.readline()
        with stepring.start(run="job", rank=1):
            (helper,) = helpers(tmp_path)
            go_between = helper.parent()
            assert (go_between.ppid(), go_between.num_fds()) == (rank.pid, 3)
            rank.kill()
            wait_until(lambda: helper.ppid() != go_between.pid)
            wait_until(lambda: "PROCESS_LOST" in [event["event"] for event in events(RUN)])
            assert helpers(tmp_path) == [helper]
    assert [fault["kind"] for fault in stepring.open_run(RUN).report()["faults"]] == ["killed"]


def test_no_thread_of_the_helper_keeps_its_ranks_cpu_pin():
    cpus = os.sched_getaffinity(0)
    if len(cpus) < 2:
        pytest.skip("needs two CPUs")
    script = f"""
    os.sched_setaffinity(0, [{min(cpus)}])
    with stepring.start(run="job"):
        (helper,) = helpers()
        for thread in helper.threads():
            with contextlib.suppress(ProcessLookupError):
                assert os.sched_getaffinity(thread.id) >= {cpus}
        groups = [Path(f"/proc/{{pid}}/cgroup").read_text() for pid in (helper.pid, "self")]
        assert groups[0] == groups[1]
        assert os.sched_getaffinity(0) == {{{min(cpus)}}}
    """
    run_script(PRELUDE + script)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="earlier versions never warn")
def test_a_fork_warns_of_the_programs_threads_and_not_of_ours():
    script = """
        import os, stepring, sys, threading
        stepring.start()
        for name in ("alone", "threaded"):
            print(name, file=sys.stderr)
            os.waitpid(os.fork() or os._exit(0), 0)
            threading.Thread(target=threading.Event().wait, daemon=True).start()
    """
    stderr = run_script(script, env={"PYTHONWARNINGS": "always"}).stderr
    assert stderr.startswith("alone\nthreaded\n")
    assert "is multi-threaded" in stderr


@pytest.mark.parametrize("role", ["ordinary", "PID 1"])
def test_after_an_exec_the_process_is_the_same_rank_of_the_same_run(role, tmp_path):
    script = """
    if len(sys.argv) == 1:
        stepring.start(run="job", rank=3).emit("BEFORE")
        os.execv(sys.executable, [sys.executable, __file__, "again"])
    with stepring.start() as recorder:
        assert wait_for_all() == []
        children = psutil.Process().children
        while os.getpid() == 1 and "zombie" not in [child.status() for child in children()]:
            time.sleep(0.01)  # until the go-between has let go of the first program's memory
        recorder.emit("AFTER")
    assert wait_for_all() == []
    """
    run_script(PRELUDE + script, **as_role(role))
    first, second = streams(tmp_path)
    assert first["resource"]["stepring.os_process"] == second["resource"]["stepring.os_process"]
    assert [(each["rank"], each["state"]["child"]) for each in (first, second)] == [(3, False)] * 2
    assert [
        event["event"]
        for event in sorted(events(RUN), key=lambda each: each["time_ns"])
        if event["event"] != "PROCESS_LOST"
    ] == [
        *("PROCESS_START", "BEFORE", "PROCESS_EXEC", "PROCESS_START", "AFTER", "PROCESS_END"),
    ]


@pytest.mark.parametrize(
    ("ending", "last"),
    [
        ("os.execlp('true', 'true')", "PROCESS_EXEC"),
        ("os.execve(os.open('/bin/true', os.O_RDONLY), ['true'], {})", "PROCESS_EXEC"),
        ("with contextlib.suppress(OSError): os.execv('none', ['none'])", "PROCESS_EXEC_FAILED"),
        ("os.waitpid(os.fork() or os.execlp('true', 'true'), 0)", "PROCESS_START"),
    ],
    ids=["by PATH", "by descriptor", "failed", "in a fork"],
)
def test_an_exec_is_marked_unless_it_fails_or_is_a_childs(ending, last, tmp_path):
    run_script(f"""
        import contextlib, os, pickle, stepring
        stepring.start(run="job")
        assert os.execve in os.supports_fd and pickle.loads(pickle.dumps(os.execv)) is os.execv
        {ending}
        os._exit(0)
    """)
    assert len(streams(tmp_path)) == 1
    assert [event["event"] for event in events(RUN)][-2:] == [last, "PROCESS_LOST"]
