"""What the GPUs, links and hosts showed: along wall time, and in tables."""

from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import numpy.typing as npt

from stepring._words import counted, duration
from stepring.model import POWER, SECOND, is_link_error
from stepring.model.report import RankUsage, Reading
from stepring.run import Folded, Samples, Tally
from stepring.views import (
    BUSY,
    GPU_HEADINGS,
    TEMPERATURE,
    THROTTLED,
    device_sentences,
    figure,
    gpu_cells,
    gpu_name,
    notable_gpus,
)
from stepring.views.html._data import PageData
from stepring.views.html._markup import Child, cut, note, section, sentence, table, tag, time_series

_MOST_POINTS = 240
_MOST_LINES = 4
_MOST_ROWS = 1024
_LONGEST_CELL = 48

Levels = npt.NDArray[np.float64]  # NaN in a gap


class _Chart(NamedTuple):
    title: str
    unit: str
    names: tuple[str, ...]
    scale: float = 1
    only_if_any: bool = False


_CHARTS = (
    _Chart("GPU utilisation", "%", BUSY),
    _Chart("GPU power", "W", POWER),
    _Chart("GPU temperature", "°C", TEMPERATURE),
    _Chart("GPU time throttled", "%", THROTTLED, 100, only_if_any=True),
)
_CPU = _Chart("CPU of each rank", "%", ("rank_cpu_utilization",))


def device_charts(page: PageData) -> Element | None:
    report, samples = page.report, page.samples
    if samples is None or not (report.devices or report.links or report.rank_usage):
        return None
    errors = tuple(filter(is_link_error, samples.metrics))
    charts = [*_CHARTS, _Chart("Link errors", "per s", errors, only_if_any=True), _CPU]
    wall_s = report.wall_s or 0.0
    start_ns, wall_ns = report.timeline[0].start_ns, round(wall_s * SECOND)
    count = min(max(wall_ns // samples.interval_ns, 1), _MOST_POINTS)
    edges = [start_ns + wall_ns * index // count for index in range(count + 1)]
    devices = samples.fold(page.processes, edges, [name for each in charts for name in each.names])
    if own := {gpu.gpu_uuid for gpu in report.devices if gpu.ranks}:
        devices = [each for each in devices if each.kind != "gpu" or each.key in own]

    middles = [round((index + 0.5) * wall_s / count, 3) for index in range(count)]
    parts: list[Child] = []
    for chart in charts:
        lines = dict(_lines(samples, devices, chart))
        if lines and (not chart.only_if_any or any((each > 0).any() for each in lines.values())):
            points = {name: _points(middles, levels) for name, levels in lines.items()}
            drawn = time_series(chart.title, chart.unit, points)
            parts += [tag("h3", chart.title), drawn]
    how = f"A point is the mean of {duration(wall_s / count)}, at any zoom. A break has no samples."
    return section("device-charts", "Devices over time", parts, note(how)) if parts else None


def _lines(samples: Samples, devices: list[Folded], chart: _Chart) -> Iterator[tuple[str, Levels]]:
    found = []
    for device in devices:
        if names := [name for name in chart.names if name in device.packed]:
            each = np.array([_levels(device, name, samples.metrics[name].kind) for name in names])
            if not (gaps := np.isnan(each).all(axis=0)).all():
                found.append((_name(device), np.where(gaps, np.nan, np.nansum(each, axis=0))))
    if len(dict(found)) == len(found) <= _MOST_LINES:
        yield from ((name, levels * chart.scale) for name, levels in found)
        return
    levels = np.array([each for _, each in found]) * chart.scale
    with np.errstate(invalid="ignore"):
        mean = np.nansum(levels, axis=0) / (~np.isnan(levels)).sum(axis=0)
    yield f"mean of {len(found):,}", mean
    yield "highest", np.fmax.reduce(levels)
    yield "lowest", np.fmin.reduce(levels)


def _levels(device: Folded, name: str, kind: str) -> Levels:
    """`Tally.level` of each stretch at once: there may be a million."""
    columns = np.frombuffer(device.packed[name], [(field, "f8") for field in Tally._fields])
    with np.errstate(invalid="ignore"):
        levels: Levels = columns["amount"] / columns["covered_s"]
    sampled = (columns["samples"] > 0) & (kind != "counter")
    np.divide(columns["sum"], columns["samples"], out=levels, where=sampled)
    return levels


def _name(device: Folded) -> str:
    labels = device.labels
    if device.kind == "gpu":
        return gpu_name(labels.get("hostname"), labels.get("gpu_index"))
    if device.kind == "rank":
        return f"rank {labels.get('rank')}"
    return f"{labels.get('hostname')} {labels.get('device')}:{labels.get('port')}"


def _points(middles: list[float], levels: Levels) -> list[tuple[float, float] | None]:
    pairs = zip(middles, levels.tolist(), strict=True)
    return [(at, float(f"{level:.4g}")) if np.isfinite(level) else None for at, level in pairs]


def device_tables(page: PageData) -> Element | None:
    report = page.report
    gpus, usage = notable_gpus(report, _MOST_ROWS), report.rank_usage[:_MOST_ROWS]
    parts: list[Child] = [tag("p", sentence(each)) for each in device_sentences(report)]
    if gpus:
        cells = ([cut(cell, _LONGEST_CELL) for cell in gpu_cells(gpu)] for gpu in gpus)
        parts.append(table(GPU_HEADINGS, cells, words=2))
    if usage:
        headings = ("Rank", "Host", "CPU", "Top memory", "Read", "Written")
        parts.append(table(headings, map(_usage_cells, usage), words=2))
    if more := len(report.devices) + len(report.rank_usage) - len(gpus) - len(usage):
        parts.append(note(f"The page has no room for {counted(more, 'more row')}."))
    return section("devices", "Devices", parts) if parts else None


def _usage_cells(row: RankUsage) -> list[str]:
    return [
        str(row.rank),
        cut(row.hostname, _LONGEST_CELL),
        figure(row, _CPU.names, "avg", "{:,.0f}%"),
        figure(row, ("rank_memory_used",), "max", "{:,.2f} GB"),
        *(_megabytes(row.metrics.get(f"rank_{way}_bytes")) for way in ("read", "write")),
    ]


def _megabytes(counter: Reading | None) -> str:
    return "-" if counter is None else f"{(counter.total or 0) / 1e6:,.1f} MB"
