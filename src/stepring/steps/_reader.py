"""Cuts the steps of one attempt into windows, and gives the table of each once."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stepring import _core
from stepring.model import SECOND
from stepring.run import Process
from stepring.steps._table import (
    CHANGES,
    Mask,
    Numbers,
    Operations,
    Phase,
    Records,
    Seconds,
    Signal,
    StepTable,
)

_MARK = np.dtype([(name, "i8") for name in ("key", "step", "end_ns", "epoch", "training")])
_OPERATION = np.dtype(
    [(name, "i8") for name in ("start_ns", "end_ns", "wait_ns")]
    + [(name, "i4") for name in ("place", "step", "name", "phase")]
)
_ATTRIBUTE = np.dtype([("operation", "u4"), ("key", "u2"), ("is_text", "u2"), ("value", "f8")])
_ROLES = {False: 0, True: 1, "described": 2}  # of Vocabulary, in csrc/steps/operations.h
_LEAST_STEPS = 40
_FEWEST_STEPS = 4
_MOST_OPERATIONS = 1 << 21
_MOST_STEPS = 1 << 15
_MOST_CELLS = 1 << 18
_LONGEST_NS = 60 * SECOND


class Windowing(NamedTuple):
    steps: int | None = None  # None, and not by_epoch: automatic
    by_epoch: bool = False
    warmup: int = 3
    grace_s: float = 10.0


class WindowReader:
    """`running` says whether more may yet come from a process."""

    def __init__(
        self,
        run_path: str,
        attempt: int,
        windowing: Windowing,
        signals: Sequence[Signal],
        running: Callable[[Process], bool],
        threads: int = 1,
    ) -> None:
        self.native = _core.StepReader(
            run_path, {each.event: _ROLES[each.overlay] for each in signals}, threads
        )
        self.processes: list[Process] = []  # in the native reader's order
        self._ranks = self._clocks = np.empty(0, np.int64)  # likewise
        self.all_ranks = True
        self._signals = [signal for signal in signals if signal.column]
        self._events = {signal.event for signal in signals}
        self._operations_in_step = 0.0  # of all ranks
        self.count = self.steps = self.spoilt_steps = 0
        self.late: set[int] = set()
        self.dead: set[int] = set()
        self.uneven: set[int] = set()  # ranks that sat out steps, for want of input
        self._attempt = attempt
        self._windowing = windowing
        self._running = running
        self._began_ns: int | None = None  # None during the warm-up
        self._start_ns = 0
        self._step_before = self._training = 0
        self._before: Seconds | None = None
        self._warmup: Seconds | None = None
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
            self.native.add(process.stream)
        self.processes = [*filter(None, known), *added]
        if added:
            self._ranks = np.array([process.rank for process in self.processes])
            self._clocks = np.unique([each.clock for each in self.processes], return_inverse=True)[
                1
            ]
        if self._events:
            self._operations_in_step = sum(map(self._operations_of, self.processes))
        return True

    def follows(self, event: str) -> bool:
        return event in self._events

    def _operations_of(self, process: Process) -> float:
        """In one of its steps."""
        spans = process.facts["spans"]
        if CHANGES not in self._events and self._events.isdisjoint(spans):
            return 0
        counts = {name: sum(by_status) for name, (by_status, _) in spans.items()}
        kept = sum(count for name, count in counts.items() if name in self._events)
        changes = 2 * (sum(counts.values()) - kept) * (CHANGES in self._events)
        return (kept + changes) / max(counts.get("BATCH", 0), 1)

    def phases(self) -> list[Phase]:
        """By number."""
        return [
            Phase(place, number, name, collective)
            for number, (name, place, collective) in enumerate(self.native.phases())
        ]

    def closed(self, now_ns: int, *, more_ranks: bool) -> Iterator[StepTable]:
        """Those that all ranks have ended, or whose grace is over. With `more_ranks`, some are
        still to be seen."""
        running = [self._running(process) for process in self.processes]
        shifts_ns = [process.shift_ns for process in self.processes]
        while True:
            marks, full = self._next_marks()
            if len(marks) and self.native.align(int(marks["key"][-1]), shifts_ns):
                self.uneven |= {
                    process.rank
                    for process, at in zip(self.processes, self.native.positions(), strict=True)
                    if at["sat_out"]
                }
                continue
            if not len(marks) or (any(running) and not full):
                self._open = marks  # and the search has read every rank to its end
                return
            lagging = [count < len(marks) for count in self.native.read(len(marks))]
            awaited = any(map(min, lagging, running)) or (more_ranks and any(running))
            if awaited and now_ns - marks["end_ns"][-1] < self._windowing.grace_s * SECOND:
                self.native.read(1 << 62)  # so that positions are current: it is at most the grace
                self._open, _ = self._next_marks()
                return
            if (table := self._take(marks, consume=True)) is not None:
                self.count += 1
                yield table

    def unfinished(self) -> StepTable | None:
        """The steps so far of the window that `closed` left open."""
        if self._began_ns is None or not len(self._open):
            return None
        return self._take(self._open, consume=False)

    def _next_marks(self) -> tuple[Records, bool]:
        """The next window's steps so far, and whether that is all."""
        windowing = self._windowing
        most = min(max(_MOST_CELLS // len(self.processes), _LEAST_STEPS), _MOST_STEPS)
        if self._operations_in_step:
            most = min(most, max(int(_MOST_OPERATIONS / self._operations_in_step), _FEWEST_STEPS))
        size: int | None = min(windowing.steps, 4 * most) if windowing.steps else None
        if self._began_ns is None and windowing.warmup:
            size = min(windowing.warmup, 4 * most)
        wanted = size or min(_LEAST_STEPS, most)
        while True:
            place = self.native.find_leader(wanted)
            marks = np.frombuffer(self.native.marks(place, wanted), _MARK).copy()
            marks["end_ns"] += self.processes[place].shift_ns
            if len(marks) and marks["training"][0] > self._training:  # it has a warm-up of its own
                self._training, self._began_ns = int(marks["training"][0]), None
                return self._next_marks()
            count = int(np.searchsorted(marks["training"], self._training, "right"))
            if count < len(marks):
                end = self._end_of(marks[:count]) if size is None else None
                return marks[: end or count], True
            if size is None and len(marks) and (end := self._end_of(marks)) is not None:
                return marks[:end], True
            if size is not None or len(marks) < wanted or wanted == most:
                return marks, len(marks) == wanted
            wanted = min(2 * wanted, most)

    def _end_of(self, marks: Records) -> int | None:
        if self._windowing.by_epoch:
            end = int(np.searchsorted(marks["epoch"], marks["epoch"][0], "right"))
            return end if end < len(marks) else None
        # Short at first, for an early word, and longer later, so that a long run has few.
        start_ns = self._start_ns or int(marks["end_ns"][0])
        length_ns = min(max((start_ns - (self._began_ns or start_ns)) // 10, SECOND), _LONGEST_NS)
        end = max(int(np.searchsorted(marks["end_ns"], start_ns + length_ns)) + 1, _LEAST_STEPS)
        return end if end <= len(marks) else None

    def _take(self, marks: Records, *, consume: bool) -> StepTable | None:
        phases = self.phases()
        spent = np.empty((len(phases), len(self.processes), len(marks)), np.float32)
        *gathered, sizes = self.native.gather(marks["key"].tolist(), consume, spent.data)
        operations = self._operations(*gathered)
        before, step_before, start_ns = self._before, self._step_before, self._start_ns
        present = ~np.isnan(spent[0])
        warming_up = self._began_ns is None and self._windowing.warmup > 0
        warmup = self._warmup
        if consume:
            lowest = self._ranks.argmin()
            self._warmup = np.nan_to_num(spent[:, lowest]) if warming_up else None
            self._before = spent[:, :, -1].copy()
            self._step_before, self._start_ns = int(marks["step"][-1]), int(marks["end_ns"][-1])
            self._began_ns = self._began_ns or self._start_ns
            self._name_absent(present, int(marks["key"][-1]))
        if warming_up:
            return None

        places = np.flatnonzero(present.any(axis=1))
        places = places[np.argsort(self._ranks[places])]
        kept = present.any(axis=0)
        if consume:
            self.steps += int(kept.sum())
            self.spoilt_steps += int((~kept).sum())
        if not len(places):
            return None
        has_time = np.logical_or.reduce(spent > 0, axis=(1, 2))
        used = [each for each in sorted(phases) if has_time[each.number]]
        if not used:
            return None
        numbers = [phase.number for phase in used]
        seconds = spent[numbers]
        if not np.array_equal(places, np.arange(len(self.processes))):
            seconds = seconds[:, places]
        if not present[places].all():
            seconds, marks = _fill_in(seconds[:, :, kept]), marks[kept]
        if before is None or before.shape != spent.shape[:2] or np.isnan(before[0, places]).any():
            before = np.median(seconds, axis=2)
        else:
            before = before[numbers][:, places]
        # Only a step that a rank has whole gives operations, so their places and steps are kept.
        rows, shape = operations.rows, (len(marks), len(places))
        if len(rows):
            renumbered = np.zeros(len(self.processes), int)
            renumbered[places] = np.arange(len(places))
            rows["place"] = renumbered[rows["place"]]
            rows["step"] = (kept.cumsum() - 1)[rows["step"]]
            if (np.diff(places) < 0).any():  # some were first seen after higher ranks
                operations = operations.by_place()
        clocks = self._clocks[places]
        if len(places) < len(self.processes):
            clocks = np.unique(clocks, return_inverse=True)[1]
        epochs = marks["epoch"]
        return StepTable(
            attempt=self._attempt,
            index=self.count,
            epoch=int(epochs[0]) - 1 if 0 < epochs[0] == epochs[-1] else None,
            steps=marks["step"],
            start_ns=start_ns or int(marks["end_ns"][0] - seconds[:, 0, 0].sum() * SECOND),
            end_ns=marks["end_ns"],
            ranks=self._ranks[places],
            all_ranks=self.all_ranks,
            whole=self.all_ranks and len(places) == len(self.processes),
            clocks=clocks,
            warmup=0 if self.count else self._windowing.warmup,
            axes={name: each[places] for name, each in self.axes().items()},
            phases=tuple(used),
            seconds=seconds.transpose(0, 2, 1),
            step_before=step_before,
            before=before,
            columns={s.column: operations.column(s, shape) for s in self._signals},
            operations=operations,
            sizes=np.frombuffer(sizes, np.float32)[kept],
            training=self._training,
            warmup_s=None
            if warmup is None
            else np.pad(warmup, ((0, len(phases)), (0, 0)))[numbers],
        )

    def latest(self) -> Operations:
        """Each process's, of its last completed step, as step 0, and since, as step 1.

        One that failed or was aborted has that time as its end, and a `wait_ns` of -1.
        """
        return self._operations(*self.native.latest())

    def _operations(self, rows: bytes, attributes: bytes) -> Operations:
        found = Operations(
            np.frombuffer(rows, _OPERATION).copy(),
            np.frombuffer(attributes, _ATTRIBUTE),
            self.native.texts(),
        )
        if len(found.rows):
            shifts = np.array([process.shift_ns for process in self.processes])[found.rows["place"]]
            found.rows["start_ns"] += shifts
            found.rows["end_ns"] += shifts * (found.rows["end_ns"] > 0)
        return found

    def axes(self) -> dict[str, Numbers]:
        """Each process's coordinates in the job's layout, or -1."""
        layouts = self.native.layouts()
        names = dict.fromkeys(name for layout in layouts for name in layout)
        return {name: np.array([each.get(name, -1) for each in layouts]) for name in names}

    def _name_absent(self, present: Mask, last_key: int) -> None:
        if present[:, -1].all():
            return
        for process, position in zip(self.processes, self.native.positions(), strict=True):
            if position["key"] < last_key and process.rank not in self.uneven:
                (self.late if self._running(process) else self.dead).add(process.rank)


def _fill_in(seconds: Seconds) -> Seconds:
    """A rank that lacks a step is taken to have done as the others did, so it is never blamed."""
    filled: Seconds = np.where(np.isnan(seconds), np.nanmedian(seconds, 1, keepdims=True), seconds)
    return filled
