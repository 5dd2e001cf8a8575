"""Names, steps and attributes: what is kept, cut and refused."""

import numpy as np

import stepring
from support.journal import own_events, spans
from support.processes import warnings_in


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


def test_the_attributes_that_give_events_their_meaning_are_not_the_programs():
    with stepring.start() as recorder:
        recorder.emit("E", **{"stepring.outcome": "failed", "global_step": 3})
    assert own_events(recorder.path)[0]["attributes"] == {"global_step": 3}
