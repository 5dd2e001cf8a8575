"""Finds the rank that waits longest for input."""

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
    },
    by_culprit=True,
    loss=_loss,
)


class InputImbalance(Detector):
    scopes = (INPUT,)

    def detect(self, window: Window) -> Iterator[Subject]:
        index = window.index_of(DATA)
        if index is None or index + 1 == len(window.phases) or len(window.table.ranks) == 1:
            return
        if window.blind or (isinstance(window, ReplayedWindow) and len(window.stages) > 1):
            return  # only some stages read input
        waits = window.seconds[index]
        means = waits[window.ordinary].mean(axis=0)
        worst, typical = int(means.argmax()), float(middle(means))
        removed = np.zeros_like(waits)
        removed[:, worst] = means[worst] - typical
        metrics = {
            "slowest_data_s": means[worst],
            "data_ratio": means[worst] / max(typical, 1e-6),
            "imbalance_cost_s": window.saving_s(removed, index).sum() * window.scale,
        }
        yield subject_over(window, INPUT, metrics, places=[worst], phase="DATA")
