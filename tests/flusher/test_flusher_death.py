"""The helper is killed, alone or with its writers."""

import contextlib
import os
import signal
import time

import psutil
import pytest

import stepring
from support.collector import Collector, Hang
from support.journal import events, own_events
from support.processes import helpers, run_script, start_script, suspend, wait_until

RUN = "stepring-runs/job"
# For each line of input it records that many numbered events, and answers.
WRITER = """
    import itertools, stepring, sys
    print(flush=True)
    sys.stdin.readline()
    recorder = stepring.start(run=sys.argv[1], rank=int(sys.argv[2]), ring_mb=1, on_full="wait")
    numbers = itertools.count()
    print(flush=True)
    for line in sys.stdin:
        for step in itertools.islice(numbers, int(line)):
            recorder.emit("E", step)
        print(flush=True)
"""


def tell(writers, count):
    for writer in writers:
        print(count, file=writer.stdin, flush=True)
    for writer in writers:
        assert writer.stdout.readline() == "\n"


@contextlib.contextmanager
def writing(count=1, run="job"):
    """Ranks that call start() at the same moment."""
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(start_script(WRITER, run, rank)) for rank in range(count)]
        for writer in writers:
            writer.stdout.readline()
        tell(writers, 0)
        yield writers


def only_helper(under):
    return wait_until(lambda: len(found := helpers(under)) == 1 and found)[0]


def kill(helper):
    helper.kill()
    wait_until(lambda: is_gone(helper))


def is_gone(helper):
    try:
        return helper.status() == psutil.STATUS_ZOMBIE and helper.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def steps(run=RUN, rank=0):
    return [event["step"] for event in own_events(run) if event["rank"] == rank]


def kill_everything_with_events_unwritten(tmp_path):
    with writing() as writers:
        helper = only_helper(tmp_path)
        suspend(helper)
        tell(writers, 100)
        writers[0].kill()
        writers[0].wait()
        kill(helper)
    assert steps() == []


def test_a_killed_flusher_is_replaced_with_nothing_lost_or_doubled(tmp_path, record_property):
    delays = []
    with stepring.start(run="job") as recorder:
        for life in range(3):
            for step in range(life * 1000, life * 1000 + 1000):
                recorder.emit("E", step)
                if step % 1000 == 500:
                    kill(only_helper(tmp_path))
                    killed = time.monotonic()
            assert recorder.flush(20)
            delays.append(time.monotonic() - killed)

    record_property("seconds_to_replace", delays)
    assert steps() == list(range(3000))
    assert min(delays) < 2  # the others allow for a loaded machine
    assert max(delays) < 15
    assert stepring.open_run(RUN).report()["state"] == "finished"


def test_flushers_that_die_at_work_are_not_taken_for_ones_that_cannot_start(tmp_path, capfd):
    with stepring.start(run="job") as recorder:
        recorder.emit("BEGUN")
        assert recorder.flush(20)  # or the first might be killed while it starts
        for step in range(8):
            kill(only_helper(tmp_path))
            recorder.emit("E", step)
            assert recorder.flush(20)
            assert recorder._status()["helper_failures"] == 0
    assert capfd.readouterr().err == ""


def test_a_writer_waiting_on_a_full_ring_outlasts_its_flusher(tmp_path):
    with writing() as writers:
        kill(only_helper(tmp_path))
        tell(writers, 80_000)
    assert steps() == list(range(80_000))


def test_a_replacement_sees_the_death_of_a_rank(tmp_path):
    with writing() as writers:
        kill(only_helper(tmp_path))
        tell(writers, 1)
        wait_until(steps)
        writers[0].kill()
    wait_until(lambda: not helpers(tmp_path))
    assert [fault["kind"] for fault in stepring.open_run(RUN).report()["faults"]] == ["killed"]


def test_signals_meant_for_the_job_leave_the_flusher_draining_until_its_writers_go(tmp_path):
    with writing() as writers:
        helper = only_helper(tmp_path)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
            helper.send_signal(number)
        tell(writers, 100)
        wait_until(lambda: len(steps()) == 100)
        assert helpers(tmp_path) == [helper]
        tell(writers, 100)
        writers[0].terminate()
    wait_until(lambda: is_gone(helper))
    assert steps() == list(range(200))
    assert events(RUN)[-1]["event"] == "PROCESS_LOST"


def test_racing_ranks_get_one_flusher_and_one_replacement(tmp_path, shm_dir):
    with writing(6) as writers:
        for life in range(1, 4):
            tell(writers, 10)
            wait_until(lambda life=life: len(own_events(RUN)) == 60 * life)
            assert len(list(shm_dir.glob("*.hub"))) == 1
            kill(only_helper(tmp_path))
        assert [writer.communicate()[1] for writer in writers] == [""] * 6
    assert [steps(rank=rank) for rank in range(6)] == [list(range(30))] * 6


def test_a_start_that_meets_a_retiring_flusher_is_never_left_without_one(capfd):
    for step in range(15):
        with stepring.start(run="job") as recorder:
            recorder.emit("E", step)
        time.sleep(step / 2000)
    assert sorted(steps()) == list(range(15))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("rescuer", ["report", "job", "another-job"])
def test_after_everything_is_killed_the_next_comer_recovers_the_ring(rescuer, tmp_path, shm_dir):
    kill_everything_with_events_unwritten(tmp_path)
    if rescuer == "report":
        assert stepring.open_run(RUN).report()["faults"][0]["kind"] == "unknown"
    else:
        stepring.start(run=rescuer).close()
    wait_until(lambda: not os.listdir(shm_dir))
    assert steps() == list(range(100))
    assert [event["event"] for event in events(RUN)].count("PROCESS_LOST") == 1


def test_a_restart_exports_what_was_left_when_everything_was_killed(tmp_path):
    with Collector() as collector:
        os.environ.update(collector.environ)
        kill_everything_with_events_unwritten(tmp_path)
        stepring.start(run="job").close()
        collector.wait_for(lambda: "PROCESS_LOST" in [log.name for log in collector.logs])
        wait_until(lambda: not helpers(tmp_path))
    assert sum(log.name == "E" for log in collector.logs) == 100


@pytest.mark.parametrize("runs", [10, pytest.param(50, marks=pytest.mark.stress)])
def test_killed_runs_leave_a_live_one_untouched(runs, tmp_path, shm_dir):
    script = """
        import os, signal, psutil, stepring, sys
        for number in range(int(sys.argv[1])):
            if os.fork() == 0:
                recorder = stepring.start(dir="dead", run=str(number))
                for process in psutil.process_iter(["cmdline"]) if number % 2 else ():
                    if (process.info["cmdline"] or [])[-2:] == ["stepring-flusher", recorder.path]:
                        if process.ppid() != os.getpid():
                            process.kill()
                recorder.emit("E", number)
                os.kill(os.getpid(), signal.SIGKILL)
            assert os.wait()[1] == signal.SIGKILL
    """
    with writing() as writers:
        helper, files = only_helper(tmp_path), set(os.listdir(shm_dir))
        tell(writers, 10)
        assert run_script(script, runs).stderr == ""
        wait_until(lambda: stepring.open_run(RUN).report() and set(os.listdir(shm_dir)) == files)
        tell(writers, 10)
        assert only_helper(tmp_path) == helper
    assert steps() == list(range(20))
    assert [steps(f"dead/{number}") for number in range(runs)] == [[n] for n in range(runs)]


def test_a_new_flusher_carries_on_from_the_stored_cursors(tmp_path):
    with Collector() as collector:
        with stepring.start(run="job", endpoint=collector.endpoint) as recorder:
            for step in range(30):
                with recorder.span("BATCH"):
                    if step % 10 == 5:
                        assert recorder.flush(20)
                        kill(only_helper(tmp_path))
        wait_until(lambda: not helpers(tmp_path))
    assert [span.attributes["stepring.step"] for span in collector.spans] == list(range(30))
    assert len(collector.logs) == 62


@pytest.mark.parametrize("flusher", ["process", "inline"])
def test_an_exporter_that_cannot_load_does_not_take_the_flusher_with_it(flusher, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/grpc.py").write_text("raise RuntimeError('a broken install')")
    script = """
        import stepring, sys
        options = dict(endpoint=sys.argv[1], protocol="grpc", shutdown_timeout=1)
        with stepring.start(run="job", **options) as recorder:
            for step in range(3):
                recorder.emit("E", step)
                recorder.flush(0.2)
    """
    with Collector("grpc") as collector:
        env = {"PYTHONPATH": "broken", "STEPRING_FLUSHER": flusher}
        result = run_script(script, collector.endpoint, env=env)
    assert steps() == [0, 1, 2]
    (warning,) = result.stderr.splitlines()
    assert "unsent" in warning
    assert "the exporter could not start: RuntimeError" in warning


def test_pipes_close_when_the_script_ends_although_the_flusher_lingers(tmp_path):
    script = """
        import os, stepring
        os.set_inheritable(os.dup(1), True)
        stepring.start(run="job", shutdown_timeout=200).emit("E")
        print("done", flush=True)
        os._exit(0)
    """
    with Collector() as collector:
        collector.default = Hang()
        piped = ("sh", "-c", '"$@" 2>&1 | cat', "sh")
        try:
            result = run_script(script, prefix=piped, env=collector.environ, timeout=30)
        finally:
            kill(only_helper(tmp_path))
    assert result.stdout == "done\n"
    assert stepring.open_run(RUN).report()["events"]["recorded"] == 3
