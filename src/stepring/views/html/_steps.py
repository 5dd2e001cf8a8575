"""The charts that run along the steps: their time, and which ranks were late."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from stepring._words import counted, duration
from stepring.model.report import HANG
from stepring.report import Charts, Table
from stepring.views.html._data import PageData
from stepring.views.html._markup import chart, cut, legend, note, section

# From the bottom of the stack. Each has a colour of its own.
_KNOWN_PHASES = (
    *("DATA", "FORWARD", "BACKWARD", "OPTIMIZER", "BATCH"),
    *("VALIDATION", "CHECKPOINT", "BETWEEN"),
)
_MOST_OWN_PHASES = 4
_MOST_RANKS_NAMED = 8
_LEAST_PHASE_SHARE = 0.005  # of some column's step
_LATE_SHARES = (0.02, 0.05, 0.1, 0.2, 0.5, 1.0)  # of a typical step, at which each shade begins


def typical_step_s(charts: Charts) -> float:
    return float(np.median(charts.columns["total_s"] / charts.columns["steps"]))


def step_time(page: PageData) -> Element | None:
    charts = page.charts
    if not charts.steps:
        return None
    columns = charts.columns
    phases = list(_phases(charts))
    data = {
        "axis": _axis(charts),
        "total": _rounded(columns["total_s"]),
        "worst": _rounded(columns["worst_s"]),
        "worstAt": columns["worst"][["attempt", "step"]].tolist(),
        "phases": [
            {"name": name, "look": look, "total": _rounded(seconds)}
            for name, look, seconds in phases
        ],
    }
    key = [(look, name) for name, look, _ in phases]
    key += [("other", "the rest"), ("worst", "worst step")]
    if columns["first"]["attempt"][0] != columns["last"]["attempt"][-1]:
        key.append(("restarted", "restart"))
    return section(
        "steps",
        "Step time",
        legend(key),
        chart("steps", "The time of each step, stacked by phase", data),
        note(
            "Split by the median rank's phases. Warm-up steps are left out, and a triangle marks a"
            " step that is off the scale."
        ),
    )


def _phases(charts: Charts) -> Iterator[tuple[str, str, Table]]:
    """The name, look and seconds by column of those that are large enough to be seen."""
    columns = charts.columns
    seconds, least = columns["phase_s"].T, _LEAST_PHASE_SHARE * columns["total_s"]
    seen = {name: seconds[i] for name, i in charts.phases.items() if (seconds[i] > least).any()}
    for name in _KNOWN_PHASES:
        if name in seen:
            yield name, f"phase-{name.lower()}", seen.pop(name)
    for index, name in enumerate(sorted(seen, key=lambda n: -seen[n].sum())[:_MOST_OWN_PHASES]):
        yield cut(name), f"own{index + 1}", seen[name]


def lateness(page: PageData) -> Element | None:
    charts = page.charts
    if not charts.steps or len(page.report.ranks) < 2:
        return None
    step_s, size = typical_step_s(charts), charts.ranks_per_row
    rows = [
        {
            "ranks": [index * size, min((index + 1) * size - 1, charts.highest_rank)],
            "steps": cells["steps"].tolist(),
            "total": _rounded(cells["total_s"]),
            "worst": _rounded(cells["worst_s"]),
            "worstRank": cells["worst"].tolist(),
        }
        for index, cells in enumerate(charts.cells.T)
        if cells["steps"].any()
    ]
    shades = [step_s * share for share in _LATE_SHARES]
    labels = ["on time", *(f"{share:.0%}" for share in _LATE_SHARES)]
    labels[-1] += f" of a step ({duration(step_s)}) or more"
    key = [(f"late{shade}", label) for shade, label in enumerate(labels)]
    key.append(("spike", "longest single delays"))
    how = "How long after the median rank each rank reached the synchronisation, on average."
    if charts.work:
        how = "How much longer each rank worked than the healthy ranks of its stage, on average."
    if size > 1:
        how += f" A row is {counted(size, 'rank')}, and counts the latest of them in each step."
    # Where a row is many ranks, it takes a label to tell which of them cost the time.
    named = [
        {"rank": each.rank, "attempt": each.attempt, "steps": each.steps}
        | {"label": f"rank {each.rank}" + " hung" * (each.type == HANG)}
        for each in page.report.findings
        if each.rank is not None and (each.type == HANG or (size > 1 and each.cost_s > 0))
    ][:_MOST_RANKS_NAMED]
    data = {"axis": _axis(charts), "rows": rows, "shades": shades, "named": named}
    return section(
        "lateness",
        "Who was late",
        legend(key),
        chart("lateness", "A heat map of lateness, by rank and step", data),
        note(how),
    )


def _axis(charts: Charts) -> dict[str, list[int] | list[tuple[int, int]]]:
    columns = charts.columns
    return {
        "steps": columns["steps"].tolist(),
        **{end: columns[end][["attempt", "step"]].tolist() for end in ("first", "last")},
    }


def _rounded(seconds: Table) -> list[float]:
    return [float(f"{each:.4g}") for each in np.nan_to_num(seconds).tolist()]
