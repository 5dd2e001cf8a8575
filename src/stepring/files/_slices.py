"""Reads a process's journal as whole spans and single events, for the trace formats."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NotRequired, TypedDict

from stepring import _core
from stepring.files._nesting import OPEN, Slice, Value
from stepring.model import ABORTED
from stepring.run import Process, span_rows

BACKGROUND = "CHECKPOINT_ASYNC"


class _Line(TypedDict):
    time_ns: int
    event: str
    step: int | None
    span_id: str | None
    attributes: dict[str, Value]
    thread: NotRequired[int]
    task: NotRequired[int]
    status: NotRequired[str]


def read_slices(run_path: str, process: Process, advance: Callable[[int], None]) -> Iterator[Slice]:
    """On the run's timeline, and mostly in order of end.

    The lines have threads and attributes. Only the table of spans knows when one was aborted, and
    when the background part of a checkpoint began.
    """
    rows, names = span_rows(run_path, process)
    is_aborted = rows["status"] == ABORTED
    aborted: dict[tuple[str, int], list[tuple[int, int]]] = defaultdict(list)
    for start_ns, duration_ns, step, name, _ in rows[is_aborted].tolist():
        aborted[names[name], start_ns].append((start_ns + duration_ns, step))
    background = rows["name"] == (names.index(BACKGROUND) if BACKGROUND in names else -1)
    background_starts = iter(rows["start_ns"][background & ~is_aborted].tolist())
    del rows

    begun: dict[str, Slice] = {}
    unended: list[Slice] = []
    last_ns = process.last_ns
    for line in _lines(run_path, process.stream, advance):
        time_ns, name, span_id = line["time_ns"] + process.shift_ns, line["event"], line["span_id"]
        last_ns = max(last_ns, time_ns)
        track = line.get("task", 0) << 32 | line.get("thread", 0)
        step, attributes = line["step"], line["attributes"]
        if span_id is None:
            yield Slice(time_ns, time_ns, name, track, step, None, attributes)
        elif name.endswith("_START"):
            if span_id in begun:
                unended.append(begun[span_id])
            name = name.removesuffix("_START")
            begun[span_id] = Slice(time_ns, time_ns, name, track, step, None, attributes)
        else:
            status, span = line.get("status", "ok"), begun.pop(span_id, None)
            if name == f"{BACKGROUND}_END":
                start_ns = time_ns if status == "aborted" else next(background_starts, time_ns)
                span = span or Slice(start_ns, time_ns, BACKGROUND, track, step, None, {})
            if span is None:
                continue
            span.attributes.update(attributes)
            if status == "aborted" and aborted.get((span.name, span.start_ns)):
                unended.append(span)
            elif status != "aborted":
                yield span._replace(end_ns=max(time_ns, span.start_ns), status=status)

    for span in reversed([*unended, *begun.values()]):
        if ends := aborted.get((span.name, span.start_ns)):
            yield span._replace(end_ns=ends.pop(0)[0], status="aborted")
        else:
            yield span._replace(end_ns=last_ns, status=OPEN)
    for (name, start_ns), ends in aborted.items():
        for end_ns, step in ends:
            yield Slice(start_ns, end_ns, name, 0, None if step < 0 else step, "aborted", {})


def _lines(run_path: str, stream: str, advance: Callable[[int], None]) -> Iterator[_Line]:
    feed = _core.LineFeed(run_path, stream)
    while (lines := feed.next()) is not None:
        yield from json.loads(b"[%s]" % lines.rstrip().replace(b"\n", b","))
        advance(lines.count(b"\n"))
