"""Shares out a window's lost seconds among its facts, and finds them in the lead rank's time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from stepring.diagnosis._facts import Fact
from stepring.diagnosis.detectors import Subject
from stepring.model import SECOND
from stepring.model.report import Claim
from stepring.steps import (
    BATCH,
    CHECKPOINT,
    DATA,
    VALIDATION,
    Mask,
    Phase,
    ReplayedWindow,
    SyncedWindow,
    Window,
)

_BUCKETS = {CHECKPOINT: "checkpoint", VALIDATION: "validation", DATA: "input"}
_PERIODS = 16  # for each doubling of the time since the first claim
_LEAST_WAIT = 0.25  # of a step
_MEET_WITHIN = 8  # steps

Claims = dict[tuple[str, str, int], Claim]  # by kind, bucket and period


def merged(claims: Claims, more: Iterable[Claim]) -> Claims:
    """Later periods are longer, so that a long run has few. Steps are redone in the early ones."""
    claims = dict(claims)
    for each in more:
        first_ns = next(iter(claims.values()), each).start_ns
        period = int(_PERIODS * math.log2(1 + max(each.start_ns - first_ns, 0) / SECOND))
        key = each.kind, each.bucket, period
        known = claims.get(key, each._replace(seconds=0))
        claims[key] = known._replace(
            start_ns=min(known.start_ns, each.start_ns),
            end_ns=max(known.end_ns, each.end_ns),
            seconds=known.seconds + each.seconds,
        )
    return claims


@dataclass
class Claimer:
    """Is given each window of an attempt once, in order."""

    _chronic_s: float | None = None  # the least that a step has lost in ways that add up

    def share_out(self, lead: Lead, facts: list[Fact]) -> list[Fact]:
        """Where facts overlap, the surer one, and then the one of higher priority, has the time."""
        steps = len(lead.window.ordinary)
        rest = ("growth", "anything")  # these have what the others leave
        order = sorted(
            range(len(facts)),
            key=lambda i: (
                facts[i].subject.scope.overlaps in rest and facts[i].rule.bucket is None,
                not facts[i].holds,
                facts[i].rule.bucket is not None,
            ),
        )
        taken, by_rule = defaultdict[str, float](float), defaultdict[object, float](float)
        facts = list(facts)
        for index in order:
            fact = facts[index]
            rule, subject = fact.rule, fact.subject
            group: str = "waits" if rule.bucket else subject.scope.overlaps
            where = lead.steps_of(subject)
            if subject.scope.one_off and not lead.window.ordinary[where].any():
                group = "apart"  # no other fact is measured in its step
            overlap_s = taken[group] - by_rule[group, rule] * subject.scope.one_off
            if group == "growth":
                overlap_s += max(taken["nothing"] - (self._chronic_s or 0) * steps, 0)
            elif group == "anything":
                overlap_s = sum(taken.values())
            elif group == "nothing":
                overlap_s = 0
            parts = lead.parts(fact, where)
            if (total_s := sum(parts.values())) > overlap_s:
                taken[group] += total_s - overlap_s
                by_rule[group, rule] += total_s - overlap_s
                taken["nothing"] += subject.hidden_s  # which a slowdown has not allowed for
                kind, kept = rule.bucket or rule.type, 1 - overlap_s / total_s
                spread = lead.spread(subject, where, total_s)
                if group in ("waits", "nothing") and not subject.scope.one_off and where[0]:
                    spread += lead.in_warmup(where)
                claims = (
                    Claim(kind, bucket, start_ns, end_ns, seconds * kept * share)
                    for start_ns, end_ns, share in spread
                    for bucket, seconds in parts.items()
                    if seconds > 0
                )
                facts[index] = fact._replace(claims=tuple(claims))
        step_s = taken["nothing"] / steps
        self._chronic_s = step_s if self._chronic_s is None else min(self._chronic_s, step_s)
        return facts


class Lead:
    """A window, as the rank whose time is the job's spent it."""

    def __init__(self, window: Window, *, gaps_productive: bool) -> None:
        self.window = window
        self._gaps_productive = gaps_productive
        # What the job lost without the lead having to wait shows after its last batch.
        totals = window.seconds.sum(axis=(0, 1), dtype=float)
        behind_s = float(totals.max() - totals[0]) * isinstance(window, SyncedWindow)
        self._unwaited_s = behind_s if behind_s > window.median_step_s else 0

    def steps_of(self, subject: Subject) -> Mask:
        ends = self.window.table.end_ns
        first_ns = subject.end_ns - 1 if subject.scope.one_off else subject.start_ns
        where: Mask = (ends > first_ns) & (ends <= subject.end_ns)
        return where

    def parts(self, fact: Fact, where: Mask) -> dict[str, float]:
        """Its cost by bucket, less what the bucket that its rule names has already."""
        window, subject = self.window, fact.subject
        if fact.rule.bucket == "input" and (index := window.index_of(DATA)) is not None:
            waits = window.seconds[index][window.ordinary]
            longest_s, own_s = (float(x.sum()) * window.scale for x in (waits.max(1), waits[:, 0]))
            return {"productive": max(min(fact.cost_s, longest_s) - own_s, 0)}
        aside = any(each.aside and each.name == subject.phase for each in window.phases)
        if fact.rule.bucket or aside:
            return {}
        left_s, parts = fact.cost_s + subject.hidden_s, defaultdict[str, float](float)
        for index, seconds in self._spent(fact, where):
            parts[self._bucket(window.phases[index])] += (seconds := min(max(seconds, 0), left_s))
            left_s -= seconds
        if subject.ranks:
            parts["other"] += (seconds := min(self._unwaited_s, left_s))
            self._unwaited_s -= seconds
            left_s -= seconds
        parts["productive"] += left_s
        return parts

    def spread(self, subject: Subject, where: Mask, lost_s: float) -> list[tuple[int, int, float]]:
        """When it was lost, by shares. That matters only where some steps may have been redone."""
        table = self.window.table
        at = np.flatnonzero(where & self.window.ordinary)
        if table.attempt == 1 or len(at) < 2:
            return [(subject.start_ns, subject.end_ns, 1.0)]
        step_s = self.window.step_s[at].astype(float)
        excess = np.maximum(step_s - step_s.mean() + lost_s / len(at), 0) + 1e-12
        edges = np.append(table.start_ns, table.end_ns)
        count, total = min(len(at), _PERIODS), excess.sum()
        size, longer = divmod(len(at), count)
        cuts = [part * size + min(part, longer) for part in range(count + 1)]
        return [
            (int(edges[at[low]]), int(edges[at[end - 1] + 1]), float(excess[low:end].sum() / total))
            for low, end in pairwise(cuts)
        ]

    def in_warmup(self, where: Mask) -> list[tuple[int, int, float]]:
        """What has gone on from the first steps went on there too. A replay has allowed for it."""
        table = self.window.table
        if not table.warmup or not isinstance(self.window, SyncedWindow):
            return []
        share = min(table.warmup, _MEET_WITHIN) / max(int(where.sum()), _MEET_WITHIN)
        return [(table.start_ns - 1, table.start_ns, share)]

    def unfound(self) -> Iterator[Claim]:
        """Losses that take no finding to show."""
        yield from self._warming_up()
        yield from self._waits_aside()

    def _warming_up(self) -> Iterator[Claim]:
        """The steps that no window has. The ledger sees to the very first."""
        window, table = self.window, self.window.table
        counted = [self._bucket(each) == "productive" for each in table.phases]
        if table.warmup_s is not None and window.ordinary.any():
            usual_s = table.seconds[counted, :, 0].sum(axis=0)[window.ordinary][:_MEET_WITHIN].max()
            excess = table.warmup_s[counted, 1:].sum(axis=0) - usual_s
            if (lost_s := float(excess[excess > _LEAST_WAIT * window.median_step_s].sum())) > 0:
                yield Claim("warmup", "productive", table.start_ns - 1, table.start_ns, lost_s)

    def _waits_aside(self) -> Iterator[Claim]:
        """For the ranks that took longer than the lead over a checkpoint or validation."""
        window, table = self.window, self.window.table
        if not any(each.aside for each in table.phases):
            return
        counted = [self._bucket(each) == "productive" for each in table.phases]
        spent = table.seconds[counted, :, 0].sum(axis=0, dtype=float)
        usual_s = np.median(spent[window.ordinary]) * (not window.ordinary.all())
        # It waits, if at all, when the ranks next meet, which may be in the next window.
        longer = np.maximum(spent - usual_s, 0)[::-1].cumsum()[::-1]
        longer[-_MEET_WITHIN:] = np.inf
        for phase, seconds in zip(table.phases, table.seconds, strict=True):
            if phase.aside:
                waits = np.minimum(seconds.max(axis=1) - seconds[:, 0], longer)
                if (wait_s := waits[waits > _LEAST_WAIT * window.median_step_s].sum()) > 0:
                    first, last = table.end_ns[np.flatnonzero(waits)[[0, -1]]].tolist()
                    yield Claim(self._bucket(phase), "productive", first - 1, last, float(wait_s))

    def _spent(self, fact: Fact, where: Mask) -> Iterator[tuple[int, float]]:
        """By phase, how much of its cost the lead may have spent there."""
        window, subject = self.window, fact.subject
        named = subject.by_phase or {subject.phase or "": 1.0}
        shared = not subject.ranks or len(window.table.ranks) == 1
        waits_for_rank = subject.scope.overlaps == "waits"
        for index, phase in enumerate(window.phases):
            own = window.seconds[index, where, 0]
            if shared:
                yield index, min(float(own.sum()), fact.cost_s * named.get(phase.name, 0))
            elif self._bucket(phase) != "productive" and not phase.aside and waits_for_rank:
                # Whoever is to blame, what the lead spent beyond its peers it did not wait.
                if isinstance(window, ReplayedWindow):
                    yield index, float(window.excess_s[index, where, 0].sum())
                elif index + 1 < len(window.phases):
                    yield index, float((own - window.usual_s[index, where]).sum())
        if not shared and not isinstance(window, ReplayedWindow):
            waits = window.seconds[-1, where]
            yield len(window.phases) - 1, float((waits[:, 0] - waits.min(axis=1)).sum())

    def _bucket(self, phase: Phase) -> str:
        if phase.number in _BUCKETS:
            return _BUCKETS[phase.number]
        if phase.name in ("BETWEEN", "BATCH") and phase.number == phase.place:
            return "productive" if self._gaps_productive else "other"
        return "productive" if phase.place >= BATCH or phase.number < 0 else "other"
