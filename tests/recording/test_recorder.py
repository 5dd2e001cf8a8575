import asyncio
import concurrent.futures
import contextlib
import copy
import gc
import inspect
import pickle
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import stepring
from support.journal import events, own_events, spans
from support.processes import json_lines, run_script, warnings_in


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


def test_an_exception_fails_each_span_it_leaves_and_is_recorded_once():
    with stepring.start() as recorder:
        for _ in range(2):
            with pytest.raises(KeyError), recorder.span("BATCH"), recorder.span("FORWARD"):
                raise KeyError("oops")
    assert {status for *_, status in spans(recorder.path)} == {"failed"}
    detected = [e for e in events(recorder.path) if e["event"] == "EXCEPTION_DETECTED"]
    assert [(e["step"], e["attributes"]["exception.type"]) for e in detected] == [
        (0, "KeyError"),
        (1, "KeyError"),
    ]
    report = stepring.open_run().report()
    assert (report["state"], report["faults"]) == ("finished", [])


def test_a_recorded_exception_does_not_keep_its_frames_alive():
    class Tensor:
        pass

    def fail(tensor):
        raise MemoryError

    with stepring.start() as recorder:
        tensor = Tensor()
        reference = weakref.ref(tensor)
        with contextlib.suppress(MemoryError), recorder.span("BATCH"):
            fail(tensor)
        del tensor
        gc.collect()
        assert reference() is None


@pytest.mark.parametrize(
    ("error", "status", "state"),
    [
        (SystemExit(0), "ok", "finished"),
        (GeneratorExit(), "ok", "finished"),
        (SystemExit(3), "failed", "failed"),
        (SystemExit(143), "failed", "stopped"),
        (KeyboardInterrupt(), "failed", "stopped"),
        (ValueError("x"), "failed", "failed"),
    ],
)
def test_what_leaves_the_block_decides_the_state(error, status, state):
    with pytest.raises(type(error)), stepring.start() as recorder, recorder.span("BATCH"):
        raise error
    assert spans(recorder.path) == [("BATCH", 0, status)]
    assert stepring.open_run().report()["state"] == state


def test_attributes_keep_their_types():
    given = {"b": True, "i": -3, "f": 2.0, "s": "é\n", "name": "", "big": 2**70}
    from_numpy = {"nb": np.False_, "ni": np.uint8(7), "nf": np.float32(0.5), "ns": np.str_("x")}
    with stepring.start() as recorder:
        recorder.emit("E", np.int64(4), **given, **from_numpy)
    (event,) = own_events(recorder.path)
    expected = given | {"big": str(2**70), "nb": False, "ni": 7, "nf": 0.5, "ns": "x"}
    assert (event["step"], repr(event["attributes"])) == (4, repr(expected))


class Tensor:
    def __getattr__(self, name):
        raise AssertionError(f"{name} was read")

    def _read(self):
        raise AssertionError("the tensor was read")

    __index__ = __float__ = __int__ = __bool__ = __repr__ = __str__ = _read


def test_bad_input_is_cut_or_left_out_counted_and_warned_of_once(capsys):
    with stepring.start() as recorder:
        for name in (None, 5, "", b"x", Tensor(), "PROCESS_END", "PROCESS_LOST"):
            recorder.emit(name)
        with recorder.span(None), recorder.span("PROCESS"):
            recorder.emit("é" * 150 + "_START")
            recorder.emit("é" * 150 + "_END")
        for step in (-1, 2**40, 1.5, "3", True, Tensor()):
            recorder.emit("STEP", step)
        recorder.step = "soon"
        recorder.emit("VALUES", kept=1, a=Tensor(), b=None, c=[1], d=np.zeros(1), e="€" * 5000)
        recorder.emit("MANY", **{f"k{i}": i for i in range(70)}, **{"stepring.step": 1})
        stats = recorder.stats()
    assert (stats["bad_names"], stats["bad_steps"], stats["bad_attributes"]) == (11, 7, 12)
    assert stats.items() >= {"dropped": 0, "recorded": 11}.items()
    assert stepring.open_run().report()["events"]["bad_attributes"] == 12
    assert len(warnings_in(capsys.readouterr().err)) == 3

    assert spans(recorder.path) == [("é" * 100, None, "ok")]
    *steps, values, many = own_events(recorder.path)[2:]
    assert [event["step"] for event in steps] == [None] * 6
    assert values["attributes"] == {"kept": 1, "e": "€" * (8192 // 3)}
    assert len(many["attributes"]) == 64


def test_names_past_the_limit_are_kept_as_attributes(capsys):
    with stepring.start(on_full="wait") as recorder:
        for i in range(4100):
            recorder.emit(f"E{i}")
        with recorder.span("LATE", late_key=1), recorder.span("BATCH"):
            pass
    recorded = own_events(recorder.path)
    assert [e["attributes"].get("stepring.name", e["event"]) for e in recorded[:4100]] == [
        f"E{i}" for i in range(4100)
    ]
    assert recorded[4100]["attributes"] == {"stepring.name": "LATE", "late_key": 1}
    assert spans(recorder.path) == [("TOO_MANY_NAMES", None, "ok"), ("BATCH", 0, "ok")]
    assert recorder.stats()["excess_names"] == 5
    assert len(warnings_in(capsys.readouterr().err)) == 1


def test_iterate_stands_in_for_its_iterable():
    class Loader(list):
        sampler = "mine"

    with stepring.start() as recorder:
        loader = recorder.iterate(Loader("abc"))
        assert (len(loader), list(loader), list(loader), loader.sampler) == (
            *(3, list("abc"), list("abc"), "mine"),
        )
        stream = recorder.iterate(1 / n for n in (1, 0))
        assert not hasattr(stream, "__len__")
        assert next(stream) == 1
        with pytest.raises(ZeroDivisionError):
            next(stream)
    statuses = [status for *_, status in spans(recorder.path)]
    assert statuses == ["ok", "ok", "ok", "skipped"] * 2 + ["ok", "failed"]


def test_a_loaders_start_up_is_part_of_the_first_wait():
    class Loader:
        def __iter__(self):
            time.sleep(0.05)
            return iter([1])

    with stepring.start() as recorder:
        for _ in range(3):  # it is only joined to a next() that follows at once
            list(recorder.iterate(Loader()))
    assert stepring.open_run().spans()["duration_ns"].max() >= 50e6


def test_a_checkpoints_background_part_has_its_futures_outcome():
    slow, failing, done = (concurrent.futures.Future() for _ in range(3))
    done.set_result(None)
    with stepring.start() as recorder:
        for step, future in enumerate((slow, failing, done, concurrent.futures.Future())):
            with recorder.span("BATCH"), recorder.checkpoint(step) as saving:
                saving.until(future)
        with recorder.checkpoint():
            pass
        failing.set_exception(OSError("disk full"))
        finisher = threading.Thread(target=slow.set_result, args=(None,))
        finisher.start()
        finisher.join()
    recorded = spans(recorder.path)
    assert [span[1:] for span in recorded if span[0] == "CHECKPOINT_ASYNC"] == [
        *((0, "ok"), (1, "failed"), (2, "ok"), (3, "aborted")),
    ]
    assert [span[1:] for span in recorded if span[0] == "CHECKPOINT"] == [
        (step, "ok") for step in (0, 1, 2, 3, 3)
    ]


def test_an_async_end_with_no_step_ends_the_oldest_checkpoint():
    with stepring.start() as recorder:
        for step in (5, 6):
            recorder.emit("CHECKPOINT_START", step)
            recorder.emit("CHECKPOINT_SYNC_END")
        recorder.emit("CHECKPOINT_ASYNC_END")
    assert [span for span in spans(recorder.path) if "ASYNC" in span[0]] == [
        ("CHECKPOINT_ASYNC", 5, "ok")
    ]


def test_start_joins_the_open_recorder_until_the_last_holder_lets_go():
    with stepring.start(run="shared") as outer:
        with pytest.raises(ValueError, match="boom"), stepring.start(run="shared") as inner:
            raise ValueError("boom")
        assert inner is outer
        with pytest.raises(ValueError, match=r"already open with run='shared'.*run='other'"):
            stepring.start(run="other")
        outer.emit("STILL_OPEN")
        assert outer.flush()
        assert stepring.open_run(outer.path).report()["state"] == "running"
    assert own_events(outer.path)[-1]["event"] == "STILL_OPEN"
    assert stepring.open_run(outer.path).report()["state"] == "finished"


def test_what_holds_a_recorder_can_be_copied_and_pickled(tmp_path):
    with stepring.start() as recorder:
        model = {"recorder": recorder, "span": recorder.span("KEPT", 3)}
        saved = pickle.dumps(model)
        for twin in (copy.deepcopy(model), pickle.loads(saved)):
            assert twin["recorder"] is recorder
            with twin["span"]:
                pass
    with pickle.loads(saved)["span"]:
        pass
    assert spans(recorder.path) == [("KEPT", 3, "ok")] * 2
    assert len(list((tmp_path / "stepring-runs").iterdir())) == 1


def test_a_disabled_recorder_takes_every_call_and_writes_nothing(tmp_path, capsys):
    with stepring.start(disabled=True) as recorder:
        for _ in recorder.iterate("ab"):
            with recorder.span("BATCH", a=object()), recorder.checkpoint():
                recorder.emit("E")
        assert recorder.step == 2
        assert recorder.flush()
    assert recorder.stats()["recorded"] == 0
    assert (list(tmp_path.iterdir()), capsys.readouterr().err) == ([], "")


@pytest.mark.parametrize("flusher", ["process", "inline"])
def test_the_stdout_exporter_prints_event_lines_between_the_programs_own(flusher):
    result = run_script(
        f"""
        import stepring
        recorder = stepring.start(exporters=["stdout"], flusher={flusher!r}, rank=3)
        for step in range(500):
            print("mine", step)
            with recorder.span("BATCH", note="\\x1b[2J"):
                pass
        """,
        env={"PYTHONUNBUFFERED": ""},
    )
    lines = json_lines(result.stdout)
    assert lines == events(stepring.open_run().path)
    assert len(lines) == 1002
    assert lines[1].items() >= {"rank": 3, "event": "BATCH_START", "step": 0}.items()
    assert lines[1]["span_id"] == lines[2]["span_id"] != lines[3]["span_id"]
    assert "\x1b" not in result.stdout


def test_recording_loads_only_the_standard_library():
    loaded = run_script(
        """
        import sys
        before = set(sys.modules)
        import stepring
        with stepring.start() as recorder, recorder.span("BATCH", loss=1.0):
            print(*{name.partition(".")[0] for name in set(sys.modules) - before})
        """
    ).stdout.split()
    foreign = set(loaded) - sys.stdlib_module_names
    assert {name for name in foreign if "cython" not in name} == {"stepring"}


def test_a_close_in_a_finally_clause_ends_the_run_with_the_exception():
    def train():
        recorder = stepring.start()
        try:
            raise RuntimeError
        finally:
            recorder.close()

    try:
        train()
    except RuntimeError:
        assert stepring.open_run().report()["state"] == "failed"
        stepring.start(run="retry").close()
    assert stepring.open_run("stepring-runs/retry").report()["state"] == "finished"


def test_iterate_leaves_an_iterators_own_protocol_alone():
    class Counter:
        at = 0

        def __iter__(self):
            self.at = 0
            return self

        def __next__(self):
            self.at += 1
            return self.at

        def __len__(self):
            return 9

    with stepring.start() as recorder:
        counter = recorder.iterate(Counter())
        assert [next(counter), next(counter), len(counter)] == [1, 2, 9]
        counter.at = 6
        assert next(counter) == 7
    assert spans(recorder.path) == [("DATA", 0, "ok")] * 3


def test_a_decorated_generator_neither_aborts_nor_is_aborted():
    with stepring.start() as recorder:
        loader = recorder.span("LOAD")(lambda: (yield 1))()
        with recorder.span("DATA"):
            next(loader)
        with recorder.span("BATCH"):
            next(loader, None)
    assert [status for *_, status in spans(recorder.path)] == ["ok"] * 3


def test_nesting_past_the_limit_aborts_the_outer_spans_and_invents_none():
    with stepring.start() as recorder, contextlib.ExitStack() as stack:
        for step in range(300):
            stack.enter_context(recorder.span("DEEP", step))
    assert [status for *_, status in spans(recorder.path)] == ["aborted"] * 44 + ["ok"] * 256


def test_the_attributes_that_give_events_their_meaning_are_not_the_programs():
    with stepring.start() as recorder:
        recorder.emit("E", **{"stepring.outcome": "failed", "global_step": 3})
    assert own_events(recorder.path)[0]["attributes"] == {"global_step": 3}


def test_a_pickle_saved_by_a_release_still_loads():
    saved = b"cstepring._pickled\nspan\n(cstepring._pickled\nrecorder\n(V/gone\ntRVKEPT\nI3\ntR."
    with stepring.start() as recorder, pickle.loads(saved):
        pass
    assert spans(recorder.path) == [("KEPT", 3, "ok")]
