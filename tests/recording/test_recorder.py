"""The recorder itself: joining, copying and disabling it, and what it prints and loads."""

import copy
import pickle
import sys

import pytest

import stepring
from support.journal import events, own_events, spans
from support.processes import json_lines, run_script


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


def test_a_pickle_saved_by_a_release_still_loads():
    saved = b"cstepring._pickled\nspan\n(cstepring._pickled\nrecorder\n(V/gone\ntRVKEPT\nI3\ntR."
    with stepring.start() as recorder, pickle.loads(saved):
        pass
    assert spans(recorder.path) == [("KEPT", 3, "ok")]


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
