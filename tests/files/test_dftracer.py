"""DFTracer traces, in and out."""

import codecs
import gzip
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stepring
from stepring.cli._files import export_file, import_files
from support.jobs import Script
from support.traces import CURRENT, OLDER, TOTALS, Tracer, save, steps_of, totals

GOLDEN = Path(__file__).parents[1] / "golden/v1/run"


def imported(*paths):
    output = tempfile.mkdtemp(dir=".")
    import_files(list(paths), output)
    return stepring.open_run(output)


def ranks_of(report):
    return [(row["rank"], row["host"], row["state"]) for row in report["per_rank"]]


@pytest.mark.parametrize("names", [OLDER, CURRENT])
def test_a_directory_imports_with_its_ranks_hosts_totals_and_steps(names):
    save("in/trace-0-of-2.pfw.gz", Tracer(90, "b").train(names))
    save("in/trace-1-of-2.pfw", Tracer(10, "a").train(names))
    Path("in/LICENSE").write_text("not a trace")
    run = imported("in")
    report = run.report()
    assert ranks_of(report) == [(0, "b", "finished"), (1, "a", "finished")]
    assert (totals(report), totals(report, 1), report["complete"]) == (TOTALS, TOTALS, True)
    for name in ("DATA", "BATCH", "FORWARD"):
        assert steps_of(run, name) == [0, 1, 2, 3, 4, 5]
    assert report["time_s"].items() >= {"productive": 12, "input": 5, "checkpoint": 2}.items()


def test_a_job_that_waits_a_third_of_its_time_is_input_bound_and_has_no_straggler():
    for rank in range(4):
        save(f"in/trace-{rank}-of-4.pfw", Tracer(10 + rank).train(epochs=5, steps=5))
    assert {each["type"] for each in imported("in").report()["findings"]} & {
        "input_bound",
        "straggler",
    } == {"input_bound"}


def test_a_trace_with_both_sets_of_names_counts_each_batch_once():
    save("t.pfw", Tracer(1).train(OLDER, CURRENT))
    found = totals(imported("t.pfw").report())
    assert found.items() >= (TOTALS | {"TorchFramework.compute": (6, 12)}).items()


@pytest.mark.parametrize("name", ["in/trace-1-of-2-12-app.pfw", "in/worker.pfw"])
def test_a_loader_worker_is_a_child_of_its_rank_even_if_it_was_killed(name):
    save("in/trace-0-of-2.pfw", Tracer(10).train())
    save("in/trace-1-of-2.pfw", Tracer(11).train())
    worker = Tracer(12, ppid=11, start=1)
    worker.span("data", "item", 2, 3)
    Path(name).write_text("\n".join(["[", *worker.lines, ""]))
    report = imported("in").report()
    assert (report["ranks"], report["attempts"], report["state"]) == ([0, 1], 1, "finished")
    assert totals(report, 1)["item"] == (1, 1)


def test_without_ranks_in_the_name_those_that_train_are_numbered_by_host_and_pid():
    launcher, worker = Tracer(5, "a").end(30), Tracer(21, "a", ppid=20).end(9)
    trainers = (Tracer(pid, host, 5).train() for pid, host in ((7, "b"), (20, "a"), (7, "a")))
    save("all.txt", launcher, worker, *trainers)
    report = imported("all.txt").report()
    assert [host for _, host, _ in ranks_of(report)] == ["a", "a", "b"]
    assert (report["attempts"], report["faults"]) == (1, [])


def test_a_pid_that_starts_again_is_another_attempt():
    killed = Tracer(1).train()
    del killed.lines[-4:]
    save("trace-0-of-1.pfw", killed, Tracer(1, start=40).train(at=41))
    report = imported("trace-0-of-1.pfw").report()
    assert (report["attempts"], len(report["faults"]), report["state"]) == (2, 1, "finished")


@pytest.mark.parametrize("name", ["t.pfw", "t.pfw.gz"])
def test_a_cut_off_trace_gives_what_it_has_and_is_not_finished(name, capsys):
    save(name, Tracer(1).train(steps=200))
    data = Path(name).read_bytes()
    Path(name).write_bytes(data[: len(data) * 3 // 4])
    report = imported(name).report()
    assert (report["state"], report["complete"]) == ("unknown", False)
    assert 280 < totals(report)["BATCH"][0] < 320
    assert "stops before its end" in capsys.readouterr().err


def test_a_trace_that_stops_between_two_lines_is_not_finished():
    Path("t.pfw").write_text("\n".join(["[", *Tracer(1).train().lines[:10], ""]))
    report = imported("t.pfw").report()
    assert (report["state"], totals(report)["BATCH"]) == ("unknown", (2, 4))
    assert (report["complete"], report["events"]["cut_off"]) == (False, 1)


@pytest.mark.parametrize("marks", [True, False])
def test_a_finished_trace_needs_no_closing_bracket(marks, capsys):
    lines = [each for each in Tracer(1).train().lines if marks or '"cat": "dftracer"' not in each]
    Path("t.pfw").write_text("\n".join(["[", *lines, ""]))
    report = imported("t.pfw").report()
    assert (report["state"], report["complete"], capsys.readouterr().err) == ("finished", True, "")


def test_a_trace_with_no_fetch_events_says_that_its_waits_are_unknown():
    tracer = Tracer(1).train()
    tracer.lines = [line for line in tracer.lines if "loop.iter" not in line]
    save("t.pfw", tracer)
    assert any(
        "no fetch events" in each for each in imported("t.pfw").report()["diagnosis"]["notes"]
    )


@pytest.mark.parametrize(
    ("key", "unit", "per_second"),
    [
        ("ts", "seconds", 1),
        ("ts", "milliseconds", 10**3),
        ("time_ns", "seconds", 1),
        ("time_ns", "milliseconds", 10**3),
        ("time_ns", "microseconds", 10**6),
    ],
)
def test_times_in_another_unit_are_named_as_such(key, unit, per_second, capsys):
    line = {"event": "TICK"} if key == "time_ns" else {"name": "a", "pid": 1, "ph": "i"}
    lines = (line | {key: (1_790_000_000 + n) * per_second} for n in range(3))
    Path("t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert any("before 2000" in n for n in imported("t.jsonl").report()["diagnosis"]["notes"])
    assert f"If the times are {unit}" in capsys.readouterr().err


@pytest.mark.parametrize("junk", [b"x\n", b"\n", b"{}\n", b"]\n"])
def test_a_file_of_junk_is_refused_without_reading_it_all(junk, monkeypatch):
    monkeypatch.setattr("stepring.files._import._MOST_JUNK", 100)
    Path("t.pfw").write_bytes(junk * 1000)
    with pytest.raises(ValueError, match="no event in its first 100 lines"):
        imported("t.pfw")


def test_a_log_may_go_on_for_long_between_its_events(monkeypatch):
    monkeypatch.setattr("stepring.files._import._MOST_JUNK", 100)
    lines = [json.dumps({"time_ns": 1_790_000_000 * 10**9 + n, "event": "SEEN"}) for n in (0, 1)]
    Path("t.jsonl").write_text(("\nNCCL INFO" * 1000 + "\n").join(lines))
    assert imported("t.jsonl").report()["events"]["recorded"] == 2


def test_a_file_of_junk_among_traces_leaves_the_record_incomplete(capsys):
    save("in/trace-0-of-2.pfw", Tracer(1).train())
    Path("in/trace-1-of-2.pfw").write_text("Permission denied\n")
    assert not imported("in").report()["complete"]
    assert "trace-1-of-2.pfw has no event" in capsys.readouterr().err


def test_a_trace_reads_the_same_however_it_was_saved_and_if_given_twice():
    lines = Tracer(1).train().lines
    text = "[\r\n" + ",\r\n\r\n".join(lines).replace('"ph"', '"PH"') + "\r\n]\r\n"
    Path("t.json").write_bytes(codecs.BOM_UTF8 + text.encode())
    report = imported("t.json", "t.json").report()
    assert (totals(report), report["state"], report["attempts"]) == (TOTALS, "finished", 1)
    assert report["events"]["doubled"] == sum(count for count, _ in TOTALS.values())


def test_bad_lines_are_named_and_the_rest_is_kept(capsys):
    tracer = Tracer(1).train()
    good = json.loads(tracer.lines[2])
    flaws = [{"dur": -1}, {"ts": "soon"}, {"ph": "C"}, {"args": []}, {"pid": None}, {"ts": 5}]
    flaws.append({"ph": "M", "name": "HH", "args": {"value": tracer.hhash}})
    tracer.lines[2:2] = [json.dumps(good | flaw) for flaw in flaws]
    save("t.pfw", tracer)
    report = imported("t.pfw").report()
    assert (totals(report), report["wall_s"], report["events"]["bad_records"]) == (TOTALS, 22, 7)
    said = capsys.readouterr().err
    assert re.findall(r"t\.pfw:(\d+): ", said) == ["4", "5", "6", "7", "8", "10"]
    assert "Is it in microseconds?" in said


NAMES = [("compute", "compute"), ("checkpoint", "capture"), ("x", "own"), ("x", "PROCESS")]
SPAN = st.tuples(st.sampled_from(NAMES), st.integers(0, 8), st.integers(0, 5))


@settings(max_examples=40)
@given(st.lists(SPAN, min_size=1, max_size=50))
def test_spans_keep_their_times_however_they_overlap(spans):
    tracer = Tracer(1)
    for names, start, length in spans:
        tracer.span(*names, start, start + length)
    save("t.pfw", tracer.end(20))
    found = imported("t.pfw").spans()
    starts = (found["start_ns"] // 10**9 % 100).tolist()
    times = zip(starts, (found["duration_ns"] // 10**9).tolist(), strict=True)
    assert sorted(times) == sorted(span[1:] for span in spans)
    assert set(found["status"]) == {"ok"}


def test_a_run_with_a_kill_keeps_its_spans_and_its_fault_through_export_and_import():
    run = stepring.open_run(shutil.copytree(GOLDEN, "golden"))
    export_file(Path("golden"), "dftracer", "out")
    assert sorted(os.listdir("out")) == ["trace-0-of-2.pfw.gz", "trace-1-of-2.pfw.gz"]
    before, after = run.report(), imported("out").report()
    for old, new in zip(before["spans"], after["spans"], strict=True):
        for key in ("rank", "name", "count", "failed", "aborted"):
            assert new[key] == old[key]
        assert new["total_s"] == pytest.approx(old["total_s"], abs=1e-6 * old["count"])
    for key in ("kind", "rank", "host", "step", "open_spans", "victims", "lost_steps"):
        assert after["faults"][0][key] == before["faults"][0][key]
    assert (after["attempts"], after["state"]) == (before["attempts"], before["state"])
    with pytest.raises(FileExistsError, match="never overwritten"):
        export_file(Path("golden"), "dftracer", "out")


def test_an_export_uses_dftracers_names_and_does_not_end_what_has_not_ended():
    with Script("run", 0) as rank:
        rank.emit(1, "TRAINING_START")
        rank.batches(7, 1, 2, 4)
    export_file(Path("run"), None, "out/")
    first, *lines, last = gzip.decompress(Path("out/trace-0-of-1.pfw.gz").read_bytes()).splitlines()
    batches = [line for line in map(json.loads, lines) if line["cat"] == "compute"]
    assert (first, last) == (b"[", b"]")
    assert [(b["name"], b["dur"], b["args"]["step"]) for b in batches] == [
        ("compute", 1_000_000, 7),
        ("compute", 2_000_000, 8),
    ]
    run = imported("out")
    assert (run.report()["state"], steps_of(run, "BATCH")) == ("unknown", [7, 8])
    assert totals(run.report()) == {"BATCH": (2, 3)}


@pytest.mark.stress
def test_dfanalyzer_finds_our_totals_in_an_export():
    if (program := shutil.which("dfanalyzer")) is None:
        pytest.skip("dfanalyzer, from dftracer-analyzer, is not on the PATH")
    for rank in range(2):
        with Script("run", 0, rank) as script:
            script.emit(0, "TRAINING_START")
            script.emit(0, "EPOCH_START")
            for step in range(5):
                script.span("DATA", 3 * step, 3 * step + 1)
                script.span("BATCH", 3 * step + 1, 3 * step + 3)
            script.emit(15, "EPOCH_END")
            script.emit(15, "TRAINING_END")
            script.end(16)
    export_file(Path("run"), "dftracer", "out")
    here = Path.cwd()
    command = [
        *(program, "analyzer=dftracer", "analyzer/preset=dlio", f"trace_path={here}/out"),
        *("view_types=[proc_name]", "cluster.host=127.0.0.1", "cluster.n_workers=1"),
        *("+cluster.dashboard_address=127.0.0.1:0", f"cluster.local_directory={here}/scratch"),
        f"hydra.run.dir={here}/hydra",
    ]
    env = os.environ | {"USER": "test", "COLUMNS": "200"}
    table = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    rows = re.findall(r"(Compute|Fetch Data) +│ +([\d.]+) [^│]*│ +(\d+)", table)
    assert rows == [("Compute", "10.000", "10"), ("Fetch Data", "5.000", "10")]
