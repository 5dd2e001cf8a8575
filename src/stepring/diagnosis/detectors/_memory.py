"""Finds memory that keeps growing, and says when it will reach the limit.

It goes by floors, the least memory in each stretch of time, which what comes and goes never lifts.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stepring.diagnosis.detectors._detector import Detector, Present, Scope, Subject
from stepring.model import SECOND
from stepring.run import Process, Samples, Tally
from stepring.steps import Values, Window

MEMORY = Scope(
    "memory",
    {
        "growth_gb": "By how much the memory of a host's ranks has steadily grown, up to now",
        "growth_s": "Over how long",
        "growth_time_share": "That time's share of the attempt's training",
        "growth_mb_per_step": "The growth in a step",
        "limit_gb": "The memory limit that they share",
        "free_gb": "What is left under it",
        "left_s": "The time until none is left",
        "limit_step": "The step at which none is left",
    },
    in_window=False,
)

_USED, _FREE, _LIMIT = _NAMES = ("rank_memory_used", "rank_memory_free", "rank_memory_limit")
_LEAST = Tally._fields.index("least")
_FINENESS = 16  # a stretch is at most this many times shorter than its age, or a sample long
_PARTS = 6  # memory must have grown in each
_LEAST_GB = 0.008
_FULL = 0.01  # of the limit is free
_MOST_MARKS = 256
_LONGEST_REST_NS = 10 * SECOND


class _Growth(NamedTuple):
    first: int  # of the stretches
    gb_per_s: float
    by_rank: Values


class _Floors:
    """Of one host's ranks. Old stretches are joined, so a month takes a few hundred."""

    def __init__(self, ranks: list[int], start_ns: int) -> None:
        self.ranks = ranks
        self.until_ns = start_ns
        self.starts = np.empty(0, np.int64)
        self.used = np.empty((0, len(ranks)))  # by stretch and rank
        self.room: tuple[float, float] | None = None  # the latest GB free, and their limit

    def extend(self, samples: Samples, process: Process, end_ns: int) -> None:
        edges, interval_ns = [end_ns], samples.interval_ns
        while (edge := edges[-1] - max((end_ns - edges[-1]) // _FINENESS, interval_ns)) > (
            self.until_ns + interval_ns // 2
        ):
            edges.append(edge)
        edges = [self.until_ns, *reversed(edges)]
        self.until_ns = end_ns
        least = np.full((len(_NAMES), len(edges) - 1, len(self.ranks)), np.inf)
        devices = samples.of_host(process, edges, _NAMES)
        for place, rank in enumerate(self.ranks):
            for name, packed in devices[rank].packed.items() if rank in devices else ():
                tallies = np.frombuffer(packed).reshape(-1, len(Tally._fields))
                least[_NAMES.index(name), :, place] = tallies[:, _LEAST]
        used, free, limit = least
        for at in np.flatnonzero(np.isfinite(free).any(axis=1))[-1:]:
            self.room = float(free[at].min()), float(limit[at, free[at].argmin()])
        # At the limit the kernel takes pages back, so that even a leak seems to stop.
        seen = np.isfinite(used).any(axis=1) & ~(free < _FULL * limit).any(axis=1)
        starts = np.concatenate([self.starts, np.array(edges[:-1])[seen]])
        used = np.concatenate([self.used, used[seen]])
        kept: list[int] = []
        times = [*starts.tolist(), end_ns]
        for index in range(len(starts)):
            ends_ns = times[index + 1]
            if not kept or (ends_ns - times[kept[-1]]) * _FINENESS > end_ns - ends_ns:
                kept.append(index)
        if kept:
            self.starts, self.used = starts[kept], np.minimum.reduceat(used, kept)

    def growth(self) -> _Growth | None:
        """The longest that goes on until now: over all the time, its last half, and so on."""
        sampled = np.isfinite(self.used).any(axis=0)
        whole = np.flatnonzero(np.isfinite(self.used[:, sampled]).all(axis=1))
        used = np.where(sampled, self.used[whole], 0)
        total = used.sum(axis=1)
        if len(whole) <= _PARTS or total[-1] - total.min() < _LEAST_GB:
            return None
        times = (self.starts[whole] - self.starts[whole[-1]]) / SECOND
        first, length_s = 0, -times[0]
        while len(times) - first > _PARTS:
            if points := _steady_rise(times, total, first):
                rate = _rate(times, total, points[1], points[-2])  # the latest may be no floor
                return _Growth(int(whole[first]), rate, used[points[-1]] - used[points[0]])
            length_s *= 0.7
            first = max(int(np.searchsorted(times, -length_s)), first + 1)
        return None


def _rate(times: Values, total: Values, first: int, last: int) -> float:
    return float((total[last] - total[first]) / (times[last] - times[first]))


def _steady_rise(times: Values, total: Values, first: int) -> list[int] | None:
    """The lowest stretch of each part from `first` on, and the latest, if they lie near a line."""
    cuts = np.searchsorted(times, np.linspace(times[first], 0, _PARTS + 1)[:-1] - 1e-6).tolist()
    cuts.append(len(times) - 1)
    if len(set(cuts)) < len(cuts):
        cuts = np.linspace(first, len(times) - 1, _PARTS + 1).round().astype(int).tolist()
    points = [low + int(total[low:high].argmin()) for low, high in pairwise(cuts)] + cuts[-1:]
    rises = np.diff(total[points])
    rates, grown = rises / np.diff(times[points]), rises.sum()
    early, late = (_rate(times, total, *ends) for ends in pairwise(points[:: _PARTS // 2]))
    steady = (
        grown >= _LEAST_GB
        and rates.min() > np.median(rates) / 3 > 0  # it neither paused nor fell
        and rises.max() < grown / 2  # no one jump made it
        # It is not levelling off, of which a short stretch shows less.
        and late > early * (1 - 0.25 * times[first] / times[0])
        # It is not on its way back to where it has been, as a sawtooth is.
        and total[-1] - total[: points[0] + 1].max() > grown / 2
    )
    return points if steady else None


class MemoryGrowth(Detector):
    scopes = (MEMORY,)

    def __init__(self) -> None:
        self._marks: list[tuple[int, int]] = []  # times, and the steps that ended then
        self._hosts: dict[str | None, _Floors] = {}
        self._looked_ns = 0
        self._subjects: dict[str | None, Subject] = {}

    def detect(self, window: Window) -> Sequence[Subject]:
        table = window.table
        self._marks = self._marks or [(table.start_ns, table.step_before)]
        if len(self._marks) == _MOST_MARKS:
            del self._marks[1 : _MOST_MARKS // 2 : 2]
        self._marks.append((int(table.end_ns[-1]), int(table.steps[-1])))
        return ()

    def watch(self, present: Present) -> Iterator[Subject]:
        processes = present.attempt.ranks.values()
        ends = [
            (end_ns + each.shift_ns, step)
            for each in processes
            if (end_ns := each.facts["latest_batch_ns"]) and (step := each.facts["latest_step"])
        ]
        if self._marks and ends:
            end_ns, step = min(ends)
            rest_ns = min(max((end_ns - self._marks[0][0]) // 8, SECOND), _LONGEST_REST_NS)
            if end_ns > self._looked_ns + rest_ns * present.attempt.running:
                self._looked_ns = end_ns
                by_host = defaultdict(list)
                for rank, process in sorted(present.attempt.ranks.items()):
                    by_host[process.host].append(rank)
                for host, ranks in by_host.items():
                    if host not in self._hosts or self._hosts[host].ranks != ranks:
                        self._hosts[host] = _Floors(ranks, self._marks[0][0])
                    if end_ns > self._hosts[host].until_ns:
                        process = present.attempt.ranks[ranks[0]]
                        self._hosts[host].extend(present.samples, process, end_ns)
                        self._judge(host, step)
        if self._subjects:  # the job ends when any host is full
            yield min(self._subjects.values(), key=lambda each: each.metrics["left_s"])

    def _judge(self, host: str | None, step: int) -> None:
        floors, before = self._hosts[host], self._subjects.pop(host, None)
        if floors.room is None or (growth := floors.growth()) is None:
            return
        start_ns, end_ns = int(floors.starts[growth.first]), floors.until_ns
        marks = [each for each in self._marks if each[0] < end_ns] + [(end_ns, step)]
        times, steps = np.array(marks).T
        first_step = float(np.interp(start_ns - end_ns, times - end_ns, steps))
        growth_s, (free_gb, limit_gb) = (end_ns - start_ns) / SECOND, floors.room
        if (steps_per_s := (step - first_step) / growth_s) <= 0:
            return
        left_s = free_gb / growth.gb_per_s
        metrics = {
            "growth_gb": float(growth.by_rank.sum()),
            "growth_s": growth_s,
            "growth_time_share": (end_ns - start_ns) / (end_ns - self._marks[0][0]),
            "growth_mb_per_step": 1000 * growth.gb_per_s / steps_per_s,
            "limit_gb": limit_gb,
            "free_gb": free_gb,
            "left_s": left_s,
            "limit_step": float(round(step + left_s * steps_per_s)),
        }
        ranks = np.array(floors.ranks)[growth.by_rank >= growth.by_rank.max() / 4].tolist()
        self._subjects[host] = Subject(
            MEMORY,
            metrics,
            (before.steps[0] if before else round(first_step) + 1, step),  # which names a finding
            before.start_ns if before else start_ns,
            end_ns,
            rank=ranks[0] if len(ranks) == 1 else None,
            ranks=ranks,
            step=step,
        )
