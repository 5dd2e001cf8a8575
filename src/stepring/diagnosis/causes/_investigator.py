"""Shows each cause what happened on the culprit while a subject's time was lost."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from stepring.diagnosis.causes._cause import Cause, Clue
from stepring.diagnosis.causes._counters import Stretch
from stepring.diagnosis.causes._events import Events, Names, Timed, Usual, in_window, timed
from stepring.diagnosis.causes._explanation import Clues, Explanation, Horizon, Inquiry, scaled
from stepring.diagnosis.causes._past import Past, remembered
from stepring.diagnosis.causes._registry import CAUSES
from stepring.diagnosis.detectors import HANG, Loss, Subject
from stepring.model import SECOND
from stepring.run import Process, Samples
from stepring.steps import Window, WindowReader

_Item = TypeVar("_Item")

_MOST_RANKS = 8  # whose counters are read, of the culprits and of their peers
_SAMPLES_BEFORE = 7
_PARTS_OF_PAST = 5
_LONGEST_HANG_NS = 60 * SECOND  # its start stands for the rest
_DELIVERY_NS = 10 * SECOND
_NEVER = 1 << 63
_LONGEST_REUSE_NS = 30 * SECOND
_NONE = Usual(0, 0)


class _Reused(NamedTuple):
    inquiry: Inquiry
    since_ns: int  # when the loss began
    until_ns: int


class Investigator:
    """One for an attempt. Its members are replaced, not changed, so a shallow copy will do."""

    def __init__(self, samples: Samples) -> None:
        self._samples, self._horizon = samples, Horizon()
        self._past: Past | None = None
        self._began_ns = 0
        self._left_over: tuple[bytes, Mapping[Names, Timed]] = b"", {}
        self._events: Mapping[Names, tuple[Timed, ...]] = {}
        self._inquiries: dict[object, _Reused] = {}

    def advance(self, now_ns: int, *, running: bool) -> None:
        """Once the ranks have ended, no more samples are waited for."""
        self._horizon.likely_ns = now_ns - 2 * self._samples.interval_ns if running else _NEVER
        self._horizon.ns = self._horizon.likely_ns - _DELIVERY_NS

    def enter(self, window: Window) -> None:
        """Is given each window once, in order, before it is asked about."""
        table, count = window.table, len(window.table.steps)
        texts = table.operations.texts
        seen = [each.events for each in CAUSES if any(event in texts for event in each.events)]
        found = {names: each for names in seen if len((each := in_window(window, names)).steps)}
        ranks, left_over = self._left_over
        events: dict[Names, tuple[Timed, ...]] = {}
        if ranks == table.ranks.tobytes():
            events = {names: (each,) for names, each in left_over.items()}
        later = {}
        for names, each in found.items():
            events[names] = (*events.get(names, ()), each.where(each.steps < count))
            if len((last := each.where(each.steps == count)).steps):
                later[names] = last._replace(steps=last.steps * 0)
        self._events, self._left_over = events, (table.ranks.tobytes(), later)
        self._past = remembered(self._past, window, found)
        self._began_ns = self._began_ns or table.start_ns
        since_ns = table.start_ns - _LONGEST_REUSE_NS
        self._inquiries = {
            k: each for k, each in self._inquiries.items() if each.until_ns > since_ns
        }

    def explain(
        self,
        window: Window,
        subject: Subject,
        cost_s: float,
        symptoms: Mapping[str, float],
        ranks: Mapping[int, Process],
    ) -> Explanation:
        cost_s = max(cost_s, 1e-9)  # a user's rule may give none
        loss = subject.scope.loss and subject.scope.loss(window, subject)
        if not loss or (lost_s := float(loss.by_step.sum())) <= 0:
            return Explanation(cost_s)
        shape = len(window.table.steps), len(window.table.ranks)

        def events(names: Names) -> Events | None:
            if names not in self._events or (loss.against == "past" and self._past is None):
                return None
            past = self._past if loss.against == "past" else None
            return Events(self._events[names], shape, loss, past and past.events.get(names, _NONE))

        found = [*_in_events(events), *((c, c.in_symptoms(symptoms, subject)) for c in CAUSES)]
        clues = scaled(_clues(found, lost_s), cost_s / lost_s)
        processes = [ranks[rank] for rank in window.table.ranks.tolist()]
        if (stretch := self._stretch(window, loss, processes)) is None:
            return Explanation(cost_s, clues)
        return Explanation(cost_s, clues, ((self._inquiry(subject, stretch), cost_s),))

    def _inquiry(self, subject: Subject, stretch: Stretch) -> Inquiry:
        """While a loss goes on, one look stands for more and more of the next windows."""
        start_ns = stretch.start_ns
        culprit = subject.rank if len(stretch.lost_s) == 1 else None
        key = subject.scope, culprit, stretch.brief and start_ns
        known = self._inquiries.get(key)
        if known is None or start_ns > known.until_ns:
            since_ns = start_ns if known is None else known.since_ns
            until_ns = start_ns + min((start_ns - since_ns) // 3, _LONGEST_REUSE_NS)
            inquiry = Inquiry(stretch, self._samples, self._horizon)
            known = self._inquiries[key] = _Reused(inquiry, since_ns, until_ns)
        return known.inquiry

    def explain_hang(self, subject: Subject, reader: WindowReader) -> Explanation:
        processes, start_ns, end_ns = reader.processes, subject.start_ns, subject.end_ns
        if subject.scope is not HANG or (lost_s := (end_ns - start_ns) / SECOND) <= 0:
            return Explanation()
        place = next((at for at, each in enumerate(processes) if each.rank == subject.rank), -1)
        if place < 0 and subject.rank is not None:  # nothing was seen of it
            return Explanation(lost_s)
        latest, loss = reader.latest(), Loss(np.array([lost_s]), np.array([place]), "past")

        def events(names: Names) -> Events | None:
            found = timed(latest, names, start_ns, end_ns)
            found = found._replace(steps=found.steps * 0).where(found.seconds > 0)
            return Events((found,), (1, len(processes)), loss, _NONE) if len(found.steps) else None

        clues = _clues(_in_events(events), lost_s)
        end_ns = min(end_ns, start_ns + _LONGEST_HANG_NS)
        culprits = [processes[place]] if place >= 0 else _some(processes)
        lost = dict.fromkeys(culprits, (end_ns - start_ns) / SECOND)
        stretch = Stretch(start_ns, end_ns, False, lost, True, 0, 0, past=self._before(start_ns))
        inquiry = Inquiry(stretch, self._samples, self._horizon)
        return Explanation(lost_s, clues, ((inquiry, lost_s),))

    def _stretch(self, window: Window, loss: Loss, processes: list[Process]) -> Stretch | None:
        table, past = window.table, self._past
        start_ns, end_ns, inside = table.start_ns, int(table.end_ns[-1]), slice(None)
        lost = loss.by_step if loss.alike is None else loss.alike
        if brief := loss.against == "neighbours" and not loss.recurs:
            # A burst is shared out over all the time between the samples on either side of it.
            at, margin_ns = int(loss.by_step.argmax()), self._samples.interval_ns
            start_ns = int(table.end_ns[at]) - int(float(window.step_s[at]) * SECOND) - margin_ns
            end_ns = int(table.end_ns[at]) + margin_ns
            first, last = np.searchsorted(table.end_ns, [start_ns, end_ns]).tolist()
            inside = slice(first, last + 1)
        if (seconds := (end_ns - start_ns) / SECOND) <= 0:
            return None
        step_s, lost_s = window.step_s[inside].astype(float), float(lost[inside].sum())
        places = loss.places[inside]
        if shared := bool((loss.places[loss.by_step > 0] < 0).any()):
            culprits = dict.fromkeys(_some(processes), lost_s)
            peers: Sequence[Process] = ()
        else:
            by_place = np.bincount(places, lost[inside], len(processes))
            worst = np.argsort(-by_place)[:_MOST_RANKS].tolist()
            culprits = {processes[at]: float(by_place[at]) for at in worst if by_place[at] > 0}
            peers = _some([processes[at] for at in np.flatnonzero(by_place <= 0).tolist()])
        stretch = Stretch(start_ns, end_ns, brief, culprits, shared, 0, 1)
        if peers and not brief:
            apart = ~window.ordinary & (lost <= 0)
            others_s = np.maximum(step_s[apart] - window.median_step_s, 0).sum()
            return replace(stretch, peers=peers, others_s=float(others_s))
        if brief:
            usual_s, edges = window.median_step_s, self._before(start_ns + margin_ns // 2)
        elif past is None or past.end_ns >= end_ns:
            return None
        else:
            usual_s, length_ns = past.step_s, past.end_ns - past.start_ns
            parts = range(_PARTS_OF_PAST + 1)
            edges = [past.start_ns + length_ns * part // _PARTS_OF_PAST for part in parts]
        others_s = max(float((step_s - usual_s).sum()) - lost_s, 0)
        progress = max(1 - (lost_s + others_s) / seconds, 0)
        return replace(stretch, past=edges, others_s=others_s, progress=progress)

    def _before(self, end_ns: int) -> list[int]:
        """The edges of the samples up to then, but for the start-up."""
        interval_ns = self._samples.interval_ns
        edges = (end_ns - count * interval_ns for count in range(_SAMPLES_BEFORE, -1, -1))
        return sorted({max(each, self._began_ns) for each in edges})


def _in_events(events: Callable[[Names], Events | None]) -> Iterable[tuple[Cause, Clue | None]]:
    for cause in CAUSES:
        if cause.events and (found := events(cause.events)):
            yield cause, cause.in_events(found)


def _clues(found: Iterable[tuple[Cause, Clue | None]], lost_s: float) -> Clues:
    return {
        cause: clue._replace(seconds=min(clue.seconds, lost_s))
        for cause, clue in found
        if clue and clue.seconds > 0
    }


def _some(items: Sequence[_Item]) -> Sequence[_Item]:
    return items[:: len(items) // (_MOST_RANKS + 1) + 1]
