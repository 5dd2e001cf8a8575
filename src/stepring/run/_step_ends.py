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

_MARK = struct.Struct("5q")  # StepMark, of csrc/steps/step_timer.h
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
        reader = _core.StepReader(run_path, {}, 1)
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
        keys, ends = [each[0] for each in marks], [each[2] for each in marks]
        self.times[_BATCH_END] = dict(zip(keys, ends, strict=True))
        for number, (name, _, _) in backwards:
            if not any(spent := seconds[number * len(marks) : (number + 1) * len(marks)]):
                continue
            if name not in ("BATCH", "BETWEEN") and (
                ended := {key: ns for key, ns, s in zip(keys, ends, spent, strict=True) if s > 0}
            ):
                self.times.setdefault(name, {}).update(ended)
            ends = [
                ns - round(s * SECOND) if s > 0 else ns for ns, s in zip(ends, spent, strict=True)
            ]


class _Fit(NamedTuple):
    """The gaps between two ranks at the end of one phase."""

    doubt: float
    phase: str
    gap_ns: int
    spread_ns: float
    pulled_back: bool  # whether the gap is now and then undone in one step


def measure_offset(own: StepEnds, other: StepEnds, known_ns: int) -> Offset | None:
    """What to add to `own`'s times, beyond `known_ns`, to have them on `other`'s clock.

    Most clocks are right, and a rank may simply be behind. So it is 0 if the clocks as they stand
    can be true. None if the two did not keep step.
    """
    common = own.times.get(_BATCH_END, {}).keys() & other.times.get(_BATCH_END, {}).keys()
    # While gradients accumulate, ranks meet only in the steps that update.
    keys = sorted(common & own.times.get("OPTIMIZER", {}).keys() or common)
    fits = []
    for phase in sorted(own.times.keys() & other.times.keys()):
        ours, theirs = own.times[phase], other.times[phase]
        if gaps := [theirs[k] - ours[k] - known_ns for k in keys if k in ours and k in theirs]:
            fits.append(_fit(phase, gaps, phase in own.waits))
    if not fits:
        return None
    best = min(fits)
    ends = ([each.times[_BATCH_END][key] for key in keys] for each in (own, other))
    steps = [[later - earlier for earlier, later in pairwise(each)] or [SECOND] for each in ends]
    step_ns, variation_ns = median_low(steps[0]), max(map(_spread, steps))
    # Ranks that never wait for each other drift apart by more than their steps vary.
    if best.spread_ns > max(1.5 * variation_ns, step_ns / 50, _JITTER_NS) and not best.pulled_back:
        return None
    least, most = min(each.gap_ns for each in fits), max(each.gap_ns for each in fits)
    error = max(round(4 * best.spread_ns), _LEAST_ERROR_NS)
    if len(keys) < _ENOUGH_STEPS or own.waits.isdisjoint(each.phase for each in fits):
        error = max(error, step_ns)  # nothing shows where in the step they meet
    if least - error <= 0 <= most + error:
        return Offset(0, error)
    met = best.phase in own.waits and best.spread_ns <= max(variation_ns / 2, _RESOLUTION_NS)
    return Offset(best.gap_ns, error if met else max(error, (most - least) // 2))


def _fit(phase: str, gaps: list[int], waits: bool) -> _Fit:
    width = max(gaps) - min(gaps)
    resets = [later for earlier, later in pairwise(gaps) if 2 * abs(later - earlier) > width]
    if 1 < len(resets) < len(gaps) / 3:  # one gains on the other, and then waits for it
        gaps = resets
    spread = max(_spread(gaps), _RESOLUTION_NS)
    doubt = spread / (1 + waits) + SECOND * (len(gaps) < 2)
    return _Fit(doubt, phase, median_low(gaps), spread, len(resets) > 1)


def _spread(values: list[int]) -> float:
    middle = median_low(values)
    return fsum([abs(each - middle) for each in values]) / len(values)
