"""Spans: their steps, times and nesting, as blocks and as decorators."""

import asyncio
import contextlib
import inspect
import threading
import time

import numpy as np
import pytest

import stepring
from support.journal import own_events, spans


@pytest.mark.parametrize("flusher", ["process", "inline"])
def test_steps_follow_the_batches(flusher):
    with stepring.start(flusher=flusher) as recorder:
        recorder.step = 10
        with recorder.span("EPOCH"):
            for _ in recorder.iterate("ab"):
                with recorder.span("BATCH"), recorder.span("FORWARD"):
                    pass
            with recorder.span("VALIDATION"):
                for _ in recorder.iterate("a"):
                    with recorder.span("BATCH"):
                        pass
        with recorder.span("BATCH", step=50):
            pass
        assert recorder.step == 51
    assert spans(recorder.path) == [
        ("EPOCH", None, "ok"),
        *((name, step, "ok") for step in (10, 11) for name in ("DATA", "BATCH", "FORWARD")),
        ("DATA", 12, "skipped"),
        ("VALIDATION", 11, "ok"),
        ("DATA", None, "ok"),
        ("BATCH", None, "ok"),
        ("DATA", None, "skipped"),
        ("BATCH", 50, "ok"),
    ]


def test_times_are_wall_times_and_durations_are_true():
    with stepring.start() as recorder:
        brackets = []
        for _ in range(30):
            before = time.time_ns()
            with recorder.span("NAP"):
                inner = time.monotonic_ns()
                time.sleep(0.001)
                inner = time.monotonic_ns() - inner
            brackets.append((before, inner, time.time_ns()))
    table = stepring.open_run(recorder.path).spans()
    before, inner, after = np.array(brackets).T
    slack = 50_000
    assert (table["start_ns"] >= before - slack).all()
    assert (table["start_ns"] + table["duration_ns"] <= after + slack).all()
    assert (table["duration_ns"] >= inner - slack).all()


def test_emitted_starts_and_ends_pair_and_an_outer_end_aborts_what_is_inside():
    with stepring.start() as recorder:
        for name in ("A_START", "B_START", "A_END", "B_END", "C_START"):
            recorder.emit(name)
    assert spans(recorder.path) == [
        ("A", None, "ok"),
        ("B", None, "aborted"),
        ("C", None, "aborted"),
    ]
    assert stepring.open_run(recorder.path).report()["events"]["unpaired"] == 1


def test_a_kept_span_nests_in_itself_and_keeps_its_own_step_and_attributes():
    with stepring.start() as recorder:
        first, second = recorder.span("X", 1, a=1), recorder.span("X", 2)
        enter_third = recorder.span("X", 3).__enter__
        with first, first, second, recorder.span("X", 4):
            enter_third()
            recorder.emit("X_END")
    starts = [e for e in own_events(recorder.path) if e["event"] == "X_START"]
    assert [(e["step"], e["attributes"]) for e in starts] == [
        *[(1, {"a": 1})] * 2,
        *((step, {}) for step in (2, 4, 3)),
    ]
    assert {status for *_, status in spans(recorder.path)} == {"ok"}


def test_a_span_is_shared_by_more_threads_than_there_are_lanes():
    together = threading.Barrier(100)
    with stepring.start() as recorder:
        outer, inner = recorder.span("OUTER"), recorder.span("INNER")

        def work():
            with outer:
                together.wait()
                for _ in range(50):
                    with inner:
                        time.sleep(0)

        threads = [threading.Thread(target=work) for _ in range(100)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    counts = {row["name"]: row["count"] for row in stepring.open_run().report()["spans"]}
    assert counts == {"OUTER": 100, "INNER": 5000}


def test_a_span_works_in_an_exit_stack():
    with stepring.start() as recorder, contextlib.ExitStack() as stack:
        stack.enter_context(recorder.span("STACKED"))
    assert spans(recorder.path) == [("STACKED", None, "ok")]


def test_nesting_past_the_limit_aborts_the_outer_spans_and_invents_none():
    with stepring.start() as recorder, contextlib.ExitStack() as stack:
        for step in range(300):
            stack.enter_context(recorder.span("DEEP", step))
    assert [status for *_, status in spans(recorder.path)] == ["aborted"] * 44 + ["ok"] * 256


def test_a_decorator_covers_the_work_of_every_kind_of_function():
    with stepring.start() as recorder:

        @recorder.span("CALL")
        def call(x, *, y=1):
            """Adds."""
            recorder.emit("INSIDE")
            return x + y

        @recorder.span("GENERATOR")
        def generator():
            yield 1
            recorder.emit("INSIDE")

        @recorder.span("COROUTINE")
        async def coroutine():
            return [item async for item in stream()]

        @recorder.span("STREAM")
        async def stream():
            yield 1
            recorder.emit("INSIDE")

        assert (call(1, y=2), list(generator()), asyncio.run(coroutine())) == (3, [1], [1])
    assert (call.__doc__, str(inspect.signature(call))) == ("Adds.", "(x, *, y=1)")
    assert " ".join(event["event"] for event in own_events(recorder.path)) == (
        "CALL_START INSIDE CALL_END GENERATOR_START INSIDE GENERATOR_END "
        "COROUTINE_START STREAM_START INSIDE STREAM_END COROUTINE_END"
    )


def test_a_decorated_generator_neither_aborts_nor_is_aborted():
    with stepring.start() as recorder:
        loader = recorder.span("LOAD")(lambda: (yield 1))()
        with recorder.span("DATA"):
            next(loader)
        with recorder.span("BATCH"):
            next(loader, None)
    assert [status for *_, status in spans(recorder.path)] == ["ok"] * 3
