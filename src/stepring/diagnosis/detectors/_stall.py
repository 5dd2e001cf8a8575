"""Names the step, phase and rank of each step that stands out for its length."""

from collections.abc import Iterator

import numpy as np

from stepring.diagnosis.detectors._detector import Detector, Loss, Scope, Subject
from stepring.diagnosis.detectors._unattributed import samples_in
from stepring.model import SECOND
from stepring.steps import BATCH, DATA, FORWARD, OPTIMIZER, Window


def _loss(window: Window, subject: Subject) -> Loss:
    table = window.table
    stall = next(each for each in window.stalls if table.end_ns[each.at] == subject.end_ns)
    own, alike = np.zeros((2, len(table.steps)))
    own[stall.at] = stall.excess_s
    for each in window.stalls:
        alike[each.at] = each.excess_s * (each.place in (stall.place, None))
    place = -1 if subject.rank is None else int(np.searchsorted(table.ranks, subject.rank))
    return Loss(own, np.full(len(own), place), "neighbours", alike=alike, recurs=stall.recurring)


STALL = Scope(
    "stall",
    {
        "stall_s": "By how much one step exceeded those like it",
        "recurring": "1 if at least 4 of the window's steps, and 8%, stalled in that phase",
    },
    by_culprit=True,
    one_off=True,
    symptoms=True,
    loss=_loss,
    overlaps="waits",
)


class Stalls(Detector):
    scopes = (STALL,)

    def detect(self, window: Window) -> Iterator[Subject]:
        table = window.table
        for stall in window.stalls:
            index, excess_s, where, place, recurring = stall
            phase = window.phases[where]
            # A rank seen alone may only have been waiting for one that is out of view.
            if len(table.ranks) == 1 and (
                table.all_ranks or phase.number in (DATA, FORWARD, OPTIMIZER)
            ):
                place = 0
            step = int(table.steps[index])
            if where < window.carried and phase.place >= BATCH:
                step = int(table.steps[index - 1]) if index else table.step_before
            ranks = [] if place is None else [int(table.ranks[place])]
            yield Subject(
                STALL,
                {"stall_s": excess_s, "recurring": float(recurring)},
                (step, step),
                int(table.end_ns[index]) - int(float(window.step_s[index]) * SECOND),
                int(table.end_ns[index]),
                rank=next(iter(ranks), None),
                ranks=ranks,
                phase=phase.name,
                step=step,
                samples=samples_in(window, stall),
            )
