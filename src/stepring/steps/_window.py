"""A window of steps, as detectors see it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar, cast

import numpy as np

from stepring.steps._stalls import Stall, find_stalls
from stepring.steps._table import Mask, Phase, Seconds, StepTable

_Result = TypeVar("_Result")

_SAMPLE_RANKS = 33  # enough for a median
_SPREAD = np.arange(_SAMPLE_RANKS) * 1_000_003


@dataclass
class Memory:
    """What measuring one window leaves for the next."""

    training: int = 0
    usual_steps: dict[int, float] = field(default_factory=dict)
    first_work: tuple[bytes, dict[Phase, Seconds]] = field(default_factory=lambda: (b"", {}))


@dataclass(frozen=True)
class Window(ABC):
    """A step table, measured. Axes are phase, step and rank."""

    table: StepTable
    phases: tuple[Phase, ...]  # the last is the one in which ranks wait
    carried: int  # how many of the first of them belong to the step before
    seconds: Seconds
    usual_s: Seconds  # the median rank's
    late_s: Seconds
    step_s: Seconds  # the job's
    median_step_s: float
    stalls: list[Stall]
    ordinary: Mask  # steps with no stall, checkpoint or validation
    blind: str | None  # why no rank can be told from one that waits for it
    _results: dict[object, object] = field(default_factory=dict, kw_only=True)

    @property
    def scale(self) -> float:
        """From the ordinary steps to all: what was measured in those went on in the others too."""
        return len(self.ordinary) / int(np.count_nonzero(self.ordinary))

    def once(self, compute: Callable[[Window], _Result]) -> _Result:
        """For a result that several detectors need."""
        if compute not in self._results:
            self._results[compute] = compute(self)
        return cast(_Result, self._results[compute])

    @abstractmethod
    def saving_s(self, removed: Seconds, phase: int) -> Seconds:
        """How much shorter each step would be, had the ranks been `removed` quicker in `phase`."""

    def index_of(self, number: int) -> int | None:
        return next((i for i, each in enumerate(self.phases) if each.number == number), None)


def some_ranks(values: Seconds) -> Seconds:
    """Some of the ranks. Not by a stride, which could pick the same device of each host."""
    count = values.shape[-1]
    return values if count <= _SAMPLE_RANKS else values[..., _SPREAD % count]


def middle(values: Seconds, quantile: float = 0.5) -> Seconds:
    """The lower median over the last axis: with two ranks, the quicker one."""
    if values.shape[-1] <= 2:
        return np.minimum(values[..., 0], values[..., -1])
    values = some_ranks(values)
    return np.sort(values)[..., int((values.shape[-1] - 1) * quantile)]


def sort_steps(
    table: StepTable,
    phases: tuple[Phase, ...],
    seconds: Seconds,
    late: Seconds,
    step_s: Seconds,
    memory: Memory,
    known: Mask | np.bool_ = np.True_,
) -> tuple[list[Stall], Mask]:
    """The stalls, and the ordinary steps, which are among the `known`."""
    aside_s = np.zeros_like(step_s)
    for each, spent in zip(phases, seconds, strict=True):
        if each.aside:
            aside_s += spent.max(axis=1)
    apart = aside_s > 0
    if 2 * np.count_nonzero(apart) > len(apart):
        apart[:] = False
    stalls = find_stalls(table, phases, seconds, late, step_s - aside_s, memory.usual_steps)
    ordinary = ~apart & known
    ordinary[[stall.at for stall in stalls if not stall.recurring]] = False
    return stalls, ordinary if ordinary.any() else ~apart
