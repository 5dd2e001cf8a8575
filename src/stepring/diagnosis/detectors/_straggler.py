"""Finds the ranks that keep the rest waiting, and what that costs."""

import math
from collections.abc import Iterable
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from stepring.diagnosis.detectors._detector import (
    FAINT,
    Detector,
    Scope,
    Subject,
    loss_on,
    subject_over,
)
from stepring.diagnosis.detectors._extent import Extent
from stepring.diagnosis.detectors._steady import greatest, occurrences, steady_delay
from stepring.steps import (
    BATCH,
    DATA,
    Mask,
    ReplayedWindow,
    Seconds,
    SyncedWindow,
    Window,
    median,
    middle,
)

STRAGGLER = Scope(
    "straggler",
    {
        "held_steps": "Steps in which some ranks reached the synchronisation well after the rest",
        "held_share": "Those, over the window's ordinary steps",
        "held_ends": "How many of the window's two end steps were held",
        "delay_s": "The mean delay of a held step",
        "delay_share": "All the delay, over the time of the window's ordinary steps",
        "same_rank_share": "The share of held steps in which the most frequent rank was late",
        "delay_cost_s": "All the delay",
        "steady_share": "With a replay: the slowest rank's usual excess of work, over a step",
        "scattered_share": "With a replay: the share of the delay outside its chief phase",
        "unsure": "With a replay: 1 if most of a stage has been slow from the start",
    },
    by_culprit=True,
    symptoms=True,
    size="delay_s",
    overlaps="waits",
    loss=lambda w, subject: loss_on(w, subject, w.late_s * (straggling(w)[1] > 0)[:, None]),
)

_LATE_SHARE = 0.1  # of a step
_SAME_RANK = 0.7
_OFTEN = 10  # steps and a quarter of the window's, or most of a short one


class _Culprits(NamedTuple):
    marked: Mask  # by step and rank
    blame: Seconds  # by rank
    same: float  # the share of the delay that is the worst rank's
    lesser: Mask  # by step and rank: others that are often late, or as late


class Straggler(Detector):
    scopes = (STRAGGLER,)

    def detect(self, window: Window) -> Iterable[Subject]:
        return filter(None, [straggling(window)[0]])

    def blind_spot(self, window: Window) -> str | None:
        phases = window.table.phases
        if isinstance(window, ReplayedWindow):
            return None
        if window.blind:
            return f"No rank can be told from those that wait for it, since {window.blind}."
        if len(window.table.ranks) == 1 or any(
            p.place >= BATCH and p.name != "BATCH" for p in phases
        ):
            return None
        where = " inside a batch" if any(phase.number == DATA for phase in phases) else ""
        return (
            f"A straggler{where} cannot be told from batch times alone, since its peers wait for it"
            " there. Add FORWARD and BACKWARD spans."
        )


def straggling(window: Window) -> tuple[Subject | None, Seconds]:
    """The window's straggler, and the delay of each step. Other detectors allow for them."""
    return window.once(_find)


def _find(window: Window) -> tuple[Subject | None, Seconds]:
    found = None
    if len(window.table.ranks) > 1 and window.median_step_s and not window.blind:
        if isinstance(window, SyncedWindow):
            found = _by_sync(window)
        elif isinstance(window, ReplayedWindow):
            found = _by_replay(window)
    return found or (None, np.zeros_like(window.step_s))


def _by_replay(window: ReplayedWindow) -> tuple[Subject, Seconds] | None:
    excess, ordinary, step_s = window.excess_s, window.ordinary, window.median_step_s
    late = excess.sum(axis=0)
    noise = _work_noise(window, late)
    marked = (late > _limit(window, noise)) & ordinary[:, None]

    steady, during, steady_s, usual_s = steady_delay(window)
    if steady.any():
        high = np.quantile(late[during][:, steady], 0.9, axis=0)
        marked[:, steady] = late[:, steady] > np.where(high > 6 * noise, high / 3, -np.inf)
        marked[:, steady] &= during[:, None]
        marked[:, ~steady] &= late[:, ~steady] > 3 * usual_s.max()
        marked[:, ~steady] &= (late * marked).sum(axis=0)[~steady] > usual_s.max() * during.sum()
    if not marked.any():
        return None

    culprits = _culprits(np.maximum(late, 0), marked)
    removed = excess * culprits.marked
    totals = removed.sum(axis=(1, 2))
    removed[totals < totals.max() / 5] = 0
    # Only the mean, so that a steady rank keeps the noise that any rank has.
    where = (culprits.marked & occurrences(window)[:, :, None])[:, :, steady]
    mean = removed[:, :, steady].sum(axis=1) / np.maximum(where.sum(axis=1), 1)
    whole = culprits.marked[during][:, steady].all(axis=0)
    mean = np.where(whole & (mean != 0), steady_s[:, steady], mean)
    removed[:, :, steady] = mean[:, None] * where
    delays = window.saving_of(removed)
    more = {
        "steady_share": (usual_s * steady).max() / step_s,
        "scattered_share": 1 - totals.max() / totals.clip(min=0).sum(),
        "unsure": float(window.unsure),
    }
    phase = window.phases[int(totals.argmax())].name
    return _subject(window, culprits, delays, phase, more), delays


def _by_sync(window: SyncedWindow) -> tuple[Subject, Seconds] | None:
    late, ordinary, step_s = window.late_s, window.ordinary, window.median_step_s
    # One step must stand out from the noise of so many ranks. Many steps together need not.
    noise = _noise(window)
    marked = late > _limit(window, noise)
    often = (late[ordinary] > _LATE_SHARE * step_s + noise * 0.5).mean(axis=0) > 0.5
    marked[:, often] = late[:, often] > _LATE_SHARE * step_s / 2
    marked &= ordinary[:, None]
    if window.loners.any():
        marked[:, ~window.loners] = False
    if not marked.any():
        return None

    culprits = _culprits(late, marked)
    steps, places = np.nonzero(marked)
    last = None if window.loners.any() else -1
    excess = window.seconds[:last, steps, places] - window.usual_s[:last, steps]
    totals = excess.sum(axis=1)
    causes = np.flatnonzero(totals >= min(totals.max() / 5, totals.max()))
    removed = np.zeros_like(late)
    removed[steps, places] = excess[causes].sum(axis=0)
    delays = window.saving_s(removed, int(causes[-1]))
    held: Mask = marked.max(axis=1)
    if window.meeting_after(int(causes[-1])) == len(window.phases) - 2:
        delays = np.maximum(delays - _hidden_wait(window, held, noise), 0)
    phase = window.phases[int(totals.argmax())]
    if 0 < phase.number < DATA:
        return None
    return _subject(window, culprits, delays, phase.name, {}), delays


def _limit(window: Window, noise: float) -> float:
    ranks = len(window.table.ranks)
    return max(_LATE_SHARE * window.median_step_s, noise * (greatest(ranks) + 1.2))


def _culprits(late: Seconds, marked: Mask) -> _Culprits:
    """If one rank is mostly to blame, those with far less are taken out of `marked`."""
    blame = np.where(marked, late, 0).sum(axis=0)
    worst = int(blame.argmax())
    lead = np.where(marked, late, 0).max(axis=1)
    same = float(lead[marked[:, worst]].sum() / max(lead.sum(), 1e-12))
    least = max(min(_OFTEN, 2 + len(marked) // 3), len(marked) / 4)
    as_late = late > blame[worst] / max(int(marked[:, worst].sum()), 1) * _SAME_RANK
    often = marked & ((marked.sum(axis=0) >= least) | as_late)
    if same >= _SAME_RANK:
        marked[:, blame < blame[worst] / 2] = False
    return _Culprits(marked, blame, same, often & ~marked)


def _subject(
    window: Window, culprits: _Culprits, delays: Seconds, phase: str, more: dict[str, float]
) -> Subject:
    marked, blame, same, lesser = culprits
    held, ordinary = marked.max(axis=1), window.ordinary
    scale = window.scale if held[ordinary][0] else len(held) / ordinary.sum()
    metrics = more | {
        "held_steps": held.sum(),
        "held_share": held.sum() / ordinary.sum(),
        "delay_s": delays.sum() / held.sum(),
        "delay_share": delays.sum() / window.step_s[ordinary].sum(),
        "same_rank_share": same,
        "held_ends": held[ordinary][[0, -1]].sum(),
        "delay_cost_s": delays.sum() * scale,
    }
    places = sorted(np.flatnonzero(marked.any(axis=0)).tolist(), key=lambda place: -blame[place])
    step = int(window.table.steps[delays.argmax()])
    # A chance delay of the same rank, far smaller than the rest, does not stretch its steps.
    telling = held & (delays * delays.sum() >= (delays * delays).sum() / FAINT)
    where = telling if telling.any() else held
    where = where | _also_slow(window, where, places[0], phase)
    subject = subject_over(window, STRAGGLER, metrics, where, places=places, phase=phase, step=step)
    hidden_s = 0.0
    if lesser.any():
        hidden_s = max(_saving_s(window, marked | lesser) - _saving_s(window, marked), 0) * scale
    return replace(subject, extent=Extent.of(window.table, where), hidden_s=hidden_s)


def _saving_s(window: Window, marked: Mask) -> float:
    if isinstance(window, ReplayedWindow):
        return float(window.saving_of(window.excess_s * marked).sum())
    return float(window.saving_s(window.late_s * marked, len(window.phases) - 2).sum())


def _also_slow(window: Window, held: Mask, place: int, phase: str) -> Mask:
    """Steps beside those that it held, in which another rank's delay or save hid its own."""
    named = [each.name == phase for each in window.phases]
    own = window.seconds[named, :, place].sum(axis=0)
    excess = median((own - window.usual_s[named].sum(axis=0))[held])
    beside = np.convolve(held, (1, 1, 1))[1:-1] > 0
    also: Mask = beside & (np.abs(own - median(own[held])) < excess / 2)
    return also


def _work_noise(window: ReplayedWindow, late: Seconds) -> float:
    """The standard deviation of a healthy rank's work.

    Where a few ranks take turns to be late, their changes from step to step are no noise. Those of
    their stage's pace are, and as the median of n ranks it varies about 1.2 / sqrt(n) as much.
    """
    noise = _jitter(late[window.ordinary])
    if (peers := min(map(len, window.stages))) == 1:
        return noise
    pace = (window.seconds - window.excess_s)[window.own][:, window.ordinary].sum(axis=0)
    return min(noise, _jitter(pace) * peers**0.5) if peers <= 8 else noise


def _jitter(series: Seconds) -> float:
    """A standard deviation along the first axis, which neither drift nor a few outliers swell."""
    return 1.05 * float(median(np.abs(np.diff(series, axis=0)))) if len(series) > 1 else 0.0


def _noise(window: SyncedWindow) -> float:
    """The standard deviation of a healthy rank's arrival."""
    arrival = window.arrival_s[window.ordinary]
    if arrival.shape[1] >= 8:
        return float(median(middle(arrival) - middle(arrival, 0.2))) / 0.84
    return 1.19 * _jitter(middle(arrival))


def _hidden_wait(window: Window, held: Mask, noise: float) -> float:
    """How much of a delay the ranks would have spent waiting for each other in any case.

    The last phase has work as well as the wait, and the slowest rank at that work cannot be seen.
    How that work varies can: it is all the time of the rank that comes last.
    """
    work = window.seconds[-1].min(axis=1)[held]
    if len(work) < 8:
        return 0.0
    hidden = min(_jitter(work), 2 * noise)
    ranks = len(window.table.ranks)
    highest = NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25))  # of so many, by Blom
    return highest * (math.hypot(noise, hidden) - noise)
