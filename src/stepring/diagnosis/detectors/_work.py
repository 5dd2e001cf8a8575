"""Finds batches of unequal size: a rank that is slow forward is then slow backward too."""

from collections.abc import Iterator

import numpy as np

from stepring.diagnosis.detectors._detector import Detector, Scope, Subject, subject_over
from stepring.steps import BACKWARD, FORWARD, ReplayedWindow, Window

WORK = Scope(
    "work",
    {
        "work_correlation": "Of the times of a rank's forward and backward passes",
        "work_share": "`work_cost_s` over the window's time",
        "work_cost_s": "What the window would have saved with all batches of one size",
    },
    overlaps="waits",
)


class WorkImbalance(Detector):
    scopes = (WORK,)

    def detect(self, window: Window) -> Iterator[Subject]:
        if not isinstance(window, ReplayedWindow):
            return
        replay, passes = window.replay, []
        even_s = replay.work_s.copy()
        for number in (FORWARD, BACKWARD):
            own = (replay.phase == window.index_of(number)) & window.ordinary[replay.step]
            place = replay.place[own]
            means = np.bincount(place, even_s[own]) / np.maximum(np.bincount(place), 1)
            even_s[own] = means[place]  # the rank's own, so that a straggler stays one
            cell = place * len(window.ordinary) + replay.step[own]
            passes.append((cell, replay.work_s[own] - even_s[own]))
        (forward_cell, forward), (backward_cell, backward) = passes
        # By step, and by microbatch where those pair up.
        size = len(window.ordinary) * len(window.table.ranks)
        sums = np.bincount(forward_cell, forward, size), np.bincount(backward_cell, backward, size)
        pairs = [sums, *[(forward, backward)] * np.array_equal(forward_cell, backward_cell)]
        cost_s = (replay.real_s - replay.run(even_s)).sum()
        correlation = max(x @ y / max(np.sqrt((x @ x) * (y @ y)), 1e-30) for x, y in pairs)
        # Only the share of the variation that both passes have is the batches' doing.
        cost_s *= np.sqrt(max(correlation, 0))
        metrics = {
            "work_correlation": correlation,
            "work_share": cost_s / window.step_s[window.ordinary].sum(),
            "work_cost_s": cost_s * window.scale,
        }
        yield subject_over(window, WORK, metrics)
