"""Finds where the ranks of a window wait for each other, and how late each gets there.

Ranks in step all take the same time over a batch, since the quick ones wait for the slow one. So
each step is timed from the end of one synchronisation, and a rank is late by the most that it ever
trails the median rank on the way to the next. Only durations are compared, never clocks.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar, cast

import numpy as np

from stepring.steps._stalls import Stall, find_stalls
from stepring.steps._table import (
    BACKWARD,
    BATCH,
    CHECKPOINT,
    FORWARD,
    OPTIMIZER,
    VALIDATION,
    Mask,
    Phase,
    Seconds,
    StepTable,
)

_Result = TypeVar("_Result")

_SAMPLE_RANKS = 33  # enough for a median
_SPREAD = np.arange(_SAMPLE_RANKS) * 1_000_003


@dataclass(frozen=True)
class Window:
    """A step table, timed from sync to sync. Axes are phase, step and rank."""

    table: StepTable
    phases: tuple[Phase, ...]  # the last is the one in which ranks wait
    carried: int  # how many of the first of them belong to the step before
    seconds: Seconds
    usual_s: Seconds  # the median rank's
    ends_s: Seconds  # when each rank ended each phase
    arrival_s: Seconds  # when each rank reached the last phase
    late_s: Seconds
    loners: Mask  # ranks that take longer over every step, so that nobody waits for them
    step_s: Seconds  # the job's
    median_step_s: float
    stalls: list[Stall]
    ordinary: Mask  # steps with no stall, checkpoint or validation
    _results: dict[object, object] = field(default_factory=dict)

    @property
    def scale(self) -> float:
        """From the ordinary steps to all: what was measured in those went on in the others too."""
        return len(self.ordinary) / int(self.ordinary.sum())

    def once(self, compute: Callable[[Window], _Result]) -> _Result:
        """For a result that several detectors need."""
        if compute not in self._results:
            self._results[compute] = compute(self)
        return cast(_Result, self._results[compute])

    def meeting_after(self, phase: int) -> int:
        """The last phase, from `phase` on, before the ranks next wait for each other.

        That can be ahead of the synchronisation, as when PyTorch broadcasts buffers in the forward
        pass. A phase holds a wait if it is shorter by as much as a rank comes late to it.
        """
        if self.loners.any():
            return len(self.phases) - 1
        for index in range(phase, len(self.phases) - 2):
            ends = _sample(self.ends_s[index])[self.ordinary]
            ends = ends - ends.mean(axis=1, keepdims=True)
            following = _sample(self.seconds[index + 1])[self.ordinary]
            if (ends * following).sum() < -0.6 * (ends * ends).sum():
                return index
        return max(len(self.phases) - 2, phase)

    def saving_s(self, removed: Seconds, phase: int) -> Seconds:
        """How much shorter each step would be, had the ranks been `removed` quicker by `phase`."""
        at = self.ends_s[self.meeting_after(phase)]
        saving: Seconds = np.maximum(at.max(axis=1) - (at - removed).max(axis=1), 0)
        return saving * self.ordinary

    def index_of(self, number: int) -> int | None:
        return next((i for i, each in enumerate(self.phases) if each.number == number), None)


def _sample(values: Seconds) -> Seconds:
    """Some of the ranks. Not by a stride, which could pick the same device of each host."""
    count = values.shape[-1]
    return values if count <= _SAMPLE_RANKS else values[..., _SPREAD % count]


def middle(values: Seconds, quantile: float = 0.5) -> Seconds:
    """The lower median over the last axis: with two ranks, the quicker one."""
    if values.shape[-1] <= 2:
        return np.minimum(values[..., 0], values[..., -1])
    values = _sample(values)
    return np.sort(values)[..., int((values.shape[-1] - 1) * quantile)]


def measure(table: StepTable, usual_steps: dict[int, float]) -> Window:
    """`usual_steps` is carried from window to window."""
    sync = _find_sync(table)
    carried = len(table.phases) - sync - 1
    phases = table.phases[sync + 1 :] + table.phases[: sync + 1]
    seconds = np.empty_like(table.seconds)
    seconds[carried:] = table.seconds[: sync + 1]
    seconds[:carried, 1:] = table.seconds[sync + 1 :, :-1]
    seconds[:carried, 0] = table.before[sync + 1 :]

    ends = np.empty_like(seconds)
    arrival, late = np.zeros_like(seconds[0]), np.zeros_like(seconds[0])
    for index, phase in enumerate(seconds[:-1]):
        arrival = np.add(arrival, phase, out=ends[index])
        np.maximum(late, arrival - middle(arrival)[:, None], out=late)
    total = np.add(arrival, seconds[-1], out=ends[-1])
    typical_total = middle(total)
    behind = total - typical_total[:, None]
    loners = (behind > 0.08 * np.median(typical_total)).mean(axis=0) >= 0.9
    late[:, loners] = np.maximum(late[:, loners], behind[:, loners])

    step_s = arrival.max(axis=1) + seconds[-1].min(axis=1)  # the path on which nobody waits
    if loners.any():
        step_s = total[:, loners].max(axis=1)
    aside_s = np.zeros_like(step_s)
    for each, spent in zip(phases, seconds, strict=True):
        if each.number in (CHECKPOINT, VALIDATION):
            aside_s += spent.max(axis=1)
    apart = aside_s > 0
    if apart.mean() > 0.5:
        apart[:] = False
    stalls = find_stalls(table, phases, seconds, late, step_s - aside_s, usual_steps)
    ordinary = ~apart
    ordinary[[stall.at for stall in stalls if not stall.recurring]] = False
    if not ordinary.any():
        ordinary = ~apart
    return Window(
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
        median_step_s=float(np.median(step_s[ordinary])),
        stalls=stalls,
        ordinary=ordinary,
    )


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
    sizes = [
        (each.place >= BATCH, each.number not in (FORWARD, OPTIMIZER), sample[i].sum())
        for i, each in enumerate(phases)
    ]
    expected = (collectives[:1] or backward or [sizes.index(max(sizes))])[0]

    # From one step to the next, the same time passes on all ranks only at a synchronisation. On a
    # GPU that is wherever the host waits for the device.
    ends = sample.cumsum(axis=0)
    ends += ends[-1].cumsum(axis=0) - ends[-1]
    if (update := table.phase("OPTIMIZER")) is not None:  # none while gradients accumulate
        ends = ends[:, sample[update].any(axis=1)]
    if ends.shape[1] < 8:
        return expected
    periods = np.diff(ends, axis=1)
    spreads = np.abs(periods - periods.mean(axis=2, keepdims=True)).mean(axis=2)
    scatter = np.stack([spreads.mean(axis=1), np.median(spreads, axis=1)])
    # A wrong choice blames the rank that waits, so it takes much to overrule what is expected.
    good = (3 * scatter + 1e-3 * periods.mean() < scatter[:, [expected]]).all(axis=0)
    if backward:
        good &= [not BATCH <= each.place < BACKWARD for each in phases]
    if not good.any():
        return expected
    # The phases just after it look as good, so take the one in which the time is spent.
    return int(np.argmax(np.where(good, sample.std(axis=2).mean(axis=1), -1)))
