"""Measures how long checkpoints block training, and whether some ranks take longer."""

from collections.abc import Iterator

import numpy as np

from stepring.diagnosis.detectors._detector import Detector, Scope, Subject, subject_over
from stepring.model import SECOND
from stepring.steps import Mask, Signal, Window, middle

CHECKPOINT = Scope(
    "checkpoint",
    {
        "checkpoints": "Steps that followed a checkpoint",
        "checkpoint_s": "The time for which they blocked the slowest rank",
        "checkpoint_share": "That, over the time since the last checkpoint of an earlier window",
    },
)
SKEW = Scope(
    "checkpoint_skew",
    {
        **CHECKPOINT.metrics,
        "checkpoint_ratio": "The slowest rank's time over the median of the ranks that saved",
        "checkpoint_skew_s": "What the slow ranks added to `checkpoint_s`",
        "checkpoint_skew_share": "That, over the same time as `checkpoint_share`",
    },
    by_culprit=True,
)


class Checkpoints(Detector):
    scopes = (CHECKPOINT, SKEW)
    signals = (Signal("CHECKPOINT", "minor_saves", "sum", "stepring.minor"),)
    _since_last_s = 0.0

    def detect(self, window: Window) -> Iterator[Subject]:
        table = window.table
        elapsed_s = (table.end_ns - table.start_ns) / SECOND + self._since_last_s
        self._since_last_s = float(elapsed_s[-1])
        if (index := table.phase("CHECKPOINT")) is None:
            return
        blocked = table.seconds[index]
        saved: Mask = blocked.max(axis=1) > 0
        interval_s = float(elapsed_s[np.flatnonzero(saved)[-1]])
        self._since_last_s -= interval_s
        longest = float(blocked.max(axis=1).sum())
        metrics = {
            "checkpoints": float(saved.sum()),
            "checkpoint_s": longest,
            "checkpoint_share": longest / max(interval_s, longest),
        }
        yield subject_over(window, CHECKPOINT, metrics, saved, phase="CHECKPOINT")

        # A rank that leaves the writing to others is no measure of how long it takes.
        by_rank = blocked.sum(axis=0) * ~table.columns["minor_saves"].any(axis=0)
        if np.count_nonzero(by_rank) > 1:
            typical = float(middle(by_rank[by_rank > 0]))
            slow = by_rank > (typical + by_rank.max()) / 2
            skew_s = longest - float(np.where(slow, 0, blocked).max(axis=1).sum())
            metrics |= {
                "checkpoint_ratio": by_rank.max() / typical,
                "checkpoint_skew_s": skew_s,
                "checkpoint_skew_share": skew_s / max(interval_s, longest),
            }
            places = np.argsort(-by_rank)[: max(slow.sum(), 1)]
            yield subject_over(window, SKEW, metrics, saved, places=places, phase="CHECKPOINT")
