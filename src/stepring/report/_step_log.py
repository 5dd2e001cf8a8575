"""Keeps what the charts need of each window, until the findings say where detail matters."""

import pickle
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from tempfile import SpooledTemporaryFile, gettempdir
from typing import IO, Literal, NamedTuple

import numpy as np

from stepring.model import SECOND
from stepring.steps import COMM, Numbers, ReplayedWindow, Seconds, StepTable, Values, Window, middle

_IN_MEMORY_BYTES = 32 << 20
_MOST_COLLECTIVES = 16


class Measure(NamedTuple):
    """Something on which a rank spends time in a step. With no name, the rest of its kind."""

    kind: Literal["phase", "collective", "late"]
    name: str = ""


LATE = Measure("late")


class Work(NamedTuple):
    """What each rank did, its waits aside, since the ranks last changed."""

    ranks: Numbers
    axes: Mapping[str, Numbers]
    steps: int
    total_s: Values


class Numbering(NamedTuple):
    attempt: int
    steps: Numbers


class Entry(NamedTuple):
    """One window. The last axis is the step."""

    start_ns: Numbers
    end_ns: Numbers
    ranks: Numbers
    step_s: Seconds
    wait_s: Seconds  # the median rank's, for other ranks
    phase_s: list[tuple[Measure, Seconds]]  # the median rank's, but for that wait
    rank_s: list[tuple[Measure, Seconds]]  # by rank
    median_s: list[tuple[Measure, Seconds]]


class StepLog:
    """`add` is an `on_window`. A long run's steps go to unnamed temporary files, until `close`."""

    def __init__(self) -> None:
        self.steps = 0
        self.total_s: dict[Measure, float] = defaultdict(float)
        self.late_s: Counter[int] = Counter()  # has every rank
        self.work: Work | None = None
        self._windows = 0
        self._collectives: set[str] = set()
        self._numberings, self._entries = (
            SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
            for _ in range(2)
        )

    def close(self) -> None:
        self._numberings.close()
        self._entries.close()

    def numberings(self) -> Iterator[Numbering]:
        self._numberings.seek(0)
        return (pickle.load(self._numberings) for _ in range(self._windows))

    def entries(self) -> Iterator[Entry]:
        self._entries.seek(0)
        return (pickle.load(self._entries) for _ in range(self._windows))

    def add(self, window: Window) -> None:
        table, replayed = window.table, isinstance(window, ReplayedWindow)
        # A replay tells work from waiting. Otherwise take the phases as they were recorded.
        source = window if replayed else table
        by_step = [
            (Measure("phase", phase.name), seconds)
            for phase, seconds in zip(source.phases, source.seconds, strict=True)
        ]
        by_step += [*self._blocked(table), (LATE, window.late_s)]
        wait_s, phase_s = _without_the_wait(window)
        entry = Entry(
            start_ns=np.r_[table.start_ns, table.end_ns[:-1]],
            end_ns=table.end_ns,
            ranks=table.ranks,
            step_s=window.step_s,
            wait_s=wait_s,
            phase_s=[(Measure("phase", p.name), phase_s[i]) for i, p in enumerate(window.phases)],
            rank_s=[(measure, seconds.T) for measure, seconds in by_step],
            median_s=[(measure, middle(seconds).copy()) for measure, seconds in by_step],
        )
        _write(self._numberings, Numbering(table.attempt, table.steps))
        _write(self._entries, entry)
        self._windows += 1
        self.steps += len(table.steps)
        for measure, seconds in by_step:
            self.total_s[measure] += float(seconds.sum())
        late_s = window.late_s.sum(axis=0).tolist()
        self.late_s.update(dict(zip(table.ranks.tolist(), late_s, strict=True)))
        if isinstance(window, ReplayedWindow):
            self._add_work(window)

    def _add_work(self, window: ReplayedWindow) -> None:
        table, steps = window.table, int(window.ordinary.sum())
        total_s = window.seconds[window.own][:, window.ordinary].sum(axis=(0, 1), dtype=float)
        if self.work and np.array_equal(self.work.ranks, table.ranks):
            steps, total_s = steps + self.work.steps, total_s + self.work.total_s
        self.work = Work(table.ranks, table.axes, steps, total_s)

    def _blocked(self, table: StepTable) -> Iterator[tuple[Measure, Seconds]]:
        """For how long each kind of collective blocked training, by step and rank."""
        operations, shape = table.operations, (len(table.steps), len(table.ranks))
        if not (is_call := operations.named(COMM)).any():
            return
        ops, groups = (operations.text_numbers(key) for key in ("op", "group"))
        is_call &= ops >= 0
        # A group that is a list of ranks differs from rank to rank, so it is left out of the name.
        groups[~np.isin(groups, [operations.number_of(axis) for axis in table.axes])] = -1
        kinds = (ops << 32) + groups + 1
        named: dict[str, list[int]] = defaultdict(list)
        for kind in np.unique(kinds[is_call]).tolist():
            op, group = divmod(kind, 1 << 32)
            name = operations.texts[op] + (f" ({operations.texts[group - 1]})" if group else "")
            if len(self._collectives) < _MOST_COLLECTIVES:
                self._collectives.add(name)
            named[name if name in self._collectives else ""].append(kind)
        for name, own in named.items():
            rows = operations.rows[is_call & np.isin(kinds, own)]
            cells, ns = rows["step"] * shape[1] + rows["place"], np.maximum(rows["wait_ns"], 0)
            seconds = np.bincount(cells, ns / SECOND, shape[0] * shape[1])
            yield Measure("collective", name), seconds.reshape(shape).astype(np.float32)


def _without_the_wait(window: Window) -> tuple[Seconds, Seconds]:
    """The median rank's wait for others, and its phases without it. Together they are the step.

    It waited in those phases that took it longer than they took the latest rank.
    """
    usual_s, steps = window.usual_s, np.arange(len(window.step_s))
    latest = window.late_s.argmax(axis=1)
    longer_s = np.maximum(usual_s - window.seconds[:, steps, latest], 0)
    if isinstance(window, ReplayedWindow):
        longer_s[:-1] = 0  # these are work
    hidden = window.late_s[steps, latest] / np.maximum(longer_s.sum(axis=0), 1e-12)
    phase_s = usual_s - longer_s * np.minimum(hidden, 1)
    # Medians need not add up, and may come to a little more than the step.
    phase_s *= np.minimum(window.step_s / np.maximum(phase_s.sum(axis=0), 1e-12), 1)
    wait_s = np.maximum(window.step_s - phase_s.sum(axis=0), 0)
    return wait_s * (len(window.table.ranks) > 1), phase_s


def _write(file: IO[bytes], value: object) -> None:
    try:
        pickle.dump(value, file, protocol=5)
    except OSError as error:
        raise OSError(
            f"cannot keep the run's steps in {gettempdir()} while the page is made:"
            f" {error.strerror}. Set TMPDIR to a directory with more room."
        ) from None
