"""Opening and closing many times, and what a full ring leaves behind."""

import pytest

import stepring
from support.collector import Collector
from support.journal import own_events
from support.processes import helpers, run_script, suspend, warnings_in

CYCLES = """
    import gc, multiprocessing.util, sys, time, psutil, stepring

    def cycle():
        with stepring.start(flusher=sys.argv[1], shutdown_timeout=20) as recorder:
            for number in range(100):
                with recorder.span(f"SPAN_{number}", text="x"):
                    pass
        assert recorder.stats()["recorded"] == 202

    def held():
        gc.collect()
        me = psutil.Process()
        with open("/proc/self/maps") as maps:
            mapped = sum("stepring-" in line for line in maps)
        return me.num_fds(), me.num_threads(), mapped, len(me.children())

    def settle(most):
        deadline = time.monotonic() + 20
        while any(now > limit for now, limit in zip(held(), most)):
            assert time.monotonic() < deadline, (held(), most)
            time.sleep(0.02)
        gc.collect()  # the last thread may have ended since
        return len(gc.get_objects()), psutil.Process().memory_full_info().uss

    def main():
        at_first = held()
        for _ in range(3):
            cycle()
        objects, memory = settle(at_first)
        cycles = int(sys.argv[2])
        for _ in range(cycles):
            cycle()
        objects_after, memory_after = settle(at_first)
        assert objects_after - objects < cycles, (objects, objects_after)
        assert memory_after - memory < 16 << 20, (memory, memory_after)

    worker = multiprocessing.get_context("fork").Process(target=main)  # it has more exit hooks
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""


@pytest.mark.parametrize(
    ("flusher", "cycles"),
    [("inline", 100), ("process", 10), pytest.param("process", 100, marks=pytest.mark.stress)],
)
def test_opening_and_closing_leaks_nothing(flusher, cycles):
    assert run_script(CYCLES, flusher, cycles).stderr == ""


def test_opening_and_closing_with_an_inline_exporter_leaks_nothing():
    with Collector() as collector:
        assert run_script(CYCLES, "inline", 20, env=collector.environ).stderr == ""
        assert len(collector.spans) == 23 * 100


def test_a_closed_recorder_takes_every_call_and_spares_the_next(capsys):
    first = stepring.start()
    kept = first.span("KEPT")
    with kept:
        first.close()
    first.close()
    stats = first.stats()
    with stepring.start() as second:
        with kept, first.checkpoint():
            first.emit("LATE", value=1)
        assert list(first.iterate([1, 2])) == [1, 2]
        assert first.flush()
        first.close()
        second.emit("SECOND")
    assert first.stats() == stats
    assert [event["event"] for event in own_events(first.path)] == ["KEPT_START"]
    assert [event["event"] for event in own_events(second.path)] == ["SECOND"]
    assert len(warnings_in(capsys.readouterr().err)) == 1


@pytest.mark.parametrize(("name", "forgotten"), [("LOST", True), ("OTHER", False)])
def test_a_dropped_start_is_awaited_until_many_of_its_name_have_passed(name, forgotten, tmp_path):
    with stepring.start(ring_mb=1) as recorder:
        (helper,) = helpers(tmp_path)
        suspend(helper)
        try:
            for _ in range(100_000):
                recorder.emit("FILLER")
            recorder.emit("LOST_START")
        finally:
            helper.resume()
        assert recorder.flush()
        dropped = recorder.stats()["dropped"]
        for _ in range(1000):
            with recorder.span(name):
                pass
        recorder.emit("LOST_END")
    report = stepring.open_run(recorder.path).report()
    assert [(row["name"], row["count"]) for row in report["spans"]] == [(name, 1000)]
    outcome = (report["events"]["unpaired"], report["events"]["dropped"] - dropped)
    assert outcome == ((1, 0) if forgotten else (0, 1))
