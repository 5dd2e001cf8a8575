"""Finds the ranks that keep the rest waiting, and what that costs."""

import math
from collections.abc import Iterable
from statistics import NormalDist

import numpy as np

from stepring.diagnosis.detectors._detector import FAINT, Detector, Scope, Subject, subject_over
from stepring.steps import BATCH, DATA, Mask, Seconds, Window, middle

STRAGGLER = Scope(
    "straggler",
    {
        "held_steps": "Steps in which some ranks reached the synchronisation well after the rest",
        "held_share": "Those, over the window's ordinary steps",
        "held_ends": "How many of the window's two end steps were held",
        "delay_s": "The mean delay of a held step",
        "delay_share": "All the delay, over the time of the window's ordinary steps",
        "same_rank_share": "The share of held steps in which the most frequent rank was late",
        "delay_cost_s": "All the delay",
    },
    by_culprit=True,
    symptoms=True,
    size="delay_s",
)

_LATE_SHARE = 0.1  # of a step
_SAME_RANK = 0.7


class Straggler(Detector):
    scopes = (STRAGGLER,)

    def detect(self, window: Window) -> Iterable[Subject]:
        return filter(None, [straggling(window)[0]])

    def blind_spot(self, window: Window) -> str | None:
        phases = window.table.phases
        if len(window.table.ranks) == 1 or any(
            p.place >= BATCH and p.name != "BATCH" for p in phases
        ):
            return None
        where = " inside a batch" if any(phase.number == DATA for phase in phases) else ""
        return (
            f"A straggler{where} cannot be told from batch times alone, since its peers wait for it"
            " there. Add FORWARD and BACKWARD spans."
        )


def straggling(window: Window) -> tuple[Subject | None, Seconds]:
    """The window's straggler, and the delay of each step. Other detectors allow for them."""
    return window.once(_find)


def _find(window: Window) -> tuple[Subject | None, Seconds]:
    late, ordinary, step_s = window.late_s, window.ordinary, window.median_step_s
    none = None, np.zeros_like(window.step_s)
    if late.shape[1] == 1 or not step_s:
        return none
    # One step must stand out from the noise of so many ranks. Many steps together need not.
    noise = _noise(window)
    limit = max(_LATE_SHARE * step_s, noise * (math.sqrt(2 * math.log(late.shape[1])) + 1.2))
    marked = late > limit
    often = (late[ordinary] > _LATE_SHARE * step_s + noise * 0.5).mean(axis=0) > 0.5
    marked[:, often] = late[:, often] > _LATE_SHARE * step_s / 2
    marked &= ordinary[:, None]
    if window.loners.any():
        marked[:, ~window.loners] = False
    if not marked.any():
        return none

    blame = np.where(marked, late, 0).sum(axis=0)
    worst = int(blame.argmax())
    lead = np.where(marked, late, 0).max(axis=1)
    same = float(lead[marked[:, worst]].sum() / lead.sum())
    if same >= _SAME_RANK:
        marked[:, blame < blame[worst] / 2] = False
    steps, places = np.nonzero(marked)
    last = None if window.loners.any() else -1
    excess = window.seconds[:last, steps, places] - window.usual_s[:last, steps]
    totals = excess.sum(axis=1)
    causes = np.flatnonzero(totals >= min(totals.max() / 5, totals.max()))
    removed = np.zeros_like(late)
    removed[steps, places] = excess[causes].sum(axis=0)
    delays = window.saving_s(removed, int(causes[-1]))
    held: Mask = marked.max(axis=1)
    if window.meeting_after(int(causes[-1])) == len(window.phases) - 2:
        delays = np.maximum(delays - _hidden_wait(window, held, noise), 0)
    phase = window.phases[int(totals.argmax())]
    if 0 < phase.number < DATA:
        return none

    metrics = {
        "held_steps": held.sum(),
        "held_share": held.sum() / ordinary.sum(),
        "delay_s": delays.sum() / held.sum(),
        "delay_share": delays.sum() / window.step_s[ordinary].sum(),
        "same_rank_share": same,
        "held_ends": held[ordinary][[0, -1]].sum(),
        "delay_cost_s": delays.sum() * window.scale,
    }
    culprits = sorted(set(places.tolist()), key=lambda place: -blame[place])
    step = int(window.table.steps[delays.argmax()])
    # A chance delay of the same rank, far smaller than the rest, does not stretch its steps.
    telling = held & (delays * delays.sum() >= (delays * delays).sum() / FAINT)
    subject = subject_over(
        window, STRAGGLER, metrics, telling, places=culprits, phase=phase.name, step=step
    )
    return subject, delays


def _noise(window: Window) -> float:
    """The standard deviation of a healthy rank's arrival."""
    arrival = window.arrival_s[window.ordinary]
    if arrival.shape[1] >= 8:
        return float(np.median(middle(arrival) - middle(arrival, 0.2))) / 0.84
    changes = np.abs(np.diff(middle(arrival)))
    return float(np.median(changes)) * 1.25 if len(changes) else 0.0


def _hidden_wait(window: Window, held: Mask, noise: float) -> float:
    """How much of a delay the ranks would have spent waiting for each other in any case.

    The last phase has work as well as the wait, and the slowest rank at that work cannot be seen.
    How that work varies can: it is all the time of the rank that comes last.
    """
    work = window.seconds[-1].min(axis=1)[held]
    if len(work) < 8:
        return 0.0
    hidden = min(float(np.median(np.abs(np.diff(work)))) * 1.05, 2 * noise)
    ranks = len(window.table.ranks)
    greatest = NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25))  # of so many, by Blom
    return greatest * (math.hypot(noise, hidden) - noise)
