"""Finds the steps of a window that stand out for their length, and who made them long."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from stepring.steps._median import median
from stepring.steps._table import WAITING, Phase, Seconds, StepTable

_LEAST_S = 0.1
_ENOUGH_STEPS = 5  # of a kind, for their median to be what is usual
# So many long steps in one phase are a pattern, and no one-offs.
_RECURRING_STEPS, _RECURRING_SHARE = 4, 0.08


class Stall(NamedTuple):
    at: int  # the step's place in the window
    excess_s: float
    phase: int
    place: int | None  # of the rank that was late, if one was
    recurring: bool = False


def find_stalls(
    table: StepTable,
    phases: tuple[Phase, ...],
    seconds: Seconds,
    late: Seconds,
    work_s: Seconds,
    usual_steps: dict[int, float],
) -> list[Stall]:
    """`work_s` is each step's time but for checkpoints and validation. The rest is as in Window.

    While gradients accumulate, steps are of several kinds, and each is compared with its own.
    """
    kinds = np.zeros(len(work_s), int)
    if (index := table.phase("OPTIMIZER")) is not None:
        updates = np.append(table.before[index].any(), table.seconds[index].any(axis=1))
        kinds = 2 * ~updates[1:] + ~updates[:-1]
        # In the other steps no rank need wait, even in the last phase.
        if not updates.all() and WAITING not in phases:
            behind = (seconds[-1] - seconds[-1].min(axis=1, keepdims=True)) * (kinds >= 2)[:, None]
            behind *= late.max(axis=1, keepdims=True) < behind.max(axis=1, keepdims=True) / 2
            late, work_s = late + behind, work_s + behind.max(axis=1)

    usual = np.empty_like(work_s)
    for kind in set(kinds.tolist()):
        own = np.sort(work_s[kinds == kind])
        if len(own) >= _ENOUGH_STEPS or kind not in usual_steps:
            usual_steps[kind] = float(own[(len(own) - 1) // 2])
        usual[kinds == kind] = usual_steps[kind]
    # A larger batch takes longer: in proportion or, with attention, up to the square.
    larger = _over_usual(table.sizes)
    excess = work_s - usual * larger
    long = excess > np.maximum(usual * larger * np.maximum(larger - 1, 1), _LEAST_S)
    if not long.any():
        return []
    if len(work_s) >= _ENOUGH_STEPS:
        long &= excess > 10 * median(np.abs(excess))

    stalls = []
    work = [not each.aside for each in phases]
    aside = ~np.array(work)
    for index in np.flatnonzero(long).tolist():
        lateness = late[index] - seconds[aside, index].sum(axis=0) * (len(table.ranks) > 1)
        place = int(lateness.argmax())
        own = seconds[:, :, place]
        growth = own[:, index] - (np.median(own[:, ~long], axis=1) if not long.all() else 0)
        alone = lateness[place] > excess[index] / 2
        growth[-1] -= np.inf if alone and WAITING in phases else 0
        phase = int(np.where(work, growth, -np.inf).argmax())
        stalls.append(Stall(index, float(excess[index]), phase, place if alone else None))
    counts = Counter(stall.phase for stall in stalls)
    least = max(_RECURRING_STEPS, _RECURRING_SHARE * len(work_s))
    return [stall._replace(recurring=counts[stall.phase] >= least) for stall in stalls]


def _over_usual(sizes: Seconds) -> Seconds:
    """At least 1. A device may still be working on one batch during the next step."""
    known = np.sort(sizes[sizes > 0])
    if not len(known):
        return np.ones_like(sizes)
    larger: Seconds = np.clip(sizes / known[(len(known) - 1) // 2], 1, 1e6)
    larger[1:] = np.maximum(larger[1:], larger[:-1])
    return larger
