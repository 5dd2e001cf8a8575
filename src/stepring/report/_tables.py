"""A run's tables, as columns that pandas, Polars and Arrow all take."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from stepring.config import unknown_name
from stepring.model.report import Fault, Finding, Fix, Rank, Report, SpanTotal, json_keys, to_json
from stepring.steps import Window

Columns = dict[str, npt.NDArray[Any]]

_LISTS: Mapping[str, tuple[str, type]] = {
    "findings": ("findings", Finding),
    "faults": ("faults", Fault),
    "fixes": ("fixes", Fix),
    "ranks": ("per_rank", Rank),
    "span_totals": ("spans", SpanTotal),
}
_NAMES = ("spans", "steps", *_LISTS, "losses", "readings")
_OF_A_STEP = {"attempt": int, "step": int, "rank": int, "end_ns": int, "step_s": float}


class Reporting(Protocol):
    def __call__(self, on_window: Callable[[Window], None] | None = None) -> Report: ...


def table_of(report: Reporting, name: str) -> Columns:
    """Any but `spans`. An empty one has its columns too."""
    if name == "steps":
        parts: list[Columns] = []
        report(lambda window: parts.append(dict(_steps(window))))
        return _joined(parts)
    if name == "losses":
        whole = report()
        losses = [(kind, s, s / (whole.wall_s or 1)) for kind, s in whole.loss_s.items()]
        return _columns(("kind", "seconds", "share"), losses)
    if name == "readings":
        keys = ("name", "attempt", "first_step", "last_step", "mean", "min", "max", "nonfinite")
        series = report().readings.items()
        return _columns(keys, [(key, *each) for key, one in series for each in one.series])
    if name not in _LISTS:
        raise ValueError(f"a run has no table {name!r}. {unknown_name(str(name), _NAMES)}")
    field, kind = _LISTS[name]
    named, rows = json_keys(kind), to_json(getattr(report(), field))
    return _columns(named, [[row.get(key) for key in named] for row in rows])


def _columns(keys: Sequence[str], rows: Sequence[Sequence[object]]) -> Columns:
    return {key: _column([row[at] for row in rows]) for at, key in enumerate(keys)}


def _column(values: Sequence[object]) -> npt.NDArray[Any]:
    """Numbers with gaps become floats with NaN, as in pandas."""
    kinds = set(map(type, values))
    if kinds in ({bool}, {int}):
        return np.array(values)
    if all(each is None or isinstance(each, int | float) for each in values) and kinds - {
        type(None)
    }:
        return np.array(values, float)
    return np.fromiter(values, object, len(values))


def _steps(window: Window) -> Iterator[tuple[str, npt.NDArray[Any]]]:
    table = window.table
    steps, ranks = len(table.steps), len(table.ranks)
    yield "attempt", np.full(steps * ranks, table.attempt)
    yield "step", table.steps.repeat(ranks)
    yield "rank", np.tile(table.ranks, steps)
    yield "end_ns", table.end_ns.repeat(ranks)
    yield "step_s", table.seconds.sum(axis=0, dtype=float).ravel()
    by_name: Columns = {}
    for phase, seconds in zip(table.phases, table.seconds, strict=True):
        by_name[phase.name] = by_name.get(phase.name, 0.0) + seconds.astype(float).ravel()
    for name, column in by_name.items():
        yield f"{name}_s" if f"{name}_s" not in _OF_A_STEP else f"span_{name}_s", column


def _joined(parts: Sequence[Columns]) -> Columns:
    """A phase that a window lacks took no time in it."""
    kinds = _OF_A_STEP | {key: float for part in parts for key in part if key not in _OF_A_STEP}
    return {
        key: np.concatenate(
            [np.empty(0, kind), *(part.get(key, np.zeros(len(part["step"]))) for part in parts)]
        )
        for key, kind in kinds.items()
    }
