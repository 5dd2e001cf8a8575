"""Folds a run's windows, as they come, into series of a fixed greatest size."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from stepring.steps import Numbers, ReplayedWindow, Values, Window

COLUMNS = 512
ROWS = 64
PHASES = 32
_STEPS_AT_ONCE = 1024  # a window may be a whole epoch

_MOMENT = np.dtype([("attempt", "i8"), ("step", "i8"), ("end_ns", "i8")])
_COLUMN = np.dtype(
    [
        *(("steps", "i8"), ("total_s", "f8"), ("worst_s", "f8")),
        *(("first", _MOMENT), ("last", _MOMENT), ("worst", _MOMENT)),
        ("phase_s", "f8", PHASES),
    ]
)
# Of the row's latest rank in each step: its lateness summed, and at its worst.
_CELL = np.dtype([("steps", "i8"), ("total_s", "f8"), ("worst_s", "f8"), ("worst", "i8")])

Table = npt.NDArray[Any]


class Work(NamedTuple):
    """What each rank did, its waits aside, since the ranks last changed."""

    ranks: Numbers
    axes: Mapping[str, Numbers]
    steps: int
    total_s: Values


class Charts:
    """Columns of consecutive steps, by rows of consecutive ranks. `add` is an `on_window`.

    When either is full, neighbours are joined in pairs. Each column and cell keeps its worst step
    beside its total, and a row counts its latest rank, so neither a stall nor a straggler is
    averaged away. Phases past the first `PHASES` names stay in the total, unnamed.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.steps_per_column = 1
        self.ranks_per_row = 1
        self.highest_rank = 0
        self.phases: dict[str, int] = {}  # each one's place in `phase_s`
        self.work: Work | None = None
        self._columns = np.zeros(COLUMNS, _COLUMN)
        self._cells = np.zeros((COLUMNS, ROWS), _CELL)

    @property
    def columns(self) -> Table:
        return self._columns[: -(-self.steps // self.steps_per_column)]

    @property
    def cells(self) -> Table:
        """By column, then row. A cell with no `steps` had none of its ranks."""
        return self._cells[: len(self.columns), : self._rows]

    @property
    def _rows(self) -> int:
        return self.highest_rank // self.ranks_per_row + 1

    def add(self, window: Window) -> None:
        count = len(window.table.steps)
        for start in range(0, count, _STEPS_AT_ONCE):
            self._add_part(window, range(start, min(start + _STEPS_AT_ONCE, count)))
        if isinstance(window, ReplayedWindow):
            self._add_work(window)

    def _add_work(self, window: ReplayedWindow) -> None:
        table, steps = window.table, int(window.ordinary.sum())
        total_s = window.seconds[window.own][:, window.ordinary].sum(axis=(0, 1), dtype=float)
        if self.work and np.array_equal(self.work.ranks, table.ranks):
            steps, total_s = steps + self.work.steps, total_s + self.work.total_s
        self.work = Work(table.ranks, table.axes, steps, total_s)

    def _add_part(self, window: Window, part: range) -> None:
        self._make_room(len(part), int(window.table.ranks.max()))
        places = (self.steps + np.arange(len(part))) // self.steps_per_column
        for table, steps in (
            (self._columns, self._as_columns(window, part)),
            (self._cells[:, : self._rows], self._as_cells(window, part)),
        ):
            # What a column already holds goes before its new steps.
            both = np.concatenate([table[places[:1]], steps])
            table[places[0] : places[-1] + 1] = _join(both, np.r_[places[0], places])
        self.steps += len(part)

    def _make_room(self, steps: int, rank: int) -> None:
        while self.steps + steps > COLUMNS * self.steps_per_column:
            self.steps_per_column *= 2
            for table in (self._columns, self._cells):
                table[: COLUMNS // 2] = _join(table, np.arange(COLUMNS) // 2)
                table[COLUMNS // 2 :] = 0
        self.highest_rank = max(self.highest_rank, rank)
        while rank >= ROWS * self.ranks_per_row:
            self.ranks_per_row *= 2
            upper, lower = self._cells[:, 0::2], self._cells[:, 1::2]
            joined = np.where(lower["worst_s"] > upper["worst_s"], lower, upper)
            for field in ("steps", "total_s"):  # the steps themselves are gone: keep the later row
                joined[field] = np.maximum(upper[field], lower[field])
            self._cells[:, : ROWS // 2], self._cells[:, ROWS // 2 :] = joined, 0

    def _as_columns(self, window: Window, part: range) -> Table:
        source = window.table
        steps = np.zeros(len(part), _COLUMN)
        steps["steps"] = 1
        steps["total_s"] = steps["worst_s"] = window.step_s[part]
        for moment in (steps["first"], steps["last"], steps["worst"]):
            moment["attempt"] = source.attempt
            moment["step"], moment["end_ns"] = source.steps[part], source.end_ns[part]
        for phase, seconds in zip(window.phases, window.usual_s[:, part], strict=True):
            name = phase.name
            if name in self.phases or len(self.phases) < PHASES:
                steps["phase_s"][:, self.phases.setdefault(name, len(self.phases))] += seconds
        return steps

    def _as_cells(self, window: Window, part: range) -> Table:
        ranks, everyone = window.table.ranks, window.late_s[part]
        rows = ranks // self.ranks_per_row
        cells = np.zeros((len(part), self._rows), _CELL)
        for row in np.unique(rows):
            members = np.flatnonzero(rows == row)
            late_s, cell = everyone[:, members], cells[:, row]
            cell["steps"] = 1
            cell["total_s"] = cell["worst_s"] = late_s.max(axis=1)
            cell["worst"] = ranks[members[late_s.argmax(axis=1)]]
        return cells


def _join(table: Table, groups: npt.NDArray[np.int64]) -> Table:
    """One entry for each of the consecutive `groups` along the first axis."""
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    fields = table.dtype.names or ()
    joined = np.zeros((len(starts), *table.shape[1:]), table.dtype)
    for field in {"steps", "total_s", "phase_s"}.intersection(fields):
        joined[field] = np.add.reduceat(table[field], starts)
    joined["worst_s"] = np.maximum.reduceat(table["worst_s"], starts)

    places = np.indices(table.shape)[0]
    used = table["steps"] > 0

    def last_where(holds: npt.NDArray[np.bool_]) -> Table:
        return np.maximum.reduceat(np.where(holds & used, places, 0), starts)

    at_worst = last_where(table["worst_s"] == joined["worst_s"][groups - groups[0]])
    joined["worst"] = np.take_along_axis(table["worst"], at_worst, 0)
    if "first" in fields:
        at_first = np.minimum.reduceat(np.where(used, places, len(table) - 1), starts)
        joined["first"] = table["first"][at_first]
        joined["last"] = table["last"][last_where(used)]
    return joined
