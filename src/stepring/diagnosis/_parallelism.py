"""Adds up what the replay says of the job as a whole."""

from dataclasses import dataclass

import numpy as np

from stepring.steps import ReplayedWindow


@dataclass(frozen=True)
class ReplayTotals:
    real_s: float = 0.0
    ideal_s: float = 0.0  # with every rank and transfer at the usual pace
    communication_s: float = 0.0
    bubble_s: float = 0.0

    @classmethod
    def of(cls, window: ReplayedWindow) -> "ReplayTotals":
        replay, work_s = window.replay, window.ideal_work_s()
        real_s, free_s = replay.real_s.sum(), np.zeros_like(replay.transfer_s)
        bubble_s = 0.0
        if replay.calls.paired.any():  # what an even pipeline with instant transfers still idles
            bubble_s = replay.run(work_s, free_s).sum() - work_s.sum() / len(window.table.ranks)
        return cls(
            float(real_s),
            float(replay.run(work_s, replay.usual_transfer_s).sum()),
            float(real_s - replay.run(transfer_s=free_s).sum()),
            float(max(bubble_s, 0)),
        )

    def __add__(self, other: "ReplayTotals") -> "ReplayTotals":
        return ReplayTotals(*map(sum, zip(vars(self).values(), vars(other).values(), strict=True)))
