"""Finds batches of unequal size: a rank that is slow forward is then slow backward too."""

from collections.abc import Iterator

import numpy as np

from stepring.diagnosis.detectors._detector import Detector, Scope, Subject, subject_over
from stepring.steps import BACKWARD, FORWARD, ReplayedWindow, Window

WORK = Scope(
    "work",
    {
        "work_correlation": "Of a rank's forward and backward times, against its stage's in a step",
        "work_share": "`work_cost_s` over the window's time",
        "work_cost_s": "What the window would have saved with each step's work shared evenly",
    },
)


class WorkImbalance(Detector):
    scopes = (WORK,)

    def detect(self, window: Window) -> Iterator[Subject]:
        passes = [i for i, each in enumerate(window.phases) if each.number in (FORWARD, BACKWARD)]
        if not isinstance(window, ReplayedWindow) or len(passes) < 2:
            return
        uneven = np.zeros_like(window.seconds)
        for places in window.stages:
            work = window.seconds[passes][:, :, places]
            work -= work[:, window.ordinary].mean(axis=1, keepdims=True)  # that is a straggler's
            for index, own in zip(passes, work, strict=True):
                uneven[index][:, places] = own - own.mean(axis=1, keepdims=True)
        forward, backward = uneven[passes][:, window.ordinary].astype(float)
        if not (scale := np.sqrt((forward * forward).sum() * (backward * backward).sum())):
            return
        cost_s = window.saving_of(uneven).sum()
        metrics = {
            "work_correlation": (forward * backward).sum() / scale,
            "work_share": cost_s / window.step_s[window.ordinary].sum(),
            "work_cost_s": cost_s * window.scale,
        }
        yield subject_over(window, WORK, metrics)
