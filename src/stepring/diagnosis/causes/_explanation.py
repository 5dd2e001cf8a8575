"""Adds up the clues of a finding's windows, and names the cause that explains most of its cost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from stepring._words import percent
from stepring.diagnosis.causes._cause import Cause, Clue
from stepring.diagnosis.causes._counters import Stretch
from stepring.diagnosis.causes._registry import CAUSES, METRICS
from stepring.run import Samples

Clues = Mapping[Cause, Clue]

_MOST = 0.6
_MOST_WAITING = 32


@dataclass
class Horizon:
    """Up to when all samples have probably been written, and up to when they must have been."""

    likely_ns: int = 0
    ns: int = 0


class Inquiry:
    """A look at the counters, put off until it is needed: their samples come after the steps."""

    def __init__(self, stretch: Stretch, samples: Samples, horizon: Horizon) -> None:
        self._stretch, self._samples, self._horizon = stretch, samples, horizon
        self._found: Clues = {}
        self._stage = -1

    @property
    def ripe(self) -> bool:
        return self._stretch.end_ns <= self._horizon.ns

    def shares(self) -> Clues:
        """Clues for a loss of one second. It looks again only when a horizon has passed."""
        stretch = self._stretch
        if (stage := self.ripe + (stretch.end_ns <= self._horizon.likely_ns)) <= self._stage:
            return self._found
        lost_s = (max if stretch.shared else sum)(stretch.lost_s.values())
        found: dict[Cause, Clue] = {}
        for counters in stretch.read(self._samples, METRICS):
            for cause in CAUSES:
                if (clue := cause.in_counters(counters)) is None or clue.seconds <= 0:
                    continue
                clue = clue._replace(seconds=clue.seconds / lost_s)
                if not stretch.shared:
                    found = _joined(found, {cause: clue})
                elif cause not in found or clue.seconds > found[cause].seconds:
                    found[cause] = clue
        self._found, self._stage = found, stage
        return found


class Verdict(NamedTuple):
    cause: str
    share: float
    words: str
    advice: str
    ends_by_itself: bool


@dataclass(frozen=True)
class Explanation:
    cost_s: float = 0.0
    clues: Clues = field(default_factory=dict)  # whose seconds are of that cost
    waiting: tuple[tuple[Inquiry, float], ...] = ()  # each with its part of the cost

    def __add__(self, other: Explanation) -> Explanation:
        clues, waiting = _joined(self.clues, other.clues), self.waiting + other.waiting
        if len(waiting) > _MOST_WAITING:
            for inquiry, cost_s in waiting:
                if inquiry.ripe:
                    clues = _joined(clues, scaled(inquiry.shares(), cost_s))
            waiting = tuple(each for each in waiting if not each[0].ripe)
        return Explanation(self.cost_s + other.cost_s, clues, waiting)

    @property
    def evident_cause(self) -> str | None:
        """By the rank's own events, which no later sample changes."""
        verdict = Explanation(self.cost_s, self.clues).verdict()
        return verdict.cause if verdict else None

    def verdict(self) -> Verdict | None:
        clues = self.clues
        for inquiry, cost_s in self.waiting:
            clues = _joined(clues, scaled(inquiry.shares(), cost_s))
        left_s = self.cost_s  # two signals can see the same second, which goes to the earlier
        for cause in filter(clues.__contains__, CAUSES):
            clue = clues[cause]
            if (seconds := min(clue.seconds, left_s)) >= _MOST * self.cost_s > 0:
                share = round(seconds / self.cost_s, 2)
                words = f"{percent(share)} of that time went to {cause.words(clue)}."
                return Verdict(cause.name, share, words, cause.advice(clue), cause.ends_by_itself)
            left_s -= seconds
        return None


def scaled(clues: Clues, factor: float) -> Clues:
    return {cause: clue._replace(seconds=clue.seconds * factor) for cause, clue in clues.items()}


def _joined(some: Clues, others: Clues) -> dict[Cause, Clue]:
    joined = dict(some)
    for cause, clue in others.items():
        if (known := joined.get(cause)) is not None:
            less, more = sorted((known, clue), key=lambda each: each.seconds)
            totals = Counter(known.totals)
            totals.update(clue.totals)
            clue = Clue(known.seconds + clue.seconds, totals, {**less.details, **more.details})
        joined[cause] = clue
    return joined
