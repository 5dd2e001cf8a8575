"""Finds where the ranks of a window wait for each other, and how late each gets there.

Ranks in step all take the same time over a batch, since the quick ones wait for the slow one. So
each step is timed from the end of one synchronisation, and a rank is late by the most that it ever
trails the median rank on the way to the next. Only durations are compared, never clocks.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from stepring.steps._median import median
from stepring.steps._table import (
    BACKWARD,
    BATCH,
    DATA,
    FORWARD,
    OPTIMIZER,
    Mask,
    Seconds,
    StepTable,
    Values,
)
from stepring.steps._window import Memory, Window, middle, some_ranks, sort_steps

_Array = TypeVar("_Array", Seconds, Values)


@dataclass(frozen=True)
class SyncedWindow(Window):
    """Timed from sync to sync."""

    ends_s: Seconds  # when each rank ended each phase
    arrival_s: Seconds  # when each rank reached the last phase
    loners: Mask  # ranks that take longer over every step, so that nobody waits for them
    unplayed: str | None  # why there is no replay, though one was called for
    _meetings: dict[int, bool] = field(default_factory=dict, kw_only=True)

    def meeting_after(self, phase: int) -> int:
        """The last phase, from `phase` on, before the ranks next wait for each other.

        That can be ahead of the synchronisation, as when PyTorch broadcasts buffers in the forward
        pass. A phase holds a wait if it is shorter by as much as a rank comes late to it.
        """
        if self.loners.any():
            return len(self.phases) - 1
        for index in range(phase, len(self.phases) - 2):
            if self._meets_after(index):
                return index
        return max(len(self.phases) - 2, phase)

    def _meets_after(self, index: int) -> bool:
        if index not in self._meetings:
            ends = some_ranks(self.ends_s[index])[self.ordinary]
            ends = ends - _mean_of_ranks(ends)
            following = some_ranks(self.seconds[index + 1])[self.ordinary]
            self._meetings[index] = bool((ends * following).sum() < -0.6 * (ends * ends).sum())
        return self._meetings[index]

    def saving_s(self, removed: Seconds, phase: int) -> Seconds:
        at = self.ends_s[self.meeting_after(phase)]
        saving: Seconds = np.maximum(at.max(axis=1) - (at - removed).max(axis=1), 0)
        return saving * self.ordinary


def measure_synced(
    table: StepTable, memory: Memory, unplayed: str | None, *, blind: bool
) -> SyncedWindow:
    """`unplayed` is why there is no replay. If `blind`, no rank is taken to be late."""
    spent = _with_waits_set_aside(table)
    sync = _find_sync(table)
    carried = len(table.phases) - sync - 1
    phases = table.phases[sync + 1 :] + table.phases[: sync + 1]
    seconds = np.empty_like(table.seconds)
    seconds[carried:] = spent[: sync + 1]
    seconds[:carried, 1:] = spent[sync + 1 :, :-1]
    seconds[:carried, 0] = table.before[sync + 1 :]

    ends = np.empty_like(seconds)
    arrival, late = np.zeros_like(seconds[0]), np.zeros_like(seconds[0])
    for index, phase in enumerate(seconds[:-1]):
        arrival = np.add(arrival, phase, out=ends[index])
        np.maximum(late, arrival - middle(arrival)[:, None], out=late)
    total = np.add(arrival, seconds[-1], out=ends[-1])
    typical_total = middle(total)
    behind = total - typical_total[:, None]
    loners = (behind > 0.08 * median(typical_total)).mean(axis=0) >= 0.9

    step_s = arrival.max(axis=1) + seconds[-1].min(axis=1)  # the path on which nobody waits
    if loners.any():
        late[:, loners] = np.maximum(late[:, loners], behind[:, loners])
        step_s = total[:, loners].max(axis=1)
    if blind:
        late[:], loners[:] = 0, False
        step_s = np.median(table.seconds.sum(axis=0), axis=1)
    stalls, ordinary = sort_steps(table, phases, seconds, late, step_s, memory)
    return SyncedWindow(
        table=table,
        phases=phases,
        carried=carried,
        seconds=seconds,
        usual_s=middle(seconds),
        ends_s=ends,
        arrival_s=arrival,
        late_s=late,
        loners=loners,
        step_s=step_s,
        median_step_s=float(median(step_s[ordinary])),
        stalls=stalls,
        ordinary=ordinary,
        blind=unplayed if blind else None,
        unplayed=unplayed,
    )


def _with_waits_set_aside(table: StepTable) -> Seconds:
    """A wait between batches, while another rank validates or saves, is put in that phase."""
    phases, seconds = table.phases, table.seconds
    aside = [i for i, each in enumerate(phases) if each.aside]
    if not aside or len(table.ranks) == 1:
        return seconds
    seconds = seconds.copy()
    for index in aside:
        owed = seconds[index].max(axis=1, keepdims=True) - seconds[index]
        for other, each in enumerate(phases):
            if each.place < BATCH and each.number != DATA and not each.aside:
                wait = np.minimum(owed, seconds[other] - seconds[other].min(axis=1, keepdims=True))
                seconds[other] -= wait
                seconds[index] += wait
                owed -= wait
    return seconds


def _mean_of_ranks(values: _Array) -> _Array:
    """Keeps the axis. NumPy is slow along one of two."""
    if values.shape[-1] == 2:
        return (values[..., :1] + values[..., 1:]) / 2
    mean: _Array = values.mean(axis=-1, keepdims=True)
    return mean


def _find_sync(table: StepTable) -> int:
    """The phase at whose end the ranks are together."""
    phases = table.phases
    if len(table.ranks) == 1:
        return len(phases) - 1
    sample = table.seconds[:, :, :: -(-len(table.ranks) // 8)].astype(np.float64)
    backward = [i for i, each in enumerate(phases) if each.number == BACKWARD]
    collectives = [
        i
        for i, each in enumerate(phases)
        if each.collective and i > max(backward, default=-1) and sample[i].all(axis=1).mean() > 0.1
    ]

    def size(index: int) -> tuple[bool, bool, float]:
        each = phases[index]
        return each.place >= BATCH, each.number not in (FORWARD, OPTIMIZER), sample[index].sum()

    expected = (collectives or backward or [max(range(len(phases)), key=size)])[0]

    # From one step to the next, the same time passes on all ranks only at a synchronisation. On a
    # GPU that is wherever the host waits for the device.
    ends = sample.cumsum(axis=0)
    ends += ends[-1].cumsum(axis=0) - ends[-1]
    if (update := table.phase("OPTIMIZER")) is not None:  # none while gradients accumulate
        ends = ends[:, sample[update].any(axis=1)]
    if ends.shape[1] < 8:
        return expected
    periods = np.diff(ends, axis=1)
    spreads = _mean_of_ranks(np.abs(periods - _mean_of_ranks(periods)))[..., 0]
    # A wrong choice blames the rank that waits, so it takes much to overrule what is expected.
    good = np.array([not (backward and BATCH <= each.place < BACKWARD) for each in phases])
    for average in np.mean, np.median:
        scatter = average(spreads, axis=1)
        good &= 3 * scatter + 1e-3 * periods.mean() < scatter[expected]
        if not good.any():
            return expected
    # The phases just after it look as good, so take the one in which the time is spent.
    return int(np.argmax(np.where(good, sample.std(axis=2).mean(axis=1), -1)))
