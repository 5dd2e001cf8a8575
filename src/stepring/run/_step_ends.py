"""Measures how far apart two hosts' clocks are, from the steps that their ranks did together."""

from __future__ import annotations

import struct
from array import array
from itertools import pairwise
from math import fsum
from statistics import median_low
from typing import NamedTuple

from stepring import _core
from stepring.model import SECOND

STEPS = 32  # fewer than a window has, so the offsets are final before one is diagnosed

_MARK = struct.Struct("4q")  # StepMark, of csrc/spans/step_timer.h
_BATCH_END = ""
_ENOUGH_STEPS = 4
_LEAST_ERROR_NS = SECOND // 100
_JITTER_NS = SECOND // 500  # that a scheduler alone can cause
_RESOLUTION_NS = SECOND // 10_000


class Offset(NamedTuple):
    ns: int
    error_ns: int


class StepEnds:
    """When a process ended each phase of its first steps."""

    def __init__(self, run_path: str, stream: str) -> None:
        self.times: dict[str, dict[int, int]] = {}  # by phase, then by step
        self.waits = {"BACKWARD"}  # the phases in which ranks are expected to meet
        reader = _core.StepReader(run_path, {})
        reader.add(stream)
        reader.read(STEPS)
        marks = list(_MARK.iter_unpack(reader.marks(0, STEPS)))
        self.count = len(marks)
        self.first_ns: int | None = marks[0][2] if marks else None
        if not marks:
            return
        phases = reader.phases()
        seconds = array("f", bytes(4 * len(phases) * len(marks)))
        table = memoryview(seconds).cast("B").cast("f", (len(phases), 1, len(marks)))
        reader.gather([key for key, *_ in marks], False, table)
        backwards = sorted(enumerate(phases), key=lambda each: (each[1][1], each[0]), reverse=True)
        self.waits |= {name for name, _, collective in phases if collective}
        for index, (key, _, end_ns, _) in enumerate(marks):
            self.times.setdefault(_BATCH_END, {})[key] = end_ns
            for number, (name, _, _) in backwards:
                if (spent := seconds[number * len(marks) + index]) > 0:
                    if name not in ("BATCH", "BETWEEN"):
                        self.times.setdefault(name, {})[key] = end_ns
                    end_ns -= round(spent * SECOND)


def measure_offset(own: StepEnds, other: StepEnds, known_ns: int) -> Offset | None:
    """What to add to `own`'s times, beyond `known_ns`, to have them on `other`'s clock.

    It is 0 if the clocks as they stand have the two together at the end of any phase: at the
    others, one rank may simply be the slower. None if they did not keep step.
    """
    fits = []
    for phase in sorted(own.times.keys() & other.times.keys()):
        ours, theirs = own.times[phase], other.times[phase]
        if gaps := [theirs[key] - at - known_ns for key, at in ours.items() if key in theirs]:
            spread = max(_spread(gaps), _RESOLUTION_NS)
            doubt = len(gaps) < _ENOUGH_STEPS, spread / (1 + (phase in own.waits))
            fits.append((doubt, spread, median_low(gaps)))
    if not fits:
        return None
    (too_few, _), spread, gap = min(fits, key=lambda fit: fit[0])
    error = max(round(4 * spread), SECOND if too_few else _LEAST_ERROR_NS)
    if not too_few:
        # Ranks that never wait for each other drift apart by more than their steps vary.
        steps = [later - earlier for earlier, later in pairwise(own.times[_BATCH_END].values())]
        if spread > max(1.5 * _spread(steps), median_low(steps) / 50, _JITTER_NS):
            return None
    return Offset(0 if any(abs(each) <= error for _, _, each in fits) else gap, error)


def _spread(values: list[int]) -> float:
    middle = median_low(values)
    return fsum(abs(each - middle) for each in values) / len(values)
