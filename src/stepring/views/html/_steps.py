"""The charts that run along the steps: their time, which ranks were late, and what was logged."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from stepring._words import counted, duration
from stepring.model.report import HANG, Logged, Stretch
from stepring.report import Table
from stepring.views.html._data import PageData, encoded, packed
from stepring.views.html._markup import Child, chart, cut, legend, note, section, table, tag
from stepring.views.html._view import measure_name

# From the bottom of the stack. Each has a colour of its own.
_KNOWN_PHASES = (
    *("DATA", "FORWARD", "BACKWARD", "OPTIMIZER", "BATCH"),
    *("VALIDATION", "CHECKPOINT", "BETWEEN", "COMM"),
)
_MOST_OWN_PHASES = 4
_MOST_RANKS_NAMED = 8
_STEPS_APART = 160  # so few have a bar each, even on a phone
_MOST_READINGS, _MOST_READINGS_DRAWN = 64, 4
_LEAST_PHASE_SHARE = 0.005  # of some column's step
_LATE_SHARES = (0.02, 0.05, 0.1, 0.2, 0.5, 1.0)  # of a typical step, at which each shade begins
_RATES = {"tokens_per_s": "Tokens a second", "samples_per_s": "Samples a second"}


def step_time(page: PageData) -> Element | None:
    charts = page.charts
    if not charts.steps:
        return None
    columns, counts = charts.columns, charts.counts
    layers = list(_layers(page))
    data = {
        "worst": packed(columns["worst_s"]),
        "worstAt": columns["worst"].tolist(),
        "layers": [
            {"name": name, "look": look, "mean": packed(seconds / counts)}
            for name, look, seconds in layers
        ],
    }
    key = [(look, name) for name, look, _ in layers]
    if charts.steps > _STEPS_APART:
        key.append(("worst", "worst step"))
    if columns["first"]["attempt"][0] != columns["last"]["attempt"][-1]:
        key.append(("restarted", "restart"))
    how = "The median rank's phases, and its wait for others. " * (len(charts.ranks) > 1)
    if charts.work:
        how += "COMM is the rest of its time in collectives: transfers, and a pipeline's bubble. "
    return section(
        "steps",
        "Step time",
        legend(key),
        chart("steps", "The time of each step, stacked by phase", data),
        note(how, "Warm-up steps are left out, and a triangle is off the scale."),
    )


def _layers(page: PageData) -> Iterator[tuple[str, str, Table]]:
    """The name, look and seconds by column of those that are large enough to be seen."""
    charts, named = page.charts, {each.phase for each in page.report.findings}
    columns = charts.columns
    rest_s, least = columns["total_s"] - columns["wait_s"], _LEAST_PHASE_SHARE * columns["total_s"]
    seen = {
        measure.name: (measure_name(measure), seconds)
        for measure, seconds in zip(charts.measures, charts.phase_s, strict=True)
        if measure.name and (seconds > least).any()
    }
    looks = {name: f"phase-{name.lower()}" for name in _KNOWN_PHASES if name in seen}
    own = sorted(seen.keys() - looks, key=lambda name: (name not in named, -seen[name][1].sum()))
    looks |= {name: f"own{index}" for index, name in enumerate(own[:_MOST_OWN_PHASES], 1)}
    for name, look in looks.items():
        label, seconds = seen[name]
        rest_s = rest_s - seconds
        yield label, look, seconds
    if (rest_s > 2 * least).any():
        yield "other phases", "other", rest_s
    if (columns["wait_s"] > least).any():
        yield "waiting for other ranks", "straggler", columns["wait_s"]


def lateness(page: PageData) -> Element | None:
    charts = page.charts
    if len(charts.ranks) < 2:
        return None
    step_s, size, cells = charts.typical_step_s, charts.ranks_per_row, charts.cells
    rows = np.split(charts.ranks, range(size, len(charts.ranks), size))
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
    data = {
        "rows": [row[[0, -1]].tolist() for row in rows],
        "present": packed(cells["steps"] / charts.counts),
        "late": packed(cells["total_s"] / charts.counts),
        "worst": packed(cells["worst_s"]),
        "who": encoded(cells["worst"].astype("<u4")) if size > 1 else "",
        "shades": [step_s * share for share in _LATE_SHARES],
        "named": named,
    }
    description = "A heat map of lateness. Up and down choose a rank, and Enter picks it"
    return section(
        "lateness", "Who was late", legend(key), chart("lateness", description, data), note(how)
    )


def readings(page: PageData) -> Element | None:
    report = page.report
    logged = [(cut(name), each) for name, each in report.readings.items()][:_MOST_READINGS]
    series = [(title, report.throughput.series.get(key, ())) for key, title in _RATES.items()]
    series = [*filter(lambda each: each[1], series)][:1]
    series += [(name, each.series) for name, each in logged if each.series][:_MOST_READINGS_DRAWN]
    parts: list[Child] = [_reading(*each) for each in series if page.charts.steps]
    widest = max((s.last_step - s.first_step + 1 for _, each in series for s in each), default=1)
    if parts and widest > 1:
        parts.append(note(f"A point is the mean of up to {widest:,} steps, at any zoom."))
    if logged:
        headings = ("Reading", "First", "Last", "Least", "Greatest", "NaN or infinite from")
        parts.append(table(headings, ([name, *_logged_cells(each)] for name, each in logged)))
    if len(logged) < len(report.readings):
        parts.append(note(f"The first {len(logged)} of {len(report.readings):,} readings."))
    return section("readings", "Throughput and readings", parts) if parts else None


def _reading(name: str, stretches: Sequence[Stretch]) -> list[Element]:
    rows = [
        [*each[:3], *(None if v is None else float(f"{v:.6g}") for v in each[3:6]), each.nonfinite]
        for each in stretches
    ]
    data = {"name": name, "stretches": rows}
    return [tag("h3", name), chart("reading", f"{name}, along the steps", data)]


def _logged_cells(logged: Logged) -> list[Child]:
    values, step = (logged.first, logged.last, logged.min, logged.max), logged.first_nonfinite_step
    broken = "-" if step is None else tag("b.bad", f"step {step:,}")
    return [*("not finite" if each is None else f"{each:.4g}" for each in values), broken]
