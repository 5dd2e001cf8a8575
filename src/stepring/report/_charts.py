"""Folds a run's steps into series of a bounded size, with the most detail around its findings."""

from collections.abc import Iterator, Sequence
from statistics import mode
from typing import Any

import numpy as np
import numpy.typing as npt

from stepring.model.report import Finding, Report
from stepring.report._step_log import LATE, Entry, Measure, Numbering, StepLog
from stepring.steps import Numbers, Seconds

ROWS = 64
RANKS = 1024
_MOST_OF_KIND = {"phase": 14, "collective": 8}
_MOST_RANKS_FOLLOWED = 8
_MOST_COLUMNS = 8192
# How many numbers the columns may hold in all, and how many the blocks.
_IN_COLUMNS, _IN_BLOCKS = 360_000, 400_000
_IN_A_COLUMN = 30  # what its own fields come to, in such numbers

_MOMENT = np.dtype([("attempt", "i8"), ("step", "i8")])
_COLUMN = np.dtype(
    [
        *(("total_s", "f8"), ("wait_s", "f8"), ("worst_s", "f8")),
        *(("first", _MOMENT), ("last", _MOMENT), ("worst", _MOMENT)),
        *(("start_ns", "i8"), ("end_ns", "i8")),
    ]
)
# Of the row's latest rank in each step: its lateness summed, and at its worst.
_CELL = np.dtype([("steps", "i8"), ("total_s", "f8"), ("worst_s", "f8"), ("worst", "i8")])

Table = npt.NDArray[Any]


class RankSeries:
    """Some ranks' seconds by measure, summed between `edges`, and in how many steps."""

    def __init__(self, ranks: Sequence[int], measures: int, edges: Numbers) -> None:
        self.ranks, self.edges = np.array(sorted(ranks), np.int64), edges
        self.steps = np.zeros((len(ranks), len(edges) - 1))
        self.total_s = np.zeros((measures, *self.steps.shape))

    def add(self, first: int, ranks: Numbers, rank_s: list[tuple[int, Seconds]]) -> None:
        count = rank_s[0][1].shape[1]
        at, starts = _cut(self.edges, first, count)
        _, own, theirs = np.intersect1d(self.ranks, ranks, assume_unique=True, return_indices=True)
        self.steps[own, at] += np.diff(starts, append=count)
        for place, seconds in rank_s:
            kept = seconds if len(theirs) == len(ranks) else seconds[theirs]
            self.total_s[place, own, at] += np.add.reduceat(kept, starts, axis=1)


class Charts:
    """Columns of consecutive steps. `edges` has how many steps came before each, and then all.

    A column keeps its worst step beside its total, and a row of `cells` counts its latest rank, so
    neither a stall nor a straggler is averaged away. The ranks that findings name are `followed`
    column by column. Those that are `listed` are kept by blocks of columns, if they are too many.
    """

    def __init__(self, log: StepLog, report: Report, detail: float = 1) -> None:
        """`detail` is the share of the usual size that the series may have."""
        self.steps, self.work = log.steps, log.work
        self.measures = _measures(log, report.findings)
        self.ranks = np.array(sorted(log.late_s), np.int64)
        self.ranks_per_row = max(-(-len(self.ranks) // ROWS), 1)
        rows, measures = -(-len(self.ranks) // self.ranks_per_row), len(self.measures)

        named = dict.fromkeys(rank for rank in _named(report) if rank in log.late_s)
        self.notable = _notable_ranks(log, report)[:RANKS]
        listed = [rank for rank in self.notable if rank in log.late_s]
        followed = [*named][:_MOST_RANKS_FOLLOWED]
        in_column = _IN_A_COLUMN + 5 * rows + (measures + 1) * (len(followed) + 2)
        most = min(int(detail * _IN_COLUMNS / in_column), _MOST_COLUMNS)
        most_blocks = int(detail * _IN_BLOCKS / (measures + 1) / max(len(listed), 1))
        marks = _marks(log, report.findings)
        blocks = _edges(log.steps, marks, max(min(most_blocks, most), 2))
        self.edges = np.union1d(_edges(log.steps, marks, most), blocks)
        self.listed = RankSeries(listed, measures, blocks)
        self.followed = RankSeries(followed * (len(blocks) < len(self.edges)), measures, self.edges)

        self.columns = np.zeros(len(self.edges) - 1, _COLUMN)
        self.cells = np.zeros((rows, len(self.columns)), _CELL)
        # By measure, of the median rank: its phases but for `wait_s`, and all as it was recorded.
        self.phase_s, self.median_s = np.zeros((2, measures, len(self.columns)))
        first = 0
        for numbering, entry in zip(log.numberings(), log.entries(), strict=True):
            self._add(first, numbering, entry)
            first += len(numbering.steps)

    @property
    def counts(self) -> Numbers:
        """Each column's steps."""
        return np.diff(self.edges)

    @property
    def typical_step_s(self) -> float:
        means = self.columns["total_s"] / self.counts
        order = np.argsort(means)
        return float(means[order][np.searchsorted(self.counts[order].cumsum(), self.steps / 2)])

    def _add(self, first: int, numbering: Numbering, entry: Entry) -> None:
        count = len(numbering.steps)
        at, starts = _cut(self.edges, first, count)
        columns, ends = self.columns[at], np.append(starts[1:], count) - 1
        moments = np.empty(count, _MOMENT)
        moments["attempt"], moments["step"] = numbering
        begun = self.edges[at] >= first
        columns["first"][begun] = moments[starts[begun]]
        columns["start_ns"][begun] = entry.start_ns[starts[begun]]
        columns["last"], columns["end_ns"] = moments[ends], entry.end_ns[ends]
        columns["total_s"] += np.add.reduceat(entry.step_s, starts)
        columns["wait_s"] += np.add.reduceat(entry.wait_s, starts)
        peaks = _peaks(entry.step_s, starts)
        _keep_worst(columns, entry.step_s[peaks], moments[peaks])

        for sums, series in ((self.phase_s, entry.phase_s), (self.median_s, entry.median_s)):
            for place, seconds in self._placed(series):
                sums[place, at] += np.add.reduceat(seconds, starts)
        for ranks in (self.listed, self.followed):
            ranks.add(first, entry.ranks, self._placed(entry.rank_s))

        rows = np.searchsorted(self.ranks, entry.ranks) // self.ranks_per_row
        everyone = dict(entry.rank_s)[LATE]
        for row in np.unique(rows):
            members = slice(*np.searchsorted(rows, [row, row + 1]))
            cells, late_s = self.cells[row, at], everyone[members].max(axis=0)
            cells["steps"] += ends + 1 - starts
            cells["total_s"] += np.add.reduceat(late_s, starts)
            peaks = _peaks(late_s, starts)
            who = entry.ranks[members][everyone[members][:, peaks].argmax(axis=0)]
            _keep_worst(cells, late_s[peaks], who)

    def _placed(self, series: list[tuple[Measure, Seconds]]) -> list[tuple[int, Seconds]]:
        kept = self.measures
        return [(kept.index(each if each in kept else Measure(each.kind)), s) for each, s in series]


def _notable_ranks(log: StepLog, report: Report) -> list[int]:
    """All ranks: those that are named, then any in an unusual state, then the latest."""
    usual = mode([row.state for row in report.per_rank] or [None])
    rows = sorted(report.per_rank, key=lambda row: (row.state == usual, -log.late_s[row.rank]))
    return [*dict.fromkeys([*_named(report), *(row.rank for row in rows)])]


def _named(report: Report) -> Iterator[int]:
    yield from (each.rank for each in report.findings if each.rank is not None)
    yield from (each.rank for each in reversed(report.faults) if each.rank is not None)
    for each in report.findings:
        yield from each.ranks[:_MOST_RANKS_FOLLOWED]


def _measures(log: StepLog, findings: Sequence[Finding]) -> list[Measure]:
    """Of each kind, the longest and those that findings name, and then the rest as one."""
    named, kept = {each.phase for each in findings}, []
    for kind, most in _MOST_OF_KIND.items():
        own = [each for each in log.total_s if each.kind == kind]
        chosen = sorted(own, key=lambda each: (each.name not in named, -log.total_s[each]))[:most]
        kept += [each for each in own if each in chosen and each.name]
        kept += [Measure(each.kind) for each in own if each not in kept][:1]
    return [*kept, LATE]


def _marks(log: StepLog, findings: Sequence[Finding]) -> Numbers:
    """Where findings' steps and attempts begin and end, the most important first."""
    # Each finding's outer ends come before the others' inner ones, and the attempts' between.
    bounds = [
        (depth, index, finding.attempt, side, step)
        for index, finding in enumerate(findings)
        for side, ranges in enumerate((finding.steps, finding.steps[::-1]))
        for depth, step in enumerate(each[side] for each in ranges)
    ]
    wanted = np.array(bounds, np.int64).reshape(-1, 5)
    found, first, attempt = [], 0, None
    for numbering in log.numberings():
        if attempt != numbering.attempt:
            found.append((0, len(findings) + first, first))
        attempt, steps = numbering
        own = wanted[wanted[:, 2] == attempt]
        for depth, index, _, side, step in own[np.isin(own[:, 4], steps)].tolist():
            found.append((depth, index, first + int((steps == step).argmax()) + side))
        first += len(steps)
    return np.array([*dict.fromkeys([*(place for *_, place in sorted(found)), first])], np.int64)


def _edges(steps: int, marks: Numbers, most: int) -> Numbers:
    """Of at most `most` columns. Up to half are even, and the rest are single steps at `marks`."""
    if steps <= most:
        return np.arange(steps + 1)
    # A power of two, so that a coarser grid lies on a finer one.
    stride = 1 << (-(-steps // (most // 2)) - 1).bit_length()
    reach = np.arange(min(8 * most // len(marks), most) + 1)
    near = marks + np.stack([reach, -reach], axis=1).reshape(-1, 1)
    wanted = np.r_[steps, np.arange(0, steps, stride), near.clip(0, steps).ravel()]
    return np.sort(wanted[np.sort(np.unique(wanted, return_index=True)[1])[: most + 1]])


def _cut(edges: Numbers, first: int, count: int) -> tuple[slice, Numbers]:
    """The columns that hold `count` steps from the `first`, and where among them each begins."""
    low, high = np.searchsorted(edges, [first, first + count - 1], "right")
    return slice(low - 1, high), np.maximum(edges[low - 1 : high] - first, 0)


def _peaks(values: Seconds, starts: Numbers) -> Numbers:
    """The place of the greatest value from each start to the next."""
    greatest = np.maximum.reduceat(values, starts).repeat(np.diff(starts, append=len(values)))
    return np.maximum.reduceat(np.where(values == greatest, np.arange(len(values)), 0), starts)


def _keep_worst(table: Table, seconds: Seconds, which: Table) -> None:
    worse = seconds >= table["worst_s"]
    table["worst_s"][worse], table["worst"][worse] = seconds[worse], which[worse]
