"""Finds the rank that waits longest for input or, in a pipeline, the stages."""

from collections.abc import Iterator

import numpy as np

from stepring.diagnosis.detectors._detector import (
    Detector,
    Loss,
    Scope,
    Subject,
    loss_on,
    subject_over,
)
from stepring.steps import DATA, ReplayedWindow, Window, middle


def _loss(window: Window, subject: Subject) -> Loss:
    waits = window.seconds[window.index_of(DATA) or 0]
    return loss_on(window, subject, (waits - middle(waits)[:, None]) * window.ordinary[:, None])


INPUT = Scope(
    "input",
    {
        "slowest_data_s": "The longest mean wait for input of any rank",
        "data_ratio": "That, over the median rank's",
        "imbalance_cost_s": "What the window would have saved had that rank waited as others do",
        "by_stage": "1 in a pipeline, where those compare the stages' healthy ranks",
    },
    by_culprit=True,
    loss=_loss,
    overlaps="waits",
)


class InputImbalance(Detector):
    scopes = (INPUT,)

    def detect(self, window: Window) -> Iterator[Subject]:
        index = window.index_of(DATA)
        if index is None or index + 1 == len(window.phases) or len(window.table.ranks) == 1:
            return
        if window.blind:
            return
        waits, by_stage = window.seconds[index], False
        if isinstance(window, ReplayedWindow) and len(window.stages) > 1:
            waits, by_stage = waits - window.excess_s[index], True
        means = waits[window.ordinary].mean(axis=0)
        slowest, typical = float(means.max()), float(middle(means))
        places = means.argmax(keepdims=True)
        if by_stage:  # often the first reads the input, and the last the labels
            places = np.flatnonzero(means >= (slowest + typical) / 2)
        removed = np.zeros_like(waits)
        removed[:, places] = means[places] - typical
        metrics = {
            "slowest_data_s": slowest,
            "data_ratio": slowest / max(typical, 1e-6),
            "imbalance_cost_s": window.saving_s(removed, index).sum() * window.scale,
            "by_stage": by_stage,
        }
        yield subject_over(window, INPUT, metrics, places=places, phase="DATA", shared=True)
