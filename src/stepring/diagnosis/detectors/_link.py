"""Finds ranks whose transfers take longer than the same transfers between other ranks."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from stepring.diagnosis.detectors._detector import Detector, Scope, Subject, subject_over
from stepring.steps import ReplayedWindow, Window, medians

LINK = Scope(
    "link",
    {
        "link_ratio": "The slow groups' transfers, over those of like groups",
        "link_share": "`link_cost_s` over the window's time",
        "link_cost_s": "What the window would have saved with those transfers like the others",
    },
    by_culprit=True,
    overlaps="nothing",
    symptoms=True,
)

_SLOW_RATIO = 2
_CLOCK_ERROR_S = 0.001
_LASTING_STEPS = 6


class SlowLink(Detector):
    scopes = (LINK,)

    def detect(self, window: Window) -> Iterator[Subject]:
        if not isinstance(window, ReplayedWindow):
            return
        replay, steps = window.replay, len(window.ordinary)
        step = window.table.operations.rows["step"][replay.operation]
        if not len(at := np.flatnonzero(window.ordinary[step])):
            return
        channel, step = replay.calls.rows["channel"][replay.operation[at]], step[at]
        channels, which = np.unique(channel, return_inverse=True)
        # A line is the transfers of one kind between the same ranks, in one step.
        kind = np.unique(replay.kind[at] * steps + step, return_inverse=True)[1]
        _, first, line = np.unique(
            kind * len(channels) + which, return_index=True, return_inverse=True
        )
        own_s = medians(replay.transfer_s[at], line)
        usual_s = medians(own_s[first], kind[first])[line]
        slow = own_s > _SLOW_RATIO * usual_s
        if window.table.clocks.any():
            slow &= own_s > usual_s + replay.by_clocks[at] * _CLOCK_ERROR_S
        # A link is slow step after step, and not now and then.
        used, by_step = np.zeros((2, len(channels), steps), bool)
        used[which, step], by_step[which[slow], step[slow]] = True, True
        used &= by_step.cumsum(axis=1) > 0
        used &= by_step[:, ::-1].cumsum(axis=1)[:, ::-1] > 0
        least = np.maximum(0.8 * used.sum(axis=1), min(_LASTING_STEPS, window.ordinary.sum()))
        slow &= (by_step.sum(axis=1) >= least)[which]
        lost_s = np.bincount(which, (own_s - usual_s) * slow)
        if not lost_s.any():
            return
        slow &= (guilty := lost_s > lost_s.max() / 5)[which]
        transfer_s = replay.transfer_s.copy()
        transfer_s[at] = np.maximum(transfer_s[at] - (own_s - usual_s) * slow, 0)
        cost_s = (replay.real_s - replay.run(transfer_s=transfer_s)).sum()
        where = np.bincount(step[slow], minlength=steps) > 0
        scale = window.scale if where[window.ordinary][0] else steps / window.ordinary.sum()
        metrics = {
            "link_ratio": own_s[slow].sum() / max(usual_s[slow].sum(), 1e-9),
            "link_share": cost_s / window.step_s[window.ordinary].sum(),
            "link_cost_s": cost_s * scale,
        }
        # Where several groups are slow, the ranks that most of them have in common.
        groups = {frozenset(replay.calls.members(each)) for each in channels[guilty].tolist()}
        counts = Counter(place for group in groups for place in group)
        places = sorted(place for place, count in counts.items() if count == max(counts.values()))
        yield subject_over(window, LINK, metrics, where, places=places, phase="COMM", shared=True)
