"""Lays the spans and single events of a cause beside the steps in which time was lost."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stepring.diagnosis.detectors import Loss
from stepring.model import SECOND
from stepring.steps import CHECKPOINT, VALIDATION, Mask, Numbers, Operations, Values, Window

Names = tuple[str, ...]

_LUMP_S = 0.01  # short pauses are recorded together, once they add up to this
_LONGEST_LUMP_S = 3600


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


def timed(operations: Operations, names: Names, start_ns: int, end_ns: int | None = None) -> Timed:
    """Those with these names, from `start_ns` on. With `end_ns`, one that is open lasts until then.

    Where a rank's spans overlap, the time counts once.
    """
    chosen = np.flatnonzero(np.logical_or.reduce([operations.named(name) for name in names]))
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
    if (single := rows["end_ns"] == rows["start_ns"]).any():
        stated = np.nan_to_num(operations.values("seconds")[chosen]).clip(0, _LONGEST_LUMP_S)
        seconds = np.where(single, stated * (rows["start_ns"] >= start_ns), seconds)
    return Timed(operations, chosen, rows["step"].astype(int), rows["place"].astype(int), seconds)


def in_window(window: Window, names: Names) -> Timed:
    """By the window's steps, so that what follows the last synchronisation is one step past it."""
    operations = window.table.operations
    found = timed(operations, names, int(operations.rows["start_ns"].min(initial=1 << 62)))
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
            usual = self._of_peers(grid)
        elif self.earlier is not None:
            usual = np.full(len(grid), self.earlier.seconds)
        else:
            usual = np.full(len(grid), float(np.median(self._at_culprits(grid, everywhere=True))))
        excess = self._at_culprits(grid) - loss.others_s - usual
        return float(np.minimum(excess, loss.by_step + _LUMP_S)[loss.by_step != 0].sum())

    def marked_s(self) -> float:
        """What was lost in the steps in which the culprit had one, less the share of chance."""
        marks, loss = self._grid(count=True) > 0, self.loss
        if self.earlier is not None:
            chance = self.earlier.share
        elif loss.against == "peers":
            chance = float(self._of_peers(marks.astype(float))[loss.by_step > 0].mean())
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

    def count(self) -> float:
        """An event stands for as many as its `count` says."""
        return float(np.nan_to_num(self.numbers("count"), nan=1).clip(0, 1e9).sum())

    def _of_peers(self, grid: Values) -> Values:
        """The mean of the ranks that were never the culprit or, if all were, of the others."""
        peers = np.ones(grid.shape[1], bool)
        peers[self.loss.places[self.loss.by_step > 0]] = False
        others: Values = (grid.sum(axis=1) - self._at_culprits(grid)) / max(len(peers) - 1, 1)
        return grid[:, peers].mean(axis=1) if peers.any() else others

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
    """Of a cause's events in some steps."""

    seconds: float  # in a step, on the rank that had most
    share: float  # of the steps that had any
