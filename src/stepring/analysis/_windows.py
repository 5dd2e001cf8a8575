"""Cuts the steps of one attempt into windows, and gives each once, with all its ranks' times."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt

from stepring import _core
from stepring.analysis._processes import SECOND, Process

if TYPE_CHECKING:
    from stepring.analysis._rules import Windowing

Seconds = npt.NDArray[np.float32]
Numbers = npt.NDArray[np.int64]

# The numbers of csrc/spans/phases.h.
CHECKPOINT, VALIDATION, DATA, BATCH, FORWARD, BACKWARD, OPTIMIZER = 1, 2, 3, 5, 6, 8, 10

_MARK = np.dtype([("key", "i8"), ("step", "i8"), ("end_ns", "i8"), ("epoch", "i8")])
_LEAST_STEPS = 40
_MOST_STEPS = 1 << 15
_MOST_CELLS = 1 << 18
_LONGEST_NS = 60 * SECOND


class Column(NamedTuple):
    """A phase. Sorting puts them in the order in which they come in a step."""

    place: int  # the standard phase that it is, or follows
    number: int
    name: str
    collective: bool


@dataclass(frozen=True)
class Grid:
    """One window. The last axes of its arrays are phase, step and rank, in that order."""

    attempt: int  # from 1
    index: int
    epoch: int | None  # counted from 0 within the attempt; None unless it is all in one
    steps: Numbers
    start_ns: int
    end_ns: Numbers
    ranks: Numbers
    columns: tuple[Column, ...]
    seconds: Seconds
    step_before: int
    before: Seconds  # [phase, rank], of the step before the first

    @property
    def phases(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)


class Windows:
    """`running` says whether more may yet come from a process."""

    def __init__(
        self, run_path: str, attempt: int, windowing: Windowing, running: Callable[[Process], bool]
    ) -> None:
        self.cohort = _core.Cohort(run_path)
        self.processes: list[Process] = []  # in the cohort's order
        self.count = self.steps = self.spoilt_steps = 0
        self.late: set[int] = set()
        self.dead: set[int] = set()
        self._attempt = attempt
        self._windowing = windowing
        self._running = running
        self._began_ns: int | None = None  # None during the warm-up
        self._start_ns = 0
        self._step_before = 0
        self._before: Seconds | None = None
        self._open = np.empty(0, _MARK)

    def follow(self, processes: list[Process]) -> bool:
        """Take the attempt's ranks as they now are. False if they are not those of before."""
        fresh = {process.stream: process for process in processes}
        known = [fresh.pop(each.stream, None) for each in self.processes]
        if any(
            new is None
            or (new.rank, new.correction.offset_ns) != (old.rank, old.correction.offset_ns)
            for new, old in zip(known, self.processes, strict=True)
        ):
            return False
        added = sorted(fresh.values(), key=lambda process: process.rank)
        for process in added:
            self.cohort.add(process.stream)
        self.processes = [*filter(None, known), *added]
        return True

    def columns(self) -> list[Column]:
        """By number."""
        return [
            Column(place, number, name, collective)
            for number, (name, place, collective) in enumerate(self.cohort.columns())
        ]

    def closed(self, now_ns: int, *, more_ranks: bool) -> Iterator[Grid]:
        """Those that all ranks have ended, or whose grace is over. With `more_ranks`, some are
        still to be seen."""
        running = [self._running(process) for process in self.processes]
        while True:
            marks, full = self._next_marks()
            if not len(marks) or (any(running) and not full):
                self._open = marks  # and the search has read every rank to its end
                return
            lagging = [count < len(marks) for count in self.cohort.read(len(marks))]
            awaited = any(map(min, lagging, running)) or (more_ranks and any(running))
            if awaited and now_ns - marks["end_ns"][-1] < self._windowing.grace_s * SECOND:
                self.cohort.read(1 << 62)  # so that positions are current: it is at most the grace
                self._open, _ = self._next_marks()
                return
            grid = self._take(marks, consume=True)
            if grid is not None:
                self.count += 1
                yield grid

    def unfinished(self) -> Grid | None:
        """The steps so far of the window that `closed` left open."""
        if self._began_ns is None or not len(self._open):
            return None
        return self._take(self._open, consume=False)

    def _next_marks(self) -> tuple[npt.NDArray[Any], bool]:
        """The next window's steps so far, and whether that is all."""
        windowing = self._windowing
        most = min(max(_MOST_CELLS // len(self.processes), _LEAST_STEPS), _MOST_STEPS)
        size: int | None = min(windowing.steps, 4 * most) if windowing.steps else None
        if self._began_ns is None and windowing.warmup:
            size = min(windowing.warmup, 4 * most)
        wanted = size or _LEAST_STEPS
        while True:
            place = self.cohort.find_leader(wanted)
            marks = np.frombuffer(self.cohort.marks(place, wanted), _MARK).copy()
            marks["end_ns"] += self.processes[place].shift_ns
            if size is None and len(marks) and (end := self._end_of(marks)) is not None:
                return marks[:end], True
            if size is not None or len(marks) < wanted or wanted == most:
                return marks, len(marks) == wanted
            wanted = min(2 * wanted, most)

    def _end_of(self, marks: npt.NDArray[Any]) -> int | None:
        if self._windowing.by_epoch:
            end = int(np.searchsorted(marks["epoch"], marks["epoch"][0], "right"))
            return end if end < len(marks) else None
        # Short at first, for an early word, and longer later, so that a long run has few.
        start_ns = self._start_ns or int(marks["end_ns"][0])
        length_ns = min(max((start_ns - (self._began_ns or start_ns)) // 10, SECOND), _LONGEST_NS)
        end = max(int(np.searchsorted(marks["end_ns"], start_ns + length_ns)) + 1, _LEAST_STEPS)
        return end if end <= len(marks) else None

    def _take(self, marks: npt.NDArray[Any], *, consume: bool) -> Grid | None:
        columns = self.columns()
        table = np.empty((len(columns), len(self.processes), len(marks)), np.float32)
        self.cohort.gather(marks["key"].tolist(), consume, table)
        before, step_before, start_ns = self._before, self._step_before, self._start_ns
        present = ~np.isnan(table[0])
        warming_up = self._began_ns is None and self._windowing.warmup > 0
        if consume:
            self._before = table[:, :, -1].copy()
            self._step_before, self._start_ns = int(marks["step"][-1]), int(marks["end_ns"][-1])
            self._began_ns = self._began_ns or self._start_ns
            self._name_absent(present, int(marks["key"][-1]))
        if warming_up:
            return None

        places = np.flatnonzero(present.any(axis=1))
        places = places[np.argsort([self.processes[place].rank for place in places])]
        kept = present.any(axis=0)
        if consume:
            self.steps += int(kept.sum())
            self.spoilt_steps += int((~kept).sum())
        if not len(places):
            return None
        used = [each for each in sorted(columns) if (table[each.number] > 0).any()]
        if not used:
            return None
        numbers = [column.number for column in used]
        seconds = table[numbers]
        if not np.array_equal(places, np.arange(len(self.processes))):
            seconds = seconds[:, places]
        if not present[places].all():
            seconds, marks = _fill_in(seconds[:, :, kept]), marks[kept]
        if before is None or before.shape != table.shape[:2] or np.isnan(before[0, places]).any():
            before = np.median(seconds, axis=2)
        else:
            before = before[numbers][:, places]
        epochs = marks["epoch"]
        return Grid(
            attempt=self._attempt,
            index=self.count,
            epoch=int(epochs[0]) - 1 if 0 < epochs[0] == epochs[-1] else None,
            steps=marks["step"],
            start_ns=start_ns or int(marks["end_ns"][0] - seconds[:, 0, 0].sum() * SECOND),
            end_ns=marks["end_ns"],
            ranks=np.array([self.processes[place].rank for place in places]),
            columns=tuple(used),
            seconds=seconds.transpose(0, 2, 1),
            step_before=step_before,
            before=before,
        )

    def _name_absent(self, present: npt.NDArray[np.bool_], last_key: int) -> None:
        if present[:, -1].all():
            return
        for process, position in zip(self.processes, self.cohort.positions(), strict=True):
            if position["key"] < last_key:
                (self.late if self._running(process) else self.dead).add(process.rank)


def _fill_in(seconds: Seconds) -> Seconds:
    """A rank that lacks a step is taken to have done as the others did, so it is never blamed."""
    filled: Seconds = np.where(np.isnan(seconds), np.nanmedian(seconds, 1, keepdims=True), seconds)
    return filled
