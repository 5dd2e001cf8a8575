"""Lays the spans and single events of one name beside the steps in which time was lost."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stepring.diagnosis.detectors import Loss
from stepring.model import SECOND
from stepring.steps import CHECKPOINT, VALIDATION, Mask, Numbers, Operations, Values, Window, middle


class Timed(NamedTuple):
    """Some of a table's operations."""

    operations: Operations
    chosen: Numbers
    steps: Numbers
    places: Numbers
    seconds: Values

    def where(self, mask: Mask) -> Timed:
        operations, chosen, steps, places, seconds = self
        return Timed(operations, chosen[mask], steps[mask], places[mask], seconds[mask])

    def grid(self, shape: tuple[int, int], values: Values | None = None) -> Values:
        """Their seconds, or `values`, by step and rank."""
        grid = np.zeros(shape)
        np.add.at(grid, (self.steps, self.places), self.seconds if values is None else values)
        return grid


def timed(operations: Operations, name: str, start_ns: int, end_ns: int | None = None) -> Timed:
    """Those called `name`, from `start_ns` on. With `end_ns`, one that is open lasts until then.

    Where a rank's spans overlap, the time counts once.
    """
    chosen = np.flatnonzero(operations.named(name))
    rows = operations.rows[chosen]
    order = np.lexsort((rows["start_ns"], rows["place"]))
    chosen, rows = chosen[order], rows[order]
    ends_ns = rows["end_ns"]
    if end_ns is not None:
        ends_ns = np.minimum(np.where(ends_ns > 0, ends_ns, end_ns), end_ns)
    starts = np.maximum(rows["start_ns"] - start_ns, 0) / SECOND
    ends = np.maximum((ends_ns - start_ns) / SECOND, starts)
    apart = rows["place"] * ends.max(initial=0)
    reached = np.maximum.accumulate(ends + apart)
    seconds = reached - np.maximum(starts + apart, np.append(0, reached[:-1]))
    return Timed(operations, chosen, rows["step"].astype(int), rows["place"].astype(int), seconds)


def in_window(window: Window, name: str) -> Timed:
    """By the window's steps, so that what follows the last synchronisation is one step past it."""
    operations = window.table.operations
    found = timed(operations, name, int(operations.rows["start_ns"].min(initial=1 << 62)))
    phases = found.operations.rows["phase"][found.chosen]
    carried = np.isin(phases, [each.number for each in window.phases[: window.carried]])
    found = found._replace(steps=found.steps + carried)
    return found.where(~np.isin(phases, (CHECKPOINT, VALIDATION)))


@dataclass(frozen=True)
class Events:
    """What a cause is shown. The first of `parts` may be what the window before left over."""

    parts: tuple[Timed, ...]
    shape: tuple[int, int]
    loss: Loss
    earlier: Usual | None  # what the loss is measured against, if that is the job's past

    def explained_s(self) -> float:
        """The culprits' time in these spans beyond the usual, up to what each step lost."""
        grid, loss = self._grid(), self.loss
        if loss.against == "peers":
            usual = middle(grid.astype(np.float32)).astype(float)
        elif self.earlier is not None:
            usual = np.full(len(grid), self.earlier.seconds)
        else:
            usual = np.full(len(grid), float(np.median(self._at_culprits(grid, everywhere=True))))
        excess = self._at_culprits(grid) - loss.others_s - usual
        if self.earlier is not None:  # a mean, which the steps with none must pay for too
            return max(float(np.minimum(excess, loss.by_step)[loss.by_step != 0].sum()), 0)
        return float(np.clip(excess, 0, loss.by_step).sum())

    def marked_s(self) -> float:
        """What was lost in the steps in which the culprit had one, less the share of chance."""
        marks, loss = self._grid(count=True) > 0, self.loss
        if self.earlier is not None:
            chance = self.earlier.share
        elif loss.against == "peers":
            others = np.ones_like(marks)
            others[loss.by_step > 0, loss.places[loss.by_step > 0]] = False
            chance = float(marks[others].mean())
        else:
            calm = self._at_culprits(marks, everywhere=True)[loss.by_step <= 0]
            chance = float(calm.mean()) if len(calm) else 1
        marked = self._at_culprits(marks) > 0
        return max(float(loss.by_step[marked].sum()), 0) * (1 - chance)

    def numbers(self, key: str) -> Values:
        """An attribute of the culprits' own, with NaN where it is absent."""
        return np.concatenate([each.operations.values(key)[each.chosen] for each in self._own()])

    def texts(self, key: str) -> list[str]:
        return [
            each.operations.texts[number] if number >= 0 else ""
            for each in self._own()
            for number in each.operations.text_numbers(key)[each.chosen].tolist()
        ]

    def seconds(self) -> Values:
        return np.concatenate([each.seconds for each in self._own()])

    def _own(self) -> list[Timed]:
        """Where all ranks lost a step, those of the one that had most."""
        loss = self.loss
        most = (self._grid() + 1e-9 * self._grid(count=True)).argmax(axis=1)
        places = np.where(loss.by_step > 0, np.where(loss.places < 0, most, loss.places), -1)
        return [each.where(each.places == places[each.steps]) for each in self.parts]

    def _grid(self, *, count: bool = False) -> Values:
        grids = [p.grid(self.shape, np.ones(len(p.steps)) if count else None) for p in self.parts]
        return sum(grids[1:], grids[0])

    def _at_culprits(self, grid: Values | Mask, *, everywhere: bool = False) -> Values:
        places = self.loss.places
        if everywhere:
            places = np.full_like(places, places[self.loss.by_step.argmax()])
        own = grid[np.arange(len(grid)), places]
        return np.where(places < 0, grid.max(axis=1), own).astype(float)


class Usual(NamedTuple):
    """Of one name's events in some steps."""

    seconds: float  # in a step, on the rank that had most
    share: float  # of the steps that had any
