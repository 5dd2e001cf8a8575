"""What an exception does to the spans that it leaves, and to the run's state."""

import contextlib
import gc
import weakref

import pytest

import stepring
from support.journal import events, spans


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
