"""The attempts and their buckets along wall time, and the step that was reached."""

from collections import Counter
from typing import TypedDict
from xml.etree.ElementTree import Element

from stepring._words import duration, percent
from stepring.model import SECOND
from stepring.model.report import BUCKETS, AttemptTime, Fault
from stepring.views import fault_lines
from stepring.views.html._data import PageData
from stepring.views.html._markup import chart, cut, legend, note, section, tag, time_series

_MOST_ATTEMPTS_APART = 400
_LONGEST_FAULT = 120
_OPENING = ("startup", "restart", "reprocessing", "warmup")
_INTERLEAVED = ("productive", "input", "validation", "checkpoint", "other")

Stretch = dict[str, int]  # nanoseconds by bucket, in an order that is not known


class _Attempts(TypedDict):
    name: str
    start: float
    stretches: list[list[tuple[str, float]]]
    fault: tuple[float, str] | None


def timeline(page: PageData) -> Element | None:
    report, entries = page.report, page.report.timeline
    if not (wall_s := report.wall_s):
        return None
    size = -(-len(entries) // _MOST_ATTEMPTS_APART)
    faults = {fault.attempt: fault for fault in report.faults}
    attempts = [
        _attempts(page, range(first, min(first + size, len(entries))), faults)
        for first in range(0, len(entries), size)
    ]
    key = [
        (bucket, (bucket, tag("b", duration(seconds)), tag("span", percent(seconds / wall_s))))
        for bucket in BUCKETS
        if (seconds := report.time_s[bucket])
    ]
    how = (
        "Widths are to scale and in order. Buckets that alternated are stacked, and their heights"
        " give only their shares."
    )
    if size > 1:
        how += f" Each stretch is {size} attempts, with the first fault among them."
    return section(
        "timeline",
        "Where the time went",
        legend([*key, *[("fault", "fault")] * bool(faults)]),
        chart("timeline", "Attempts along wall time", {"wall": wall_s, "attempts": attempts}),
        _progress(page),
        note(how),
    )


def _attempts(page: PageData, indexes: range, faults: dict[int, Fault]) -> _Attempts:
    entries = page.report.timeline[indexes.start : indexes.stop]
    if len(entries) == 1:
        name, stretches = f"Attempt {indexes.stop}", _stretches(entries[0])
    else:
        name = f"Attempts {indexes.start + 1} to {indexes.stop}"
        stretches = [sum((Counter(entry.buckets_ns) for entry in entries), Counter())]
    marks = (
        (page.elapsed(fault.time_ns), cut(fault_lines(fault).what, _LONGEST_FAULT))
        for index in indexes
        if (fault := faults.get(index + 1))
    )
    return {
        "name": name,
        "start": page.elapsed(entries[0].start_ns),
        "stretches": [
            [(bucket, ns / SECOND) for bucket, ns in stretch.items() if ns > 0]
            for stretch in stretches
            if any(ns > 0 for ns in stretch.values())
        ],
        "fault": next(marks, None),
    }


def _stretches(entry: AttemptTime) -> list[Stretch]:
    time = entry.buckets_ns
    # The part of `other` that follows all work has a known place. A hang is there.
    end_ns = entry.start_ns + sum(time.values()) - time["downtime"]
    idle = min(max(end_ns - entry.work_end_ns, 0), time["other"])
    return [
        *({bucket: time[bucket]} for bucket in _OPENING),
        {bucket: time[bucket] for bucket in _INTERLEAVED} | {"other": time["other"] - idle},
        {"detection": time["detection"]},
        {"other": idle},
        {"downtime": time["downtime"]},
    ]


def _progress(page: PageData) -> list[Element]:
    columns = page.charts.columns
    points: list[tuple[float, float] | None] = []
    before = None
    for first, last in zip(columns["first"].tolist(), columns["last"].tolist(), strict=True):
        for attempt, step, end_ns in dict.fromkeys((first, last)):
            if before not in (None, attempt):
                points.append(None)
            points.append((page.elapsed(end_ns), step))
            before = attempt
    if not points:
        return []
    wall_s = page.report.wall_s or 0.0
    return time_series("The step reached along wall time", "step", wall_s, {"step": points})
