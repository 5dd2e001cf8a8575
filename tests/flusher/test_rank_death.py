"""A writing process dies, and its flusher lives to tell."""

import os
import signal
import time

import pytest

import stepring
from support.collector import PROTOCOLS, Collector
from support.journal import events, own_events, spans
from support.processes import helpers, run_script, start_script, suspend, wait_until

RUN = "stepring-runs/job"
DEATHS = {
    "SIGKILL": ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
    "SIGTERM": ("os.kill(os.getpid(), signal.SIGTERM)", -signal.SIGTERM),
    "segfault": ("ctypes.string_at(0)", -signal.SIGSEGV),
    "abort": ("os.abort()", -signal.SIGABRT),
    "_exit": ("os._exit(3)", 3),
}


def dying_in_step_7(death):
    return f"""
        import ctypes, os, resource, signal, stepring
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        recorder = stepring.start(run="job")
        for step in range(8):
            with recorder.span("BATCH"), recorder.span("FORWARD"):
                if step == 7:
                    recorder.emit("LAST_WORDS")
                    {death}
    """


def is_over(report):
    return report["attempts"] and report["state"] != "running"  # an empty journal has no attempt


def report_once_over():
    run = stepring.open_run(RUN)
    return wait_until(lambda: is_over(report := run.report()) and report)


@pytest.mark.parametrize("death", DEATHS)
def test_sudden_death_keeps_every_event_and_aborts_the_open_spans(death, tmp_path):
    statement, code = DEATHS[death]
    run_script(dying_in_step_7(statement), code=code)
    wait_until(lambda: not helpers(tmp_path))

    names = [event["event"] for event in events(RUN)]
    batch = ["BATCH_START", "FORWARD_START", "FORWARD_END", "BATCH_END"]
    assert names == ["PROCESS_START", *batch * 7, *batch[:2], "LAST_WORDS", "PROCESS_LOST"]
    assert spans(RUN)[-2:] == [("BATCH", 7, "aborted"), ("FORWARD", 7, "aborted")]
    (fault,) = stepring.open_run(RUN).report()["faults"]
    assert (fault["kind"], fault["step"]) == ("killed", 7)
    assert fault["open_spans"] == ["BATCH", "FORWARD"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_loss_and_the_aborted_spans_are_exported(protocol, record_property):
    with Collector(protocol) as collector:
        script = dying_in_step_7("recorder.flush(); " + DEATHS["SIGKILL"][0])
        run_script(script, env=collector.environ, code=-signal.SIGKILL)
        collector.wait_for(
            lambda: len(collector.spans) == 16 and collector.logs[-1].name == "PROCESS_LOST"
        )
        delay = time.time() - collector.logs[-1].time_unix_nano / 1e9

    record_property("seconds_to_export", delay)
    assert delay < 8
    aborted = [s for s in collector.spans if s.attributes.get("stepring.status") == "aborted"]
    assert {(span.name, span.attributes["stepring.step"]) for span in aborted} == {
        ("BATCH", 7),
        ("FORWARD", 7),
    }


@pytest.mark.parametrize("records", [False, True])
def test_a_forked_child_does_not_keep_its_dead_parent_looking_alive(records):
    script = f"""
        import os, signal, stepring, sys
        recorder = stepring.start(run="job")
        ready, tell = os.pipe()
        if os.fork() == 0:
            if {records}:
                recorder.emit("CHILD")
            os.write(tell, b".")
            sys.stdin.read()
            os._exit(0)
        os.read(ready, 1)
        with recorder.span("BATCH"):
            os.kill(os.getpid(), signal.SIGKILL)
    """
    with start_script(script) as parent:
        parent.wait()
        (fault,) = report_once_over()["faults"]
    assert (fault["kind"], fault["open_spans"]) == ("killed", ["BATCH"])


def test_of_ranks_killed_in_turn_the_first_is_the_fault():
    script = """
        import stepring, sys
        stepring.start(run="job", rank=int(sys.argv[1]))
        print(flush=True)
        sys.stdin.read()
    """
    ranks = [start_script(script, rank) for rank in range(3)]
    for rank in ranks:
        rank.stdout.readline()
    for count, number in enumerate((1, 2, 0), 1):
        ranks[number].kill()
        ranks[number].communicate()
        wait_until(lambda n=count: sum(e["event"] == "PROCESS_LOST" for e in events(RUN)) == n)

    (fault,) = report_once_over()["faults"]
    assert (fault["rank"], fault["victims"]) == (1, [0, 2])


def test_a_death_that_the_flusher_saw_late_still_comes_before_what_it_caused(tmp_path):
    script = """
        import stepring, sys
        stepring.start(run="job", rank=int(sys.argv[1]))
        print(flush=True)
        sys.stdin.readline()
        raise ConnectionError("the peer is gone")
    """
    victim, culprit = start_script(script, 0), start_script(script, 1)
    victim.stdout.readline()
    culprit.stdout.readline()
    (helper,) = helpers(tmp_path)
    suspend(helper)
    try:
        culprit.kill()
        culprit.communicate()
        time.sleep(1)  # well past the beat that the dead rank missed
        print(file=victim.stdin, flush=True)
        victim.stderr.readline()
    finally:
        helper.resume()
    victim.communicate()

    (fault,) = report_once_over()["faults"]
    assert (fault["kind"], fault["rank"], fault["victims"]) == ("killed", 1, [0])


@pytest.mark.parametrize("opening", ["if recorder := start():", "with start() as recorder:"])
def test_an_uncaught_exception_keeps_its_type_message_and_traceback(opening):
    script = f"""
        import os, subprocess
        from stepring import start
        os.environ["STEPRING_RUN"] = "job"
        def explode():
            raise subprocess.SubprocessError("naïve batch")
        {opening}
            with recorder.span("BATCH", step=7), recorder.span("FORWARD"):
                explode()
    """
    stderr = run_script(script, code=1).stderr

    (fault,) = stepring.open_run(RUN).report()["faults"]
    assert (fault["kind"], fault["step"]) == ("exception", 7)
    assert fault["open_spans"] == ["BATCH", "FORWARD"]
    assert fault["exception"] == {
        "type": "subprocess.SubprocessError",
        "message": "naïve batch",
        "stacktrace": stderr,
    }
    assert [event["event"] for event in own_events(RUN)].count("EXCEPTION_DETECTED") == 1


def test_a_killed_rank_with_an_inline_flusher_is_recovered_by_the_report(shm_dir):
    script = dying_in_step_7(DEATHS["SIGKILL"][0])
    run_script(script, env={"STEPRING_FLUSHER": "inline"}, code=-signal.SIGKILL)
    assert os.listdir(shm_dir)

    (fault,) = stepring.open_run(RUN).report()["faults"]
    assert (fault["kind"], fault["step"]) == ("unknown", 7)
    assert own_events(RUN)[-1]["event"] == "LAST_WORDS"
    assert not os.listdir(shm_dir)
