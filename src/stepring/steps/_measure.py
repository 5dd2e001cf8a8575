"""Chooses how a window is measured, by what was recorded of its collectives."""

import math

import numpy as np

from stepring.steps._calls import COMM
from stepring.steps._replay import Replay
from stepring.steps._replayed import measure_replayed
from stepring.steps._synced import measure_synced
from stepring.steps._table import CHANGES, Signal, StepTable
from stepring.steps._window import Memory, Window

# A COMM span with no attributes says nothing of who met whom, and is a phase like any other.
REPLAY_SIGNALS = (Signal(COMM, overlay="described"), Signal(CHANGES))

_MOST_ERROR = 0.25  # of the replayed time, against the real


def measure(table: StepTable, memory: Memory) -> Window:
    operations, why = table.operations, "no collective was recorded"
    calls = operations.named(COMM)
    ops = set()
    if recorded := calls.any() and (calls := calls & (operations.text_numbers("op") >= 0)).any():
        replay = _replay(table)
        if isinstance(replay, Replay):
            return measure_replayed(table, replay, memory)
        why = replay
        ops = {operations.texts[each] for each in np.unique(operations.text_numbers("op")[calls])}
    sizes = {axis: len(set(each.tolist())) for axis, each in table.axes.items()}
    # One synchronisation a step can be found from the times alone. Many cannot.
    plain = ops.isdisjoint(("send", "recv")) and all(
        size == 1 or axis.startswith("dp") for axis, size in sizes.items()
    )
    return measure_synced(table, memory, why if recorded or not plain else None, blind=not plain)


def _replay(table: StepTable) -> Replay | str:
    """Or why there can be none."""
    if (table.operations.values("enqueued") > 0).any():
        return "its collectives run on devices, and the host sees them only being enqueued"
    laid_out = math.prod(int(each.max()) + 1 for each in table.axes.values())
    if not table.whole or max(int(table.ranks[-1]) + 1, laid_out) > len(table.ranks):
        return "some of its ranks are not in view"
    if any(each.min() < 0 for each in table.axes.values()):
        return "some of its ranks have recorded no `RANK_LAYOUT`, or one with other axes"
    replay = Replay(table)
    if replay.cyclic:
        return "its collectives have the ranks wait for each other in a circle"
    if replay.played.mean() <= 0.5:
        return "some collectives have no match on the ranks of their `group`, or on their `peer`"
    real_s = table.seconds[:, replay.played].sum(axis=(0, 1), dtype=float).mean()
    if abs(replay.real_s.sum() - real_s) > _MOST_ERROR * real_s + np.median(replay.real_s):
        return "its ranks also wait for each other outside the recorded collectives"
    return replay
