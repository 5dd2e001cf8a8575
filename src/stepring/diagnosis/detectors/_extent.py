"""The steps that a finding has hit, as far as they show where it begins and ends."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stepring.steps import Mask, StepTable

_MOST_STRAYS = 8  # at each end
_SPARSER = 2.5  # strays are so many times further apart than the rest


class Hit(NamedTuple):
    step: int
    start_ns: int
    end_ns: int


class Extent(NamedTuple):
    hits: int = 0
    first: tuple[Hit, ...] = ()
    last: tuple[Hit, ...] = ()  # backwards

    @classmethod
    def of(cls, table: StepTable, where: Mask) -> Extent:
        at = np.flatnonzero(where)
        starts = np.append(table.start_ns, table.end_ns)
        first, last = (
            tuple(Hit(int(table.steps[i]), int(starts[i]), int(table.end_ns[i])) for i in end)
            for end in (at[: _MOST_STRAYS + 1], at[::-1][: _MOST_STRAYS + 1])
        )
        return cls(len(at), first, last)

    def union(self, other: Extent) -> Extent:
        first = sorted({*self.first, *other.first})[: _MOST_STRAYS + 1]
        last = sorted({*self.last, *other.last}, reverse=True)[: _MOST_STRAYS + 1]
        return Extent(self.hits + other.hits, tuple(first), tuple(last))

    def without_strays(self) -> tuple[Hit, Hit]:
        """The first and last hits, but for a few that lie apart, as chance delays do."""
        most = min(_MOST_STRAYS, self.hits // 6)
        inner = self.last[most].step - self.first[most].step
        spacing = _SPARSER * inner / max(self.hits - 2 * most - 1, 1)

        def edge(hits: tuple[Hit, ...]) -> Hit:
            gains = [abs(hits[n].step - hits[0].step) - n * spacing for n in range(most + 1)]
            return hits[gains.index(max(gains))]

        return edge(self.first), edge(self.last)
