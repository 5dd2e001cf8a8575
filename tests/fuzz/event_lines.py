"""The input is a file of event lines or of DFTracer's.

It must import the same whether or not its plain lines take the native way, and give a run that can
be reported on, or else be refused with a ValueError.
"""

import contextlib
import gzip
import json
import tempfile
from pathlib import Path
from unittest import mock

import stepring
from stepring import _core
from stepring.files import import_run
from support.jobs import T0
from support.traces import Tracer


def seeds():
    ours = {"process": "0a" * 10, "resource": {"host.name": "a"}, "state": {"child": False}}
    batch = {"step": 3, "span_id": "00f067aa0ba902b7", "thread": 7, "task": 1, "rank": 1}
    events = [
        {"event": "PROCESS_START"} | ours,
        {"event": "BATCH_START", "attributes": {"lr": 0.5, "on": True, "n": [1]}} | batch,
        {"event": "BATCH_END", "status": "failed", "missing_before": 2, "host": "b"} | batch,
        {"event": "gpu", "sample": True, "attributes": {"gpu_index": "0", "m": 1}, "level": "x"},
        {"event": "gpu", "sample": True, "attributes": {"gpu_index": "0", "m": "2"}, "level": "x"},
        {"event": "PROCESS_END", "process": 12, "span_id": None},
    ]
    lines = "\n".join(json.dumps({"time_ns": T0 + n} | each) for n, each in enumerate(events))
    tracer = Tracer(1)
    tracer.add("dftracer", "FH", {"name": "/f", "value": 1 << 63}, ph="M")
    tracer.span("POSIX", "read", 0, 1, fhash=1 << 63)
    tracer.span("stepring", "A", 0, 1, **{"stepring.step": 1, "stepring.status": "open"})
    trace = "\r\n".join(["[", *tracer.train(epochs=1, steps=1).lines, "]"])
    return [lines.encode(), lines.encode("utf-16"), trace.encode(), gzip.compress(trace.encode())]


def outcome(path, run):
    said = []
    try:
        counts = import_run([str(path)], str(run), said.append, lambda _: None)
    except ValueError as error:
        if type(error) is not ValueError:  # a library's, with no cause that a user can act on
            raise
        return said, str(error)
    files = {each.relative_to(run): each.read_bytes() for each in run.rglob("*") if each.is_file()}
    return said, +counts, files


@contextlib.contextmanager
def mending_every_line():
    def take_none(self, block, at, number, *more):
        return at, number

    with (
        mock.patch.object(_core.EventLines, "take", take_none),
        mock.patch.object(_core.TraceLines, "take", take_none),
    ):
        yield


def run(data):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (path := folder / "in.jsonl").write_bytes(data)
        found = outcome(path, folder / "native")
        with mending_every_line():
            assert outcome(path, folder / "mended") == found
        if (folder / "native/journal").exists():
            stepring.open_run(folder / "native").report()
