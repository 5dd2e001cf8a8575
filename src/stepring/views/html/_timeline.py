"""The attempts, and what became of their time, along wall time; and the step that was reached."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple
from xml.etree.ElementTree import Element

from stepring.model import SECOND
from stepring.model.report import BUCKETS, HANG, AttemptTime, Fault
from stepring.views import fault_lines
from stepring.views.html._data import PageData
from stepring.views.html._losses import OTHER_LOSSES, TRAINING, parts_of
from stepring.views.html._markup import chart, cut, legend, note, section, time_series

_MOST_ATTEMPTS_APART = 400
_MOST_FINDINGS_PLACED = 24
_MOST_POINTS = 1024
_LONGEST_FAULT = 120
_OPENING = ("startup", "restart", "reprocessing", "warmup")

Stretch = dict[str, float]  # seconds by part, in an order that is not known


class _Placed(NamedTuple):
    """A finding's part of a loss, and when that was."""

    kind: str
    start: float
    end: float
    seconds: float


def timeline(page: PageData) -> Element | None:
    report, entries = page.report, page.report.timeline
    if not report.wall_s:
        return None
    size = -(-len(entries) // _MOST_ATTEMPTS_APART)
    faults = {fault.attempt: fault for fault in report.faults}
    parts = parts_of(report)
    places = {part.kind: place for place, part in enumerate(parts)}
    attempts = [
        _attempts(page, range(first, min(first + size, len(entries))), faults, places)
        for first in range(0, len(entries), size)
    ]
    key = [(part.look, part.name) for part in parts if part.seconds]
    how = "To scale and in order. Parts that alternated are stacked by their mean shares."
    if size > 1:
        how += f" Each stretch is {size} attempts, with the first fault among them."
    data = {"parts": [{"name": p.name, "look": p.look} for p in parts], "attempts": attempts}
    return section(
        "timeline",
        "When the time was lost",
        legend([*key, *[("fault", "fault")] * bool(faults)]),
        chart("timeline", "Training and losses along wall time", data),
        _progress(page),
        note(how),
    )


def _attempts(
    page: PageData, indexes: range, faults: dict[int, Fault], places: dict[str, int]
) -> dict[str, object]:
    entries = page.report.timeline[indexes.start : indexes.stop]
    if len(entries) == 1:
        name, stretches = f"Attempt {indexes.stop}", [*_stretches(page, indexes.stop)]
    else:
        name, stretches = f"Attempts {indexes.start + 1} to {indexes.stop}", [{}]
        for kind, seconds in (item for entry in entries for item in _time_of(entry).items()):
            stretches[0][kind] = stretches[0].get(kind, 0) + seconds
    marks = (
        (page.elapsed(fault.time_ns), cut(fault_lines(fault, page.report).what, _LONGEST_FAULT))
        for index in indexes
        if (fault := faults.get(index + 1))
    )

    def by_place(stretch: Stretch) -> list[tuple[int, float]]:
        shares = [0.0] * len(places)
        for kind, seconds in stretch.items():
            shares[places[kind if kind in places else OTHER_LOSSES]] += seconds
        return [(place, round(each, 6)) for place, each in enumerate(shares) if each >= 1e-6]

    return {
        "name": name,
        "start": page.elapsed(entries[0].start_ns),
        "stretches": [*filter(None, map(by_place, stretches))],
        "fault": next(marks, None),
    }


def _time_of(entry: AttemptTime) -> Stretch:
    return {TRAINING: entry.net_s, **entry.loss_s}


def _stretches(page: PageData, attempt: int) -> Iterator[Stretch]:
    entry = page.report.timeline[attempt - 1]
    time, buckets = _time_of(entry), entry.buckets_ns
    opening = [{kind: time.pop(kind)} for kind in _OPENING if kind in time]
    closing = [{kind: time.pop(kind)} for kind in (HANG, "detection", "downtime") if kind in time]
    if "other" in time:  # the part of it that follows all work has a known place
        end_ns = entry.start_ns + sum(buckets.values()) - buckets["downtime"]
        hung_ns = sum(
            max(min(each.end_ns, end_ns) - max(each.start_ns, entry.work_end_ns), 0)
            for each in page.report.findings
            if each.type == HANG and each.attempt == attempt
        )
        idle_s = min(max(end_ns - entry.work_end_ns - hung_ns, 0) / SECOND, time["other"])
        time["other"] -= idle_s
        closing.insert(len(closing) - ("downtime" in entry.loss_s), {"other": idle_s})
    start = page.elapsed(entry.start_ns) + sum(sum(each.values()) for each in opening)
    yield from opening
    yield from _work(time, start, [*_placed(page, attempt)])
    yield from closing


def _placed(page: PageData, attempt: int) -> Iterator[_Placed]:
    """The loss of each type, shared between its findings by their costs."""
    findings, loss_s = page.report.findings, page.report.timeline[attempt - 1].loss_s
    columns = page.charts.columns
    first_ns = columns["start_ns"][columns["first"]["attempt"] == attempt][:1]
    costs: Counter[str] = Counter()
    for each in findings:
        costs.update({each.type: each.cost_s * (each.attempt == attempt)})
    for each in findings[:_MOST_FINDINGS_PLACED]:
        if each.attempt == attempt and each.cost_s > 0 and each.type not in (*BUCKETS, HANG):
            seconds = loss_s.get(each.type, 0) * each.cost_s / costs[each.type]
            start, end = page.elapsed(each.start_ns), page.elapsed(each.end_ns)
            if each.type != "stall" and (each.start_ns <= first_ns).any():
                start = 0  # its loss takes in the warm-up steps, which no finding has
            yield _Placed(each.type, start, end, seconds)


def _work(time: Stretch, start: float, placed: list[_Placed]) -> Iterator[Stretch]:
    """Cuts the time of work where findings begin and end. What has no place is spread evenly."""
    end, placed = start + sum(time.values()), [each for each in placed if each.seconds]
    cuts = {min(max(at, start), end) for each in placed for at in (each.start, each.end)}
    bounds = [*pairwise(sorted({start, end, *cuts}))]
    room, time = [b - a for a, b in bounds], dict(time)
    stretches: list[Stretch] = [{} for _ in bounds]

    def put(kind: str, seconds: float, indexes: list[int]) -> None:
        share = min(seconds / max(sum(room[i] for i in indexes), 1e-12), 1)
        for i in indexes:
            taken = room[i] * share
            stretches[i][kind] = stretches[i].get(kind, 0) + taken
            room[i] -= taken
            time[kind] -= taken

    for each in sorted(placed, key=lambda each: each.end - each.start):
        inside = [i for i, (a, b) in enumerate(bounds) if each.start < b and a < each.end]
        put(each.kind, each.seconds, inside)
    for kind in time:
        put(kind, time[kind], [*range(len(bounds))])
    yield from stretches


def _progress(page: PageData) -> list[Element]:
    columns = page.charts.columns
    stride = -(-len(columns) // _MOST_POINTS)
    attempts = columns["last"]["attempt"].tolist()
    points: list[tuple[float, float] | None] = []
    for index, (attempt, step) in enumerate(columns["last"].tolist()):
        begins = index > 0 and attempts[index - 1] != attempt
        if begins or index % stride == 0 or attempts[index + 1 : index + 2] != [attempt]:
            points += [None] * begins + [(page.elapsed(columns["end_ns"][index]), step)]
    if not points:
        return []
    return time_series("The step reached along wall time", "step", {"step": points})
