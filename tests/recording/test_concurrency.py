"""Recording from threads, tasks, signal handlers and child processes."""

import asyncio
import threading
from collections import Counter

import pytest

import stepring
from support.journal import own_events, spans
from support.processes import run_script, warnings_in

RUN = "stepring-runs/job"


def flaws(report):
    return {kind: count for kind, count in report["events"].items() if count and kind != "recorded"}


def test_thousands_of_threads_come_and_go_and_each_span_is_kept():
    def work(number, together):
        with recorder.span("OUTER", number):
            together.wait()
            with recorder.span("INNER", number):
                pass

    with stepring.start(on_full="wait") as recorder:
        for first in range(0, 2000, 100):  # more at a time than there are lanes
            together = threading.Barrier(100)
            threads = [
                threading.Thread(target=work, args=(first + i, together)) for i in range(100)
            ]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
    expected = [(name, step, "ok") for name in ("INNER", "OUTER") for step in range(2000)]
    assert sorted(spans(recorder.path)) == expected
    assert flaws(stepring.open_run(recorder.path).report()) == {}


def test_interleaved_tasks_end_their_own_spans():
    async def work(number):
        with recorder.span("OUTER", number):
            for _ in range(number % 7):
                await asyncio.sleep(0)
            with recorder.span("INNER", number):
                await asyncio.sleep(60 if number % 10 == 0 else 0)

    async def main():
        for first in (0, 200):  # the second lot reuses the addresses of the first
            tasks = [asyncio.create_task(work(first + i)) for i in range(200)]
            await asyncio.gather(*(task for i, task in enumerate(tasks) if i % 10))
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    with stepring.start() as recorder, recorder.span("TRAINING"):
        asyncio.run(main())
    found = {(name, step): status for name, step, status in spans(recorder.path)}
    assert found == {("TRAINING", None): "ok"} | {
        (name, step): "ok" if step % 10 else "failed"
        for name in ("OUTER", "INNER")
        for step in range(400)
    }


def test_a_signal_handler_records_between_and_inside_other_calls():
    result = run_script(
        """
        import itertools, signal, stepring

        numbers, handled = itertools.count(), []

        def handle(*_):
            with recorder.span("HANDLER"):
                recorder.emit("TICK", number=next(numbers))
            handled.append(None)

        with stepring.start(run="job", on_full="wait", ring_mb=1) as recorder:
            signal.signal(signal.SIGALRM, handle)
            signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
            while len(handled) < 300:
                for _ in recorder.iterate(range(5000)):
                    with recorder.span("BATCH", padding="x" * 200):  # so that calls have to wait
                        pass
                assert recorder.flush()
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        print(recorder.step, len(handled))
        """
    )
    batches, handled = map(int, result.stdout.split())
    report = stepring.open_run(RUN).report()
    counts = {row["name"]: row["count"] for row in report["spans"]}
    assert counts == {"BATCH": batches, "DATA": batches, "HANDLER": handled}
    assert (flaws(report), result.stderr) == ({}, "")


@pytest.mark.parametrize("flusher", ["process", "inline"])
def test_a_signal_handler_can_close_the_recorder_under_a_busy_loop(flusher):
    result = run_script(
        """
        import signal, sys, stepring

        def handle(*_):
            recorder.emit("PREEMPTED")
            recorder.close()
            closed.append(None)

        closed = []
        signal.signal(signal.SIGALRM, handle)
        with stepring.start(run="job", on_full="wait", ring_mb=1, flusher=sys.argv[1]) as recorder:
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            while not closed:
                recorder.emit("EVENT", padding="x" * 2000)
        """,
        flusher,
    )
    assert own_events(RUN)[-1]["event"] == "PREEMPTED"
    assert stepring.open_run(RUN).report()["state"] == "finished"
    assert [line for line in warnings_in(result.stderr) if "after it was closed" not in line] == []


FAMILY = """
    import multiprocessing, os, sys, warnings, stepring

    warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # from Python 3.12

    def work(recorder, who):
        for number in range(1000):
            recorder.emit("EVENT", who=who, number=number)

    if __name__ == "__main__":
        method, flusher = sys.argv[1:]
        with stepring.start(run="job", flusher=flusher) as recorder, recorder.span("TRAINING"):
            work(recorder, 0)
            if method == "os.fork":
                children = []
                for who in range(1, 5):
                    if (pid := os.fork()) == 0:
                        work(recorder, who)
                        sys.exit(0) if who % 2 else os._exit(0)
                    children.append(pid)
                assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 4
            else:
                start = multiprocessing.get_context(method).Process
                children = [start(target=work, args=(recorder, who)) for who in range(1, 5)]
                for child in children:
                    child.start()
                for child in children:
                    child.join()
                assert [child.exitcode for child in children] == [0] * 4
"""


@pytest.mark.parametrize(
    ("method", "flusher"),
    [("os.fork", "process"), ("fork", "inline"), ("spawn", "process"), ("forkserver", "inline")],
)
def test_children_record_as_themselves_and_are_no_rank_attempt_or_fault(method, flusher):
    assert run_script(FAMILY, method, flusher).stderr == ""
    report = stepring.open_run(RUN).report()
    assert (report["state"], report["ranks"], report["attempts"]) == ("finished", [0], 1)
    # The two children that leave by sys.exit() pass through the end of their parent's span.
    assert flaws(report) == ({"unpaired": 2} if method == "os.fork" else {})
    assert report["faults"] == []
    events = [event for event in own_events(RUN) if event["event"] == "EVENT"]
    assert Counter((e["attributes"]["who"], e["attributes"]["number"]) for e in events) == {
        (who, number): 1 for who in range(5) for number in range(1000)
    }
    authors = {(event["process"], event["attributes"]["who"]) for event in events}
    assert len(authors) == len({process for process, _ in authors}) == 5
