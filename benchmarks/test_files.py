"""`stepring import` and `export`, from file to file, against `json.loads` of each line alone.

Each is the whole command, less the interpreter's start.
"""

import contextlib
import gzip
import io
import itertools
import json
import random
import shutil
from pathlib import Path

import pytest

import stepring
from benchmarks.gates import Gate, Work
from stepring import _core
from stepring.cli._files import export_file, import_files

RANKS = 2
STEPS = 50_000
SPANS = 5 * RANKS * STEPS
T0 = 1_790_000_000 * 10**9
# The trace formats must be 20 times as fast as their Python versions at 1ce1746, where a span cost
# this many times json.loads of its line in a DFTracer trace.
IN_PYTHON = {"to Perfetto": 7.8, "to DFTracer": 5.1, "from DFTracer": 10.3, "from DLIO": 10.2}


def write_run(path, steps):
    jitter = random.Random(0)
    phases = [
        f"{n}_{edge}" for n in ("FORWARD", "BACKWARD", "OPTIMIZER") for edge in ("START", "END")
    ]
    for rank in range(RANKS):
        about = {"service.instance.id": f"{rank + 1:020x}", "host.name": "node"}
        journal, now = _core.Appender(str(path), f"{rank + 1:020x}", about, 1 << 40), T0
        journal.describe(rank=rank)
        journal.add(now, "PROCESS_START", None, {}, 4711)
        for _ in range(steps):
            for name in ("DATA_START", "DATA_END", "BATCH_START", *phases, "BATCH_END"):
                now += jitter.randrange(900_000, 1_100_000)
                journal.add(now, name, None, {}, 4711)
        journal.add(now, "PROCESS_END", None, {}, 4711)
        journal.commit()


def write_dlio_trace(path, spans):
    """Mostly file calls, with 64-bit hashes, and a new file for every 20 of them."""
    numbers, ids, now = random.Random(0), itertools.count(), T0 // 1000
    hhash = numbers.getrandbits(64)

    def add(name, category, args, **more):
        line = {"id": next(ids), "name": name, "cat": category, "pid": 1028567, "tid": 1028567}
        line |= more | {"args": {"hhash": hhash} | args}
        print(json.dumps(line, separators=(",", ":")), file=file)

    with gzip.open(path, "wt", compresslevel=1) as file:
        for step in range(spans // 20):
            began, fhash = now, numbers.getrandbits(64)
            add("FH", "dftracer", {"name": f"/data/train/img_{step}.hdf5", "value": fhash}, ph="M")
            for _ in range(18):
                size, now = numbers.randrange(1 << 16), now + numbers.randrange(20, 60)
                args = {"p_idx": step, "fd": 16, "fhash": fhash, "ret": size, "count": size}
                args |= {"offset": numbers.randrange(1 << 24), "level": 11}
                add("pread", "POSIX", args, ts=now, dur=numbers.randrange(20), ph="X")
            args = {"level": 4, "p_idx": 1, "step": str(step)}
            add("TorchFramework.compute", "ai_framework", args, ts=now + 20, dur=5000, ph="X")
            add("loop.iter", "data_loader", args, ts=began, dur=now + 20 - began, ph="X")
            now += 5020


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    write_run(folder / "run", STEPS)
    export_file(folder / "run", "jsonl", str(folder / "lines.jsonl"))
    export_file(folder / "run", "dftracer", str(folder / "traces"))
    write_dlio_trace(folder / "dlio.pfw.gz", SPANS)
    yield folder
    shutil.rmtree(folder)


def parsing(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        lines = list(itertools.islice(file, 10, 20_010))

    def loop(_):
        for line in lines:
            json.loads(line)

    return Work("json.loads", loop, len(lines))


def importing(path, events):
    def loop(_):
        shutil.rmtree("imported", ignore_errors=True)
        with contextlib.redirect_stdout(io.StringIO()) as said:
            import_files([str(path)], "imported")
        assert said.getvalue().startswith(f"Imported {events:,} events. ")

    return loop


def imported_spans():
    return sum(row["count"] for row in stepring.open_run("imported").report()["spans"])


def as_fast_as_asked(row, trace):
    return Gate(parsing(trace), IN_PYTHON[row] / 20)


def test_import_of_event_lines(given, measure):
    path, events = given / "lines.jsonl", 2 * (SPANS + RANKS)
    measure(Work("import, an event line", importing(path, events), events), Gate(parsing(path), 1))
    assert imported_spans() == SPANS


def test_import_of_the_shortest_event_lines_out_of_order(measure):
    lines = [
        json.dumps({"time_ns": T0 + n * 10**6, "event": f"BATCH_{edge}", "rank": rank})
        for rank in range(8)
        for n, edge in enumerate(("START", "END") * 30_000)
    ]
    random.Random(0).shuffle(lines)
    (path := Path("short.jsonl")).write_text("\n".join(lines))

    def loop(_):
        shutil.rmtree("imported", ignore_errors=True)
        with contextlib.redirect_stdout(io.StringIO()):
            import_files([str(path)], "imported")

    measure(Work("import, a short line, shuffled", loop, len(lines)), Gate(parsing(path), 1))
    assert imported_spans() == len(lines) // 2


def test_import_of_our_own_traces(given, measure):
    work = Work("import, a DFTracer span", importing(given / "traces", 2 * (SPANS + RANKS)), SPANS)
    measure(work, as_fast_as_asked("from DFTracer", given / "traces/trace-0-of-2.pfw.gz"))
    assert imported_spans() == SPANS


def test_import_of_a_trace_of_file_calls(given, measure):
    path = given / "dlio.pfw.gz"
    work = Work("import, a DLIO span", importing(path, 2 * SPANS + 1), SPANS)
    measure(work, as_fast_as_asked("from DLIO", path))
    assert imported_spans() == SPANS


def test_export_to_dftracer(given, measure):
    def loop(_):
        shutil.rmtree("out", ignore_errors=True)
        export_file(given / "run", "dftracer", "out")

    gate = as_fast_as_asked("to DFTracer", given / "traces/trace-0-of-2.pfw.gz")
    measure(Work("export, a DFTracer span", loop, SPANS), gate)
    importing("out", 2 * (SPANS + RANKS))(1)
    assert imported_spans() == SPANS


def test_export_to_perfetto(given, measure):
    from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

    def loop(_):
        export_file(given / "run", "perfetto", "out.pftrace")

    gate = as_fast_as_asked("to Perfetto", given / "traces/trace-0-of-2.pfw.gz")
    measure(Work("export, a Perfetto span", loop, SPANS), gate)
    packets = Trace.FromString(Path("out.pftrace").read_bytes()).packet
    steps = sum(len(each.track_event.debug_annotations) == 1 for each in packets)
    assert steps >= SPANS
