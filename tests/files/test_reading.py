"""How `stepring import` gets through a file: in blocks, natively where it can, and out of core."""

import gzip
import json
import os
import resource
from pathlib import Path

import pytest
from fuzz import dumps, event_lines
from hypothesis import given, settings
from hypothesis import strategies as st

import stepring
from stepring.cli._files import export_file
from stepring.files import import_run
from support.jobs import T0, Script
from support.processes import run_stepring

ODD = [None, True, -1, 0, 7, 2.0, 2.5, 1 << 32, 1 << 63, 10**30, "", "7", "failed", "\u00e9\ud800"]
ODD += ["00f067aa0ba902b7", "PROCESS_END", "M", "i", "FH", "start", [1], {"a": 1}, float("nan")]
EVENT = {"time_ns": T0, "event": "BATCH_START", "attributes": {}}
SPAN = {"id": 1, "name": "compute", "cat": "compute", "pid": 1, "ts": T0 // 1000, "dur": 5}
SPAN |= {"ph": "X", "args": {}}
EVENT_KEYS = ["rank", "process", "step", "span_id", "thread", "task", "status", "missing_before"]
EVENT_KEYS += ["sample", "host", "resource", "state", "Step", "other", "ph", *EVENT]
SPAN_KEYS = ["tid", "TS", "other", "time_ns", *SPAN]
INNER_KEYS = ["", "a", "step", "name", "value", "fhash", "hhash", "hostname"]
INNER_KEYS += ["stepring.step", "stepring.status", "stepring.task"]


def changes(keys):
    return st.dictionaries(st.sampled_from(keys), st.sampled_from(ODD), max_size=2)


def lines_like(plain, keys, inner):
    def line(outer, within):
        return json.dumps(plain | {inner: within} | outer)

    lines = st.lists(st.builds(line, changes(keys), changes(INNER_KEYS)), max_size=20)
    return lines.map(lambda each: "\n".join([json.dumps(plain), *each]).encode())


def imported(data):
    Path("in.jsonl").write_bytes(data)
    said = []
    return import_run(["in.jsonl"], "run", said.append, lambda _: None), said


def ticks(count, **more):
    return [json.dumps({"time_ns": T0 + n, "event": "TICK"} | more) for n in range(count)]


@settings(max_examples=60)
@given(lines_like(EVENT, EVENT_KEYS, "attributes") | lines_like(SPAN, SPAN_KEYS, "args"))
def test_a_line_means_the_same_to_native_code_as_to_python(data):
    event_lines.run(data)


@pytest.mark.parametrize("target", [dumps, event_lines])
def test_the_fuzzers_pass_on_their_seeds(target):
    for seed in target.seeds():
        target.run(seed)


@pytest.mark.parametrize("more", [{}, {"levelName": "info"}, {"thread": 1 << 47, "host": "a"}])
def test_only_the_first_of_many_plain_lines_is_parsed_by_python(more, monkeypatch):
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text: parsed.append(text) or loads(text))
    counts, _ = imported(",\r\n\r\n".join(ticks(100, **more)).encode())
    assert (counts["events"], len(parsed)) == (100, 1)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_keep_their_numbers_wherever_a_block_ends(end):
    lines = ticks(2)
    lines[1:1] = [""] * 100_000 + [" "] + [""] * 100_000  # an end falls on each side of a cut
    counts, said = imported(end.join([*lines, "{"]).encode())
    assert (counts["events"], [each.split(": ")[0] for each in said]) == (2, ["in.jsonl:200004"])


def test_two_objects_on_a_line_or_one_on_two_are_bad_lines():
    a, b, c, d = ticks(4)
    counts, said = imported("\n".join([a, b + c, d.replace(",", ",\n"), ""]).encode())
    assert (counts["events"], counts["bad_records"], len(said)) == (1, 3, 3)


def test_a_line_that_is_too_long_is_named_and_the_next_is_read():
    a, b, c = ticks(3)
    lines = [a, b[:-1] + " " * (1 << 20) + "}", b[:-1] + " " * (5 << 20) + "}", c]
    counts, said = imported("\n".join(lines).encode())
    assert said == [f"in.jsonl:{number}: the line is over 1 MiB" for number in (2, 3)]
    assert counts["events"] == 2


def test_a_gzip_file_with_no_trailer_gives_each_of_its_lines_once():
    counts, said = imported(gzip.compress("\n".join([*ticks(5000), ""]).encode())[:-8])
    assert (counts["events"], counts["doubled"]) == (5000, 0)
    assert said[0].startswith("in.jsonl:5001: the rest of the file is cut off")


def test_more_than_the_sorter_holds_goes_through_tmpdir_or_says_that_there_is_no_room():
    lines = ticks(2500, attributes={"text": "x" * 8000})
    Path("in.jsonl").write_text("\n".join([*reversed(lines), lines[7]]))
    os.mkdir("scratch")
    options = {"env": {"TMPDIR": "scratch"}}
    said = run_stepring("import", "in.jsonl", "-o", "run", **options).stdout
    assert said.startswith("Imported 2,500 events; 1 doubled")
    export_file(Path("run"), None, "out.jsonl")
    times = [json.loads(each)["time_ns"] for each in Path("out.jsonl").read_text().splitlines()]
    assert times == list(range(T0, T0 + 2500))

    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (12 << 20, hard))
    try:
        said = run_stepring("import", "in.jsonl", "-o", "full", code=1, **options).stderr
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert "Point TMPDIR at more space" in said
    assert (os.listdir("scratch"), os.path.exists("full")) == ([], False)


def test_a_trace_spells_its_values_as_json_does_and_they_come_back():
    values = {"a": 1e5, "b": 1e16, "c": 1e-5, "d": -0.0, "e": -(1 << 63), "f": False}
    values |= {"g": '\t\r\x1b\x7f"\\\u00e9\U0001f600'}
    with Script("run", 0) as rank:
        rank.emit(1, "NOTE", **values, h=float("-inf"))
    export_file(Path("run"), None, "out/")
    trace = gzip.decompress(Path("out/trace-0-of-1.pfw.gz").read_bytes())
    values["h"] = "-Infinity"
    assert json.dumps(values, separators=(",", ":"))[:-1].encode() in trace
    import_run(["out/trace-0-of-1.pfw.gz"], "copy", pytest.fail, lambda _: None)
    export_file(Path(stepring.open_run("copy").path), None, "copy.jsonl")
    lines = map(json.loads, Path("copy.jsonl").read_text().splitlines())
    assert [each["attributes"] for each in lines if each["event"] == "NOTE"] == [values]
