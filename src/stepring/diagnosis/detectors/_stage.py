"""Finds a stage of a pipeline that has more work than the others."""

from collections.abc import Iterator

import numpy as np

from stepring.diagnosis.detectors._detector import Detector, Scope, Subject, subject_over
from stepring.steps import DATA, ReplayedWindow, Window, middle

STAGE = Scope(
    "stage",
    {
        "stage_ratio": "The busiest stage's work, input aside, over the median stage's",
        "stage_share": "`stage_cost_s` over the window's time",
        "stage_cost_s": "What the window would have saved with the stages even",
    },
    by_culprit=True,
    overlaps="nothing",
)


class StageImbalance(Detector):
    scopes = (STAGE,)

    def detect(self, window: Window) -> Iterator[Subject]:
        if not isinstance(window, ReplayedWindow) or len(window.stages) < 2:
            return
        counted = window.own & [phase.number != DATA for phase in window.phases]
        # As the stage's healthy ranks do it, so that a straggler does not count twice.
        healthy = (window.seconds - window.excess_s)[:, window.ordinary].mean(axis=1)
        work = healthy[:, [places[0] for places in window.stages]] * counted[:, None]
        busiest = int(work.sum(axis=0).argmax())
        others = np.delete(work, busiest, axis=1)
        usual = middle(others)
        excess, places = work[:, busiest] - usual, window.stages[busiest]
        removed = np.zeros_like(window.seconds)
        removed[:, :, places] = np.maximum(excess, 0)[:, None, None]
        # Layers can only be moved. One rank's excess in one phase is more likely a delay.
        if len(places) > 1 or excess.max() < 0.85 * np.maximum(excess, 0).sum():
            removed -= removed.mean(axis=2, keepdims=True)
        cost_s = window.saving_of(removed).sum()
        metrics = {
            "stage_ratio": work[:, busiest].sum() / max(usual.sum(), 1e-9),
            "stage_share": cost_s / window.step_s[window.ordinary].sum(),
            "stage_cost_s": cost_s * window.scale,
        }
        phase = window.phases[int(excess.argmax())].name
        yield subject_over(window, STAGE, metrics, places=places, phase=phase, shared=True)
