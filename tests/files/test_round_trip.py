"""`stepring export --format` and `stepring import`."""

import codecs
import gzip
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stepring
from stepring.cli._files import export_file, import_files
from support.processes import json_lines, run_stepring
from support.samples import restarted_job

ROOT = Path(__file__).parents[2]
SECOND = 10**9


def line(at, event, **more):
    return json.dumps({"time_ns": (1_700_000_000 + at) * SECOND, "event": event, **more})


def batches(first, *bounds):
    for step, (start, end) in enumerate(zip(bounds, bounds[1:], strict=False), first):  # noqa: RUF007
        yield from (line(start, "BATCH_START", step=step), line(end, "BATCH_END"))


EXAMPLE = [
    *(line(0, "PROCESS_START"), *batches(0, 5, 13, 16, 19, 22, 25)),
    *(line(30, "PROCESS_START"), *batches(2, 35, 43, 46, 49), line(49, "PROCESS_END")),
]


def imported(content):
    directory = Path(tempfile.mkdtemp(dir="."))
    data = content if isinstance(content, bytes) else "\n".join(content).encode()
    (directory / "in.jsonl").write_bytes(data)
    import_files([str(directory / "in.jsonl")], str(directory / "run"))
    return stepring.open_run(directory / "run")


def through_lines(run):
    export_file(Path(run.path), "jsonl", "out.jsonl")
    return imported(Path("out.jsonl").read_bytes())


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("time_ns", "Time_NS").encode(),
    ],
)
def test_the_worked_example_imports_however_it_was_saved(save):
    report = imported(save("\n".join(EXAMPLE))).report()
    assert (report["goodput"], report["attempts"], report["complete"]) == (15 / 49, 2, True)
    assert report["metrics"]["training_lost_step_count"] == 3


def test_late_and_doubled_lines_are_counted_and_change_no_time():
    report = imported([*EXAMPLE[11:], *EXAMPLE[:11], EXAMPLE[3], line(1, "LOST_END")]).report()
    assert report["time_s"] == imported(EXAMPLE).report()["time_s"]
    assert report["events"].items() >= {"doubled": 1, "out_of_order": 3, "unpaired": 1}.items()


def test_a_bad_record_is_named_and_the_rest_is_kept_and_no_run_is_overwritten():
    bad = ["epoch 1 done", '{"time_ns": 1, "ev', line(1, "E", step=-1), '{"event": "E"}']
    Path("in.jsonl").write_text("\n".join([*EXAMPLE[:2], *bad, "{" + " " * 2**21, *EXAMPLE[2:]]))
    result = run_stepring("import", "in.jsonl", "-o", "run")
    assert re.findall(r"in\.jsonl:(\d+): ", result.stderr) == list("34567")
    report = stepring.open_run("run").report()
    assert (report["goodput"], report["events"]["bad_records"]) == (15 / 49, 4)
    assert "incomplete" in run_stepring("report", "run").stdout
    assert "never overwritten" in run_stepring("import", "in.jsonl", "-o", "run", code=1).stderr
    assert stepring.open_run("run").report() == report


def test_a_time_in_the_wrong_unit_is_a_bad_record(capsys):
    report = imported([*EXAMPLE, '{"time_ns": 1700000001, "event": "E"}']).report()
    assert (report["wall_s"], report["events"]["bad_records"]) == (49, 1)
    assert f"in.jsonl:{len(EXAMPLE) + 1}: " in capsys.readouterr().err


def test_a_file_with_no_event_leaves_no_run():
    Path("in.jsonl").write_bytes(b"\x00\xff")
    with pytest.raises(ValueError, match="no event"):
        import_files(["in.jsonl"], "run")
    assert os.listdir() == ["in.jsonl"]


def test_a_real_run_with_a_kill_gives_the_same_report_after_export_and_import():
    run = stepring.open_run(shutil.copytree(ROOT / "tests/golden/v1/run", "golden"))
    run_stepring("export", "golden", "--format", "jsonl", "-o", "all.jsonl")
    run_stepring("import", "all.jsonl", "-o", "copy")
    assert stepring.open_run("copy").report() == run.report()
    twice = imported(Path("all.jsonl").read_bytes() * 2).report()
    assert (twice["spans"], twice["events"]["doubled"]) == (run.report()["spans"], 110)


def test_devices_and_energy_are_the_same_after_export_and_import():
    restarted_job("run")
    run = stepring.open_run("run")
    assert run.report()["energy"]["lost_j"] > 0
    assert through_lines(through_lines(run)).report() == run.report()
    twice = imported(Path("out.jsonl").read_bytes() * 2).report()
    assert twice["devices"] == run.report()["devices"]


def test_samples_need_no_definition_and_their_numbers_may_be_text():
    restarted_job("run")
    export_file(Path("run"), None, "out.jsonl")
    text = Path("out.jsonl").read_text()
    for edited in (
        re.sub(r'.*"event": "METRIC"(?!.*"resource").*', "", text),
        re.sub(r'("nvidia_\w+": )([\d.]+)', r'\1"\2"', text),
    ):
        assert edited != text
        assert imported(edited.encode()).report() == stepring.open_run("run").report()


def test_a_reader_that_knows_nothing_of_samples_takes_them_for_a_childs_events():
    restarted_job("job")
    lines = json_lines(run_stepring("export", "job", "-o", "-").stdout)
    events = json_lines(run_stepring("export", "job", "-o", "-", "--no-samples").stdout)
    assert [each for each in lines if not each.pop("sample", False)] == events != lines
    report, expected = imported(map(json.dumps, lines)).report(), stepring.open_run("job").report()
    for fault in expected["faults"]:
        fault.update(cause=None, advice=None)  # which only samples show
    for key in ("state", "ranks", "attempts", "faults", "time_s", "spans", "findings", "complete"):
        assert report[key] == expected[key], key


def test_files_are_utf_8_in_any_locale():
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    # Any file that is opened in the locale's encoding is an error, though its text be ASCII.
    plain |= {"PYTHONWARNDEFAULTENCODING": "1", "PYTHONWARNINGS": "error::EncodingWarning"}
    name = "\u00e9t\u00e9 \u5b66"
    text = "\n".join([line(0, "N_START"), line(1, "N_END")]).replace("N_", f"{name}_")
    Path("in.jsonl").write_bytes(text.encode())
    run_stepring("import", "in.jsonl", "-o", "run", env=plain)
    run_stepring("export", "run", "-o", "traces/", env=plain)
    import_files(["traces"], "copy")
    assert [row["name"] for row in stepring.open_run("copy").report()["spans"]] == [name]
    shown = run_stepring("report", "run", "--html", "run.html", env=plain).stdout
    assert ascii(name)[1:-1] in shown
    assert name.encode() in Path("run.html").read_bytes()


EVENTS = [
    f"{n}_{edge}" for n in ("BATCH", "DATA", "CHECKPOINT", "OWN") for edge in ("START", "END")
]
EVENTS += ["PROCESS_START", "PROCESS_END", "PROCESS_LOST", "EXCEPTION_DETECTED", "VALIDATION_START"]
ANY_LINE = st.tuples(st.sampled_from(EVENTS), st.integers(0, 1), st.none() | st.integers(0, 4))


@settings(max_examples=60)
@given(st.lists(ANY_LINE, min_size=1, max_size=40))
def test_any_job_gives_the_same_report_after_export_and_import(lines):
    run = imported([line(at, name, rank=r, step=step) for at, (name, r, step) in enumerate(lines)])
    assert through_lines(run).report() == run.report()


def test_the_manuals_query_runs_on_the_parquet_export():
    run = imported(EXAMPLE)
    run_stepring("export", run.path, "-o", "spans.parquet")
    (query,) = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/formats.md").read_text(), re.DOTALL)
    assert duckdb.sql(query).fetchall() == [(0, 0, 1, 8.0), (0, 2, 2, 8.0), (0, 1, 1, 3.0)]
    starts = duckdb.sql("select start_ns from 'spans.parquet'").fetchnumpy()["start_ns"]
    assert starts.tolist() == run.spans()["start_ns"].tolist()


def test_an_export_to_a_link_fills_the_file_that_it_names():
    Path("kept.jsonl").write_text("earlier")
    Path("latest.jsonl").symlink_to("kept.jsonl")
    export_file(Path(imported(EXAMPLE).path), "jsonl", "latest.jsonl")
    assert Path("latest.jsonl").is_symlink()
    assert len(Path("kept.jsonl").read_text().splitlines()) == len(EXAMPLE)
