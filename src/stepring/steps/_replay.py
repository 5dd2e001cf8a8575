"""What a window's steps would have taken, had some work or transfers taken other times."""

from functools import cached_property

import numpy as np

from stepring import _core
from stepring.steps._calls import Calls, positions
from stepring.steps._offsets import clock_offsets
from stepring.steps._table import (
    Mask,
    Numbers,
    Records,
    Seconds,
    StepTable,
    Values,
)

# Of csrc/steps/replay.h.
_PIECE = np.dtype(
    [("seconds", "f8"), ("start", "f8"), ("place", "i4"), ("step", "i4"), ("phase", "i8")]
)
_TRANSFER = np.dtype([("seconds", "f8"), ("operation", "i4"), ("by_clocks", "i4")])
_LEAST_LEAD = 0.01  # of a step


class Replay:
    """A *piece* is a rank's work in one stay in a phase, without its waits for other ranks."""

    def __init__(self, table: StepTable) -> None:
        self.calls, self._table = Calls(table), table
        shape = table.seconds.shape
        rows = table.operations.rows
        if table.clocks.any():
            ahead_ns = clock_offsets(rows, self.calls.first_members(), table.clocks)[rows["place"]]
            rows = rows.copy()
            rows["start_ns"] -= ahead_ns
            rows["end_ns"] -= ahead_ns * (rows["end_ns"] > 0)
        self._native = _core.Replay(rows.data, self.calls.rows.data, shape[2], shape[1])
        self.cyclic = self._native.cyclic
        self.played: Mask = np.frombuffer(self._native.played(), bool)
        pieces = np.frombuffer(self._native.pieces(), _PIECE)
        transfers = np.frombuffer(self._native.transfers(), _TRANSFER)

        index = np.zeros(256, int)  # a phase that is not in the table took no time
        index[[phase.number for phase in table.phases]] = range(len(table.phases))
        self.phase: Numbers = index[pieces["phase"]]  # its place in the table
        self.cell = np.ravel_multi_index((self.phase, pieces["step"], pieces["place"]), shape)
        self.place: Numbers = pieces["place"].astype(int)
        self.step: Numbers = pieces["step"].astype(int)
        self.start_s = np.zeros(shape[2])  # each rank's, in the window
        self.start_s[self.place[::-1]] = pieces["start"][::-1]
        self.stage = self._stages()  # by place, from 0
        self.work_s: Values = pieces["seconds"] - self._unrecorded_waits(pieces)
        totals_s = np.bincount(self.cell, self.work_s, table.seconds.size)
        self.totals_s: Values = totals_s.astype(float).reshape(shape)

        self.transfer_s: Values = transfers["seconds"].copy()
        self.by_clocks: Mask = transfers["by_clocks"] > 0
        self.operation: Numbers = transfers["operation"].astype(int)  # one member's
        self.real_s = self.run()

    def _stages(self) -> Numbers:
        """With sends but no `pp`, only data-parallel peers are known to do the same work."""
        axes, count = self._table.axes, len(self._table.ranks)
        apart = [np.zeros(count, int)]
        if "pp" in axes:
            apart = [axes["pp"]]
        elif self.calls.paired.any():
            apart += [axes[name] for name in axes if not name.startswith("dp")]
            apart += [np.arange(count)] * (not axes)
        return np.unique(np.stack(apart, axis=1), axis=0, return_inverse=True)[1].ravel()

    def _unrecorded_waits(self, pieces: Records) -> Values:
        """A record seldom has every collective. A piece holds one that it lacks if, over the
        window, it is longer by as much as a rank comes to it before the last of its stage."""
        position = positions(self.cell)
        sizes = self._table.seconds.shape[0], self.stage.max() + 1, position.max(initial=0) + 1
        kind = np.ravel_multi_index((self.phase, self.stage[pieces["place"]], position), sizes)
        kind = np.unique(kind, return_inverse=True)[1]
        peers = kind * len(self.played) + pieces["step"]
        latest = np.full(peers.max(initial=0) + 1, -np.inf)
        np.maximum.at(latest, peers, pieces["start"])
        early = latest[peers] - pieces["start"]
        lead = early - (np.bincount(peers, early) / np.maximum(np.bincount(peers), 1))[peers]
        squares = np.bincount(kind, lead * lead)
        least_s = _LEAST_LEAD * self._table.seconds[:, 0, 0].sum()
        waits = np.bincount(kind, lead * pieces["seconds"]) > 0.6 * squares
        waits &= squares > np.bincount(kind) * least_s**2
        found: Values = np.minimum(early, pieces["seconds"]) * waits[kind]
        aside = [each.number for each in self._table.phases if each.aside]
        found[np.isin(pieces["phase"], aside)] = 0  # one rank may do all of it
        return found

    def run(self, work_s: Values | None = None, transfer_s: Values | None = None) -> Values:
        """Each step's time."""
        work_s = self.work_s if work_s is None else work_s
        transfer_s = self.transfer_s if transfer_s is None else transfer_s
        return np.frombuffer(self._native.run(work_s.data, transfer_s.data))

    def without(self, removed_s: Seconds | Values) -> Values:
        """Each piece's work, less its share of `removed_s`, which is by phase, step and rank."""
        kept = 1 - removed_s / np.maximum(self.totals_s, 1e-12)
        work_s: Values = self.work_s * np.maximum(kept, 0).ravel()[self.cell]
        return work_s

    @cached_property
    def kind(self) -> Numbers:
        """The same for transfers that should take the same time: of one op, axis and size.

        Where the size is not given, their place in the step stands for it.
        """
        at, calls, operations = self.operation, self.calls, self._table.operations
        channel, step = calls.rows["channel"][at], operations.rows["step"][at]
        position = positions(np.unique(channel, return_inverse=True)[1] * len(self.played) + step)
        size = operations.values("bytes")[at]
        paired, named = calls.paired[at], [operations.number_of(each) for each in self._table.axes]
        keys = (
            np.where(paired, -1, calls.op[at]),
            np.where(np.isin(calls.group[at], named), calls.group[at], -1),
            calls.rows["members"][at],
            np.where(np.isnan(size), -1 - position * ~paired, size),
        )
        kind = np.zeros(len(at), int)
        for key in keys:
            values, numbers = np.unique(key, return_inverse=True)
            kind = np.unique(kind * len(values) + numbers, return_inverse=True)[1]
        return kind

    @cached_property
    def usual_transfer_s(self) -> Values:
        """For each transfer, the median of its kind."""
        played = self.played[self._table.operations.rows["step"][self.operation]]
        return medians(self.transfer_s, np.where(played, self.kind + 1, 0))


def medians(values: Values, groups: Numbers) -> Values:
    """For each value, the lower median of its group. Groups are numbered from 0."""
    counts = np.bincount(groups)
    middles = counts.cumsum() - counts + (counts - 1) // 2
    found: Values = values[np.lexsort((values, groups))[middles[groups]]]
    return found
