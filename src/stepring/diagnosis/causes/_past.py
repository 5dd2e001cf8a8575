"""Remembers steps in which all was well, to set later ones against."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from stepring.diagnosis.causes._events import Names, Timed, Usual
from stepring.model import SECOND
from stepring.steps import Window

_LEAST_STEPS = 16
_CALM = 1.05  # of the best mean step
_ENOUGH_NS = 10 * SECOND


class Past(NamedTuple):
    start_ns: int
    end_ns: int
    steps: int
    best_s: float
    events: Mapping[Names, Usual]

    @property
    def step_s(self) -> float:
        return (self.end_ns - self.start_ns) / SECOND / self.steps


def remembered(past: Past | None, window: Window, events: Mapping[Names, Timed]) -> Past | None:
    """The latest calm window, or the calm steps with which the attempt began."""
    table, at = window.table, np.flatnonzero(window.ordinary)
    means = window.step_s[at].cumsum(dtype=float) / np.arange(1, len(at) + 1)
    enough = len(at) >= _LEAST_STEPS
    if past is None and not enough:
        return None
    best_s = float(means[_LEAST_STEPS - 1]) if past is None else past.best_s
    best_s = min(best_s, float(means[-1])) if enough else best_s
    if not len(calm := at[means <= _CALM * best_s]):
        return past
    throughout = calm[-1] == at[-1]
    count = len(table.steps) if throughout else int(calm[-1]) + 1
    if (first_odd := int(window.ordinary.argmin())) >= _LEAST_STEPS:  # a stall or a checkpoint
        count = min(count, first_odd)
    end_ns = int(table.end_ns[count - 1])
    goes_on = past and past.end_ns == table.start_ns and best_s * _CALM >= past.best_s
    if past and goes_on and past.end_ns - past.start_ns < _ENOUGH_NS:
        return past._replace(end_ns=end_ns, steps=past.steps + count, best_s=best_s)
    if past and not (enough and throughout):
        return past
    usual = {}
    for names, found in events.items():
        shape = len(table.steps) + 1, len(table.ranks)
        steps = at[at < count]
        seconds, counts = found.grid(shape), found.grid(shape, np.ones(len(found.steps)))
        usual[names] = Usual(seconds[steps].max(axis=1).mean(), counts[steps].any(axis=1).mean())
    return Past(table.start_ns, end_ns, count, best_s, usual)
