"""Compares a window's steps with its training's best so far."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from stepring.diagnosis.detectors._detector import Detector, Loss, Scope, Subject, subject_over
from stepring.diagnosis.detectors._extent import Extent
from stepring.diagnosis.detectors._straggler import straggling
from stepring.steps import DATA, Mask, Seconds, Window


def _loss(window: Window, subject: Subject) -> Loss:
    delays = straggling(window)[1].astype(float)
    growth = (window.step_s - delays - subject.metrics["baseline_s"]) * window.ordinary
    return Loss(growth, np.full(len(growth), -1), "past", delays)


SLOWDOWN = Scope(
    "slowdown",
    {
        "baseline_s": "The least mean step of the attempt's earlier windows, or of its first steps",
        "slowdown_ratio": "The mean step, less any straggler's delay, over `baseline_s`",
        "slowdown_cost_s": "The window's time beyond `baseline_s` a step",
        "slowdown_data_share": "How much of the growth is in the wait for input",
        "slowdown_noise_ratio": "The growth, over the mean change from one step to the next",
    },
    loss=_loss,
    overlaps="growth",
)

_BASELINE_STEPS = 16
_SUPERLINEAR = 1.5  # the power of a batch's size that its time may grow by, as with attention
_OTHER_SIZE = 1.2
_NOISE = 2  # times the mean change from step to step


class Slowdown(Detector):
    scopes = (SLOWDOWN,)

    def __init__(self) -> None:
        self._baseline_s: float | None = None
        self._baseline_phases: dict[int, float] = {}
        self._baseline_size = 0.0
        self._training = 0

    def detect(self, window: Window) -> Iterator[Subject]:
        if window.table.training != self._training:
            self._training, self._baseline_s = window.table.training, None
        clean = (window.step_s - straggling(window)[1])[window.ordinary]
        usual, sizes = window.usual_s[:, window.ordinary], window.table.sizes[window.ordinary]

        def phases(count: int) -> dict[int, float]:
            numbers = (each.number for each in window.phases)
            return dict(zip(numbers, usual[:, :count].mean(axis=1).tolist(), strict=True))

        if self._baseline_s is None:
            if len(clean) < _BASELINE_STEPS:
                return
            self._baseline_s = float(clean[:_BASELINE_STEPS].mean())
            self._baseline_phases = phases(_BASELINE_STEPS)
            self._baseline_size = _mean_size(sizes[:_BASELINE_STEPS])
        mean_s, now, size = float(clean.mean()), phases(len(clean)), _mean_size(sizes)
        change = size / self._baseline_size if size and self._baseline_size else 1
        larger = max(change, 1)
        baseline_s = self._baseline_s * larger
        if mean_s <= self._baseline_s * larger**_SUPERLINEAR or not baseline_s:
            resized = not 1 / _OTHER_SIZE < change < _OTHER_SIZE
            better = mean_s <= self._baseline_s * change or not baseline_s
            if len(clean) >= _BASELINE_STEPS and (better or resized):
                self._baseline_s, self._baseline_phases, self._baseline_size = mean_s, now, size
            return
        growth = {n: each - self._baseline_phases.get(n, 0) * larger for n, each in now.items()}
        jitter_s = max(_jitter(clean), 1e-9)
        metrics = {
            "baseline_s": baseline_s,
            "slowdown_ratio": mean_s / baseline_s,
            "slowdown_cost_s": (mean_s - baseline_s) * len(window.step_s),
            "slowdown_data_share": min(max(growth.get(DATA, 0) / (mean_s - baseline_s), 0), 1),
            "slowdown_noise_ratio": (mean_s - baseline_s) / jitter_s,
        }
        phase = max(window.phases, key=lambda each: growth[each.number]).name
        grown = {each.name: growth[each.number] / (mean_s - baseline_s) for each in window.phases}
        subject = subject_over(window, SLOWDOWN, metrics, phase=phase)
        noisy = metrics["slowdown_noise_ratio"] < _NOISE
        slower = window.ordinary.copy()
        slower[window.ordinary] = _stretch(clean - baseline_s)
        extent = Extent.of(window.table, slower)
        yield replace(subject, by_phase=grown, within_noise=noisy, extent=extent)


def _stretch(growth_s: Seconds) -> Mask:
    """The steps in a row that hold the growth, since it need not begin or end with the window."""
    level_s = float(growth_s.mean())
    for _ in range(2):  # the second time by the growth of the first stretch, which is truer
        sums = np.concatenate(([0], np.cumsum(growth_s - level_s / 2)), dtype=float)
        end = int((sums - np.minimum.accumulate(sums)).argmax()) or len(growth_s)
        start = int(sums[:end].argmin())
        level_s = float(growth_s[start:end].mean())
    at = np.arange(len(growth_s))
    return (start <= at) & (at < end)


def _jitter(step_s: Seconds) -> float:
    """From a step to a like one: while gradients accumulate, that is some steps later."""
    lags = range(1, min(len(step_s) // 2, _BASELINE_STEPS) + 1)
    sums = [np.add.reduce(np.abs(step_s[n:] - step_s[:-n])) for n in lags]
    counts = len(step_s) - np.array(lags, step_s.dtype)
    return float((np.array(sums) / counts).min()) if sums else 0


def _mean_size(sizes: Seconds) -> float:
    known = sizes[sizes > 0]
    return float(known.mean(dtype=float)) if len(known) else 0.0
