"""Finds delays that no one step shows, but that are there in many: in some phase, by a t-test."""

import math
from typing import NamedTuple

import numpy as np

from stepring.steps import Mask, ReplayedWindow, Seconds

_LEAST_SHARE = 0.03  # of a step
_PLAIN_SHARE = 0.25  # each step shows so large a delay, and so where it began
_LEAST_STEPS = 8


class Steady(NamedTuple):
    ranks: Mask
    steps: Mask  # in which they were slow
    phase_s: Seconds  # by phase and rank: the mean excess of those steps in which the phase occurs
    step_s: Seconds  # by rank: the same for the whole of a step


def greatest(count: int) -> float:
    """About the greatest of so many draws of noise, in standard deviations."""
    return math.sqrt(2 * math.log(count))


def occurrences(window: ReplayedWindow) -> Mask:
    """By phase and step. While gradients accumulate, not every step has every phase."""
    occurs: Mask = (window.seconds.max(axis=2) > 0) & window.ordinary
    return occurs


def steady_delay(window: ReplayedWindow) -> Steady:
    """In the whole window or, if it began or ended there, in the window's last or first steps."""
    occurs = occurrences(window)[:, :, None]
    counts = np.maximum(occurs.sum(axis=1), 1)
    # Each step's excess is over its quicker ranks, so even a healthy rank has some.
    usual_s = window.steady_s * window.ordinary.sum() / counts
    excess = window.excess_s * occurs
    excess = (excess + (usual_s - excess.sum(axis=1) / counts)[:, None]) * occurs
    whole = _test(window, excess, occurs, window.ordinary, 1.5)
    phase, place = np.unravel_index(window.steady_s.argmax(), usual_s.shape)
    edge = _likeliest_edge(excess[phase, :, place], occurs[phase, :, 0]) & window.ordinary
    if edge.sum() > 0.8 * window.ordinary.sum():
        return whole
    part = _test(window, excess, occurs, edge, 2.5)  # the best of many, so it must be surer
    rest = _test(window, excess, occurs, window.ordinary & ~edge, 1.5)
    faint = 3 * rest.step_s[place] < part.step_s[place] < _PLAIN_SHARE * window.median_step_s
    return part if faint and part.ranks.any() else whole


def _test(
    window: ReplayedWindow, excess: Seconds, occurs: Mask, steps: Mask, margin: float
) -> Steady:
    excess, occurs = excess[:, steps], occurs[:, steps]
    counts = np.maximum(occurs.sum(axis=1), 1)
    means = excess.sum(axis=1) / counts
    errors = np.sqrt((((excess - means[:, None]) * occurs) ** 2).sum(axis=1)) / counts
    # A shorter window, such as a job's last, can only continue a finding.
    least = np.clip(window.ordinary.sum() // 2, 3, _LEAST_STEPS)
    sure = (means > (greatest(means.size) + margin) * errors) & (counts >= least)
    shares = means * counts / max(int(steps.sum()), 1)
    step_s, sure_s = shares.sum(axis=0), (shares * sure).sum(axis=0)
    ranks = np.minimum(step_s, sure_s) >= _LEAST_SHARE * window.median_step_s
    return Steady(ranks, steps, means, step_s)


def _likeliest_edge(excess: Seconds, occurs: Mask) -> Mask:
    """The first or the last steps, whichever a constant delay fits best."""
    sums, counts = (np.stack([each.cumsum(), each[::-1].cumsum()]) for each in (excess, occurs))
    fit = sums / np.sqrt(np.maximum(counts, 1))
    last, length = np.unravel_index(fit.argmax(), fit.shape)
    edge: Mask = np.arange(len(excess)) <= length
    return edge[::-1] if last else edge
