"""What the reader chooses, a range of steps and some ranks, and the data that those draw on."""

from xml.etree.ElementTree import Element

import numpy as np

from stepring._words import ranges
from stepring.report import Charts, Measure, RankSeries
from stepring.views.html._data import PageData, packed
from stepring.views.html._markup import chart, cut, note, script_data, section, tag

_LONGEST_MEASURE = 48
_UNNAMED = {"phase": "other phases", "collective": "other collectives", "late": "Late by"}
_MEANINGS = {
    "BATCH": "BATCH is the part of a batch that is in no other phase. ",
    "BETWEEN": "BETWEEN is time in no span. ",
}
_BUTTONS = (
    *(("in", "+", "Zoom in"), ("out", "\N{MINUS SIGN}", "Zoom out")),
    *(("earlier", "←", "Earlier"), ("later", "→", "Later"), ("whole", "Whole run", "Whole run")),
)


def measure_name(measure: Measure) -> str:
    return cut(measure.name, _LONGEST_MEASURE) or _UNNAMED[measure.kind]


def run_data(page: PageData) -> Element:
    """`RUN`, in view.js."""
    charts = page.charts
    columns, counts = charts.columns, charts.counts
    data = {
        "wall": page.report.wall_s or 0,
        "attempts": page.report.attempts,
        "ranks": len(charts.ranks),
        "edges": charts.edges.tolist(),
        **{end: columns[end].tolist() for end in ("first", "last")},
        **{end: [*map(page.elapsed, columns[f"{end}_ns"])] for end in ("start", "end")},
        "mean": packed(columns["total_s"] / counts),
        "measures": [{"kind": each.kind, "name": measure_name(each)} for each in charts.measures],
        "median": packed(charts.median_s / counts),
        "listed": _by_rank(charts, charts.listed),
        "followed": _by_rank(charts, charts.followed),
    }
    return script_data(data, id="run")


def _by_rank(charts: Charts, series: RankSeries) -> dict[str, object]:
    counts = np.diff(series.edges)
    return {
        "ranks": series.ranks.tolist(),
        "edges": np.searchsorted(charts.edges, series.edges).tolist(),
        "present": packed(series.steps / counts),
        "mean": packed(series.total_s / counts),
    }


def zoom_controls(page: PageData) -> list[Element]:
    if not page.report.wall_s:
        return []

    def field(name: str, words: str, label: str) -> Element:
        return tag("label", words, tag("input", name=name, type="number", aria_label=label))

    typed = []
    for name, words in (("from", "From step"), ("to", "to step")) * bool(page.charts.steps):
        fields = [field(name, words, words.capitalize())]
        if page.report.attempts > 1:
            fields.append(
                field(f"{name}-attempt", "of attempt", f"{words.capitalize()} of attempt")
            )
        typed.append(tag("span", fields))
    buttons = (
        tag("button", text, name=name, type="button", aria_label=label, title=label)
        for name, text, label in _BUTTONS
    )
    keys = (
        "Drag across a chart to zoom them all. On a chart, the arrow keys read it, Shift with them"
        " selects, Enter zooms to that, + and \N{MINUS SIGN} zoom, and 0 shows the whole run."
    )
    form = tag(
        "form",
        typed,
        tag("button", "Zoom") if typed else None,
        tag("span", buttons),
        tag("p", id="range", role="status"),
        tag("p.unseen", id="spoken", role="status"),
        id="zoom",
        aria_label="Zoom",
        hidden="",
    )
    return [form, tag("p", keys, id="keys", hidden="")]


def comparison(page: PageData) -> Element | None:
    charts, coverage = page.charts, page.report.diagnosis
    if not charts.steps:
        return None
    many = len(charts.ranks) > 1
    picker = tag(
        "form",
        tag("label", "Ranks", tag("input", id="picked", placeholder="0, 4-6", autocomplete="off")),
        tag("button", "Compare"),
        tag("span.bad", id="pick-problem", role="alert"),
        id="pick",
        **({} if many else {"hidden": ""}),
    )
    how = "Pick ranks here, in the heat map or under Ranks. Each row has its own median. "
    how *= len(charts.ranks) > 2
    how += "".join(_MEANINGS.get(each.name, "") for each in charts.measures if each.kind == "phase")
    if charts.work:
        how += "COMM is all waiting in collectives, and is left out of the other phases. "
    if any(each.kind == "collective" for each in charts.measures):
        how += "A collective counts for as long as it blocked the host, even if another did too. "
    if absent := sorted({*coverage.late_ranks, *coverage.dead_ranks}):
        how += f"Steps missing from ranks {cut(ranges(absent))} count as the others' median."
    found = section(
        "compare",
        "Compare ranks" if many else "Phases",
        picker,
        tag("p.note", id="compared", role="status"),
        tag("div.scroll", tag("table", id="comparison"), tabindex=0),
        tag("label", "Along the steps", tag("select", id="measure")),
        chart("ranks", "One phase or collective of the picked ranks, along the steps", {}),
        note(how) if how else None,
    )
    found.set("hidden", "")
    return found
