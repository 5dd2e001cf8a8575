"""Measures the window as a whole, and each rank in it."""

import re
from collections.abc import Iterator

from stepring.diagnosis.detectors._detector import Detector, Scope, Subject, subject_over
from stepring.diagnosis.detectors._straggler import straggling
from stepring.model import SECOND
from stepring.steps import BATCH, DATA, Window

WINDOW = Scope(
    "window",
    {
        "steps": "Steps in the window",
        "ranks": "Ranks in the window",
        "window_s": "The window's wall time",
        "step_s": "The median step, from the end of one batch to the end of the next",
        "data_s": "The median rank's wait for input in an ordinary step",
        "forward_s": "The same for `FORWARD`",
        "backward_s": "The same for `BACKWARD`",
        "optimizer_s": "The same for `OPTIMIZER`",
        "between_s": "The same for time outside batches and all other spans",
        "data_share": "`data_s` over the time of an ordinary step",
        "compute_share": "The same for all time inside batches",
        "data_cost_s": "What the window would have saved with no wait for input",
    },
    waits={"data_cost_s": "DATA"},
)
RANK = Scope(
    "rank",
    {
        "late_s": "By how much the rank trailed the median one in an ordinary step",
    },
    by_culprit=True,
)


class WholeWindow(Detector):
    scopes = (WINDOW,)

    def detect(self, window: Window) -> Iterator[Subject]:
        yield subject_over(window, WINDOW, _metrics(window))


class EachRank(Detector):
    scopes = (RANK,)

    def detect(self, window: Window) -> Iterator[Subject]:
        for place, late_s in enumerate(window.late_s[window.ordinary].mean(axis=0)):
            yield subject_over(window, RANK, {"late_s": late_s}, places=[place])


def _metrics(window: Window) -> dict[str, float]:
    table, ordinary = window.table, window.ordinary
    step_s = float(window.step_s[ordinary].mean())
    metrics = {
        "steps": len(table.steps),
        "ranks": len(table.ranks),
        "window_s": (int(table.end_ns[-1]) - table.start_ns) / SECOND,
        "step_s": window.median_step_s,
    }
    in_batches = 0.0
    for phase, mean in zip(window.phases, window.usual_s[:, ordinary].mean(axis=1), strict=True):
        in_batches += mean * (phase.place >= BATCH)
        name = re.sub(r"\W", "_", phase.name.lower(), flags=re.ASCII)
        if phase.number != phase.place:
            metrics[f"span_{name}_s"] = mean
        elif name in ("data", "forward", "backward", "optimizer", "between"):
            metrics[f"{name}_s"] = metrics.get(f"{name}_s", 0) + mean
    if (index := window.index_of(DATA)) is None or not step_s:
        return metrics
    # The quickest rank's wait is not the job's: it is the last to arrive that counts.
    saved = window.usual_s[index, ordinary].sum()
    straggler, _ = straggling(window)
    chronic = straggler is not None and straggler.metrics["held_share"] > 0.25
    if index + 1 < len(window.phases) and not chronic:
        saved = max(saved, window.saving_s(window.seconds[index], index).sum())
    return metrics | {
        "data_share": metrics["data_s"] / step_s,
        "compute_share": in_batches / step_s,
        "data_cost_s": saved * window.scale,
    }
