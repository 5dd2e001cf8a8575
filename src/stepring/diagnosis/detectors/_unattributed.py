"""Measures the time that is in no span, and gathers the stacks that were sampled in it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from stepring._words import percent
from stepring.diagnosis.detectors._detector import (
    Detector,
    Scope,
    Subject,
    Surroundings,
    subject_over,
)
from stepring.model import SECOND
from stepring.model.report import awaits_work, commonest_place, waits_on
from stepring.run import frames_of
from stepring.steps import (
    BACKWARD,
    COMM,
    FORWARD,
    LAST_PHASE,
    OPTIMIZER,
    Mask,
    Numbers,
    ReplayedWindow,
    Signal,
    Stall,
    Window,
)

_SAMPLE = "PYTHON_STACK"
_PAUSES = ("GC", "COMPILE")
_SAMPLES_REMEMBERED = 64  # later windows have too few to be judged alone
_NOTABLE_SHARE, _NOTABLE_S = 0.15, 0.005

GAPS = Scope(
    "gaps",
    {
        "gap_s": "A step's mean time in no span, less pauses, stalls and waits for other ranks",
        "gap_share": "That, over the time of a step",
        "gap_cost_s": "All such time in the window",
        "gap_samples": "How many recent stack samples fell in it, up to 64",
        "gap_place_share": "The share of them that one function has, or 0 if it is a framework's",
        "gap_wait_share": "The share that were waiting on a queue or a lock",
        "gap_on_device": "1 if the time may be a wait for a device, whose own times are unknown",
    },
    waits={"gap_cost_s": "BETWEEN"},
    overlaps="nothing",
)


class Gaps(Detector):
    scopes = (GAPS,)
    signals = tuple(Signal(name) for name in (_SAMPLE, *_PAUSES))

    def __init__(self) -> None:
        self._recent: list[tuple[str, ...]] = []
        self._doubt: str | None = None

    def examine(self, window: Window, around: Surroundings) -> Iterator[Subject]:
        table, rows = window.table, window.table.operations.rows
        self._doubt = None
        if not (gaps := _gaps(window)):
            return
        seconds = window.seconds[gaps].sum(axis=0, dtype=float)
        # The other ranks may have been waiting for the one that has least.
        place = int(seconds.sum(axis=0).argmin())
        inside = rows["place"] == place
        inside &= _among(rows["phase"], [window.phases[each].number for each in gaps])
        stalls = [each for each in window.stalls if each.phase in gaps]  # findings of their own
        stalled = [_step_of(window, each) for each in stalls]
        sampled = _sampled(window, inside & ~_among(rows["step"], stalled))
        self._recent = (self._recent + sampled)[-max(_SAMPLES_REMEMBERED, len(sampled)) :]
        recent = Counter(each for each in self._recent if not awaits_work(each))

        total_s = seconds.min(axis=1).sum() - sum(each.excess_s for each in stalls)
        total_s -= _spent_s(window, _PAUSES, inside)
        awaited_s = total_s * (1 - recent.total() / len(self._recent)) if self._recent else 0
        if not isinstance(window, ReplayedWindow):  # which has taken them out
            awaited_s = max(awaited_s, _spent_s(window, (COMM,), inside))
        total_s = max(total_s - awaited_s, 0)

        ranks = around.ranks.values()
        where, count = commonest_place(recent), max(recent.total(), 1)
        metrics = {
            "gap_s": total_s / len(table.steps),
            "gap_share": min(total_s / max(float(window.step_s.sum()), 1e-9), 1),
            "gap_cost_s": total_s,
            "gap_samples": min(recent.total(), _SAMPLES_REMEMBERED),
            "gap_place_share": where.share if where and not where.in_framework else 0,
            "gap_wait_share": sum(n for stack, n in recent.items() if waits_on(stack)) / count,
            "gap_on_device": any("stepring.accelerator" in each.facts["about"] for each in ranks)
            and not any(each.facts["device_steps"] for each in ranks),
        }
        notable = metrics["gap_share"] >= _NOTABLE_SHARE and metrics["gap_s"] >= _NOTABLE_S
        if notable and metrics["gap_on_device"]:
            self._doubt = (
                f"{percent(metrics['gap_share'])} of each step is in no span"
                + (f", most often at {where.frame}" if where else "")
                + ". It counts as productive, since it may be a wait for the device, as in"
                " loss.item(). The option device_timing tells; if it loads data, put it in a DATA"
                " span."
            )
        largest = max(gaps, key=lambda each: window.seconds[each, :, place].sum())
        subject = subject_over(window, GAPS, metrics, phase=window.phases[largest].name)
        yield replace(subject, samples=Counter(s for s in sampled if not awaits_work(s)))

    def blind_spot(self, window: Window) -> str | None:
        return self._doubt


def samples_in(window: Window, stall: Stall) -> Counter[tuple[str, ...]]:
    """Those of its culprit, if it was in a gap."""
    if stall.phase not in _gaps(window):
        return Counter()
    rows = window.table.operations.rows
    inside = rows["step"] == _step_of(window, stall)
    inside &= rows["phase"] == window.phases[stall.phase].number
    if stall.place is not None:
        inside &= rows["place"] == stall.place
    return Counter(each for each in _sampled(window, inside) if not awaits_work(each))


def _among(values: Numbers, some: list[int]) -> Mask:
    return np.isin(values, some) if len(values) else np.zeros(0, bool)


def _step_of(window: Window, stall: Stall) -> int:
    """Its place in the table, whose steps are not timed from a synchronisation."""
    return stall.at - (stall.phase < window.carried)


def _gaps(window: Window) -> list[int]:
    """The phases that no span covers. The rest of a batch is one only if all its parts have one."""
    numbers = {each.number for each in window.phases}
    if LAST_PHASE in numbers:  # any further spans of the program's own are not told from gaps
        return []
    names = ("BETWEEN", "BATCH") if {FORWARD, BACKWARD, OPTIMIZER} <= numbers else ("BETWEEN",)
    return [i for i, p in enumerate(window.phases) if p.name in names and p.number == p.place]


def _sampled(window: Window, inside: Mask) -> list[tuple[str, ...]]:
    operations = window.table.operations
    if not (chosen := inside & operations.named(_SAMPLE)).any():
        return []
    numbers = operations.text_numbers("stepring.stack")[chosen].tolist()
    return [frames_of(operations.texts[each]) for each in numbers if each > 0]


def _spent_s(window: Window, names: tuple[str, ...], inside: Mask) -> float:
    if not inside.any():
        return 0.0
    operations = window.table.operations
    chosen = inside & np.logical_or.reduce([operations.named(name) for name in names])
    return float(operations.rows["wait_ns"][chosen].sum(dtype=float)) / SECOND
