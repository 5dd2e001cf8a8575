"""Writes a run as DFTracer traces, one for each rank."""

import gzip
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from stepring._atomic import new_directory
from stepring._ids import digest
from stepring.files import _trace_lines as trace
from stepring.files._export import Advance, folded_events
from stepring.files._nesting import Slice
from stepring.files._slices import read_slices
from stepring.run import Process, split_uses

_MARKS = {"PROCESS_START": "start", "PROCESS_END": "end"}
_encode = json.JSONEncoder(separators=(",", ":")).encode


def write_dftracer(run_path: str, processes: list[Process], output: str, advance: Advance) -> None:
    """The run's latest use. A rank's file has all its attempts and children, by pid."""
    if output == "-":
        raise ValueError("DFTracer traces are a file for each rank: give -o a directory")
    use = split_uses(processes)[-1]
    pids = {process: pid for pid, process in enumerate(use.processes, 1)}
    by_rank: dict[int, list[Process]] = defaultdict(list)
    for process in use.processes:
        by_rank[process.rank].append(process)
    size = max(by_rank, default=0) + 1
    with new_directory(output) as directory:
        for rank, members in by_rank.items():
            path = os.path.join(directory, f"trace-{rank}-of-{size}.pfw.gz")
            with gzip.open(path, "wt", compresslevel=4, encoding="ascii") as file:
                file.write("[\n")
                for process in members:
                    slices = read_slices(run_path, process, advance)
                    for number, line in enumerate(_lines(process, pids[process], slices), 1):
                        file.write(f'{{"id":{number},{line[1:]}\n')
                file.write("]\n")


def _lines(process: Process, pid: int, slices: Iterable[Slice]) -> Iterator[str]:
    """Each is a JSON object, as yet with no `id`."""
    host = process.host or "unknown"
    hhash = digest(host)[:16]

    def metadata(kind: str, name: str, value: str) -> str:
        args = {"hhash": hhash, "name": name, "value": value}
        line = {"name": kind, "cat": "dftracer", "pid": pid, "tid": pid, "ph": "M", "args": args}
        return _encode(line)

    yield metadata("HH", host, hhash)
    yield metadata("PR", "rank", str(process.rank))
    started = False
    files: set[str] = set()
    for span in slices:
        if trace.CATEGORY in span.attributes and "file" in span.attributes:  # it was imported
            file = str(span.attributes.pop("file"))
            fhash = span.attributes["fhash"] = digest(file)[:16]
            if fhash not in files:
                files.add(fhash)
                yield metadata("FH", file, fhash)
        if not started:
            start = Slice(process.first_ns, process.first_ns, "PROCESS_START", 0, None, None, {})
            start = span if span.name == start.name else start
            start.attributes[trace.PROCESS] = _describe(process)
            yield _line(start, pid, hhash)
            started = True
        if span.name != "PROCESS_START" or span.status is not None:
            yield _line(span, pid, hhash)


def _describe(process: Process) -> str:
    """As text, since DFTracer's `args` are flat."""
    facts = process.facts
    about = {key: text for key, text in facts["about"].items() if not key.startswith(".")}
    about.pop("stepring.clock_offset_ns", None)  # the times have been corrected
    losses = Counter(facts["losses"])
    losses["missing"] += folded_events(process)
    return _encode(
        {
            "resource": about | {"service.instance.id": facts["process"]},
            "child": not process.is_rank,
            "steps_given": facts["steps_given"],
            "losses": {kind: count for kind, count in losses.items() if count},
        }
    )


def _line(span: Slice, pid: int, hhash: str) -> str:
    args = span.attributes | {"hhash": hhash}
    category, name, phase = str(args.pop(trace.CATEGORY, "stepring")), span.name, "X"
    if span.status is not None:
        category, name = trace.CURRENT_NAMES.get(name, (category, name))
    elif name in _MARKS:
        category, name = "dftracer", _MARKS[name]
    else:
        phase = "i"
    if span.step is not None:
        args[trace.STEP] = span.step
        args.setdefault("step", span.step)
    if span.status not in (None, "ok"):
        args[trace.STATUS] = span.status
    if task := span.track >> 32:
        args[trace.TASK] = task
    # Rounding both ends keeps what nested nested, and adds no bias to totals.
    start, end = (span.start_ns + 500) // 1000, (span.end_ns + 500) // 1000
    line = {"name": name, "cat": category, "pid": pid, "tid": span.track & 0xFFFFFFFF or pid}
    return _encode(line | {"ts": start, "dur": end - start, "ph": phase, "args": args})
