"""Joins the facts of an attempt's windows into findings, in memory that does not grow with them."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping

from stepring._words import ranges
from stepring.diagnosis._claims import merged
from stepring.diagnosis._facts import Fact
from stepring.diagnosis.detectors import FAINT, HANG, CollectiveHang
from stepring.model import SECOND
from stepring.model.report import Finding
from stepring.run import Process

_MOST_RANGES = 64
_MOST_STACKS = 256
_BEYOND_NOISE_S = 5.0  # what a finding must cost if it is within noise and has no cause
_MAY_YET_END = 0.3  # the confidence in a hang that is only long work


class FindingBuilder:
    """One rule's facts about one culprit."""

    def __init__(self, fact: Fact, window: int, steps: int) -> None:
        subject = fact.subject
        weight = int(fact.cost_s * 1e9) + 1
        self.worst = fact
        self.count = 1
        self.symptoms = {each.kind: each for each in fact.symptoms}
        self._symptom_weights = Counter(dict.fromkeys(self.symptoms, weight))
        self._explanation = fact.explanation
        self.cost_s = fact.cost_s
        self.claims = merged({}, fact.claims)
        self._plain_s = fact.cost_s * (not subject.within_noise)
        self._extent = subject.extent
        self.window_steps = steps
        self.last_window = window
        self.start_ns, self.end_ns = subject.start_ns, subject.end_ns
        ends = [hit.step for hit in (*self._extent.first[:1], *self._extent.last[:1])]
        self.steps = [(min(ends or subject.steps), max(ends or subject.steps))]
        self._name = f"{subject.steps[0]}:{'' if subject.rank is None else subject.rank}"
        self.blame = Counter(dict.fromkeys(subject.ranks, 2 * weight))
        self.phases = Counter({subject.phase: weight})
        self.samples = Counter(subject.samples)
        self._scores = (
            (fact.severity * steps, fact.confidence * steps, steps) if fact.holds else (0, 0, 0)
        )
        if subject.rank is not None:
            self.blame[subject.rank] += weight

    def take(self, other: FindingBuilder) -> None:
        """Lists and counters are replaced, not changed, so that a shallow copy is a true one."""
        runs_on = other.last_window - self.last_window <= other.count
        joint = [(self.steps[-1][1], other.steps[0][0])]
        joined = runs_on and not self.worst.subject.scope.one_off
        if self._is_faint_beside(other):
            self.steps, self.start_ns, self.end_ns = other.steps, other.start_ns, other.end_ns
            self._extent = other._extent
        elif not other._is_faint_beside(self):
            self.steps = _union([*self.steps, *other.steps, *(joint if joined else ())])
            self._extent = self._extent.union(other._extent)
            self.start_ns = min(self.start_ns, other.start_ns)
            self.end_ns = max(self.end_ns, other.end_ns)
        if other.worst.rule is self.worst.rule:
            self.worst = max(self.worst, other.worst, key=lambda fact: (fact.holds, fact.cost_s))
        self.symptoms = self.symptoms | other.symptoms
        self._symptom_weights = self._symptom_weights + other._symptom_weights
        self._explanation += other._explanation
        self.count += other.count
        self.cost_s += other.cost_s
        self.claims = merged(self.claims, other.claims.values())
        self._plain_s += other._plain_s
        self.window_steps += other.window_steps
        self.last_window = max(self.last_window, other.last_window)
        self.blame, self.phases = self.blame + other.blame, self.phases + other.phases
        if other.samples:
            self.samples = Counter(dict((self.samples + other.samples).most_common(_MOST_STACKS)))
        a, b = self._scores, other._scores
        self._scores = a[0] + b[0], a[1] + b[1], a[2] + b[2]

    @property
    def is_noise(self) -> bool:
        small = 2 * self._plain_s < self.cost_s < _BEYOND_NOISE_S
        return small and not self._explanation.verdict()

    def _place(self) -> tuple[list[tuple[int, int]], int, int]:
        """Its steps, start and end. A short range of its own was found alone, and is no stray."""
        steps, start_ns, end_ns = list(self.steps), self.start_ns, self.end_ns
        if self._extent.hits:
            first, last = self._extent.without_strays()
            if steps[0][0] <= first.step <= steps[0][1]:
                steps[0], start_ns = (first.step, steps[0][1]), first.start_ns
            if steps[-1][0] <= last.step <= steps[-1][1]:
                steps[-1], end_ns = (steps[-1][0], last.step), last.end_ns
        return steps, start_ns, end_ns

    def _is_faint_beside(self, other: FindingBuilder) -> bool:
        size = self.worst.subject.scope.size
        own, others = (each.worst.metrics.get(size, 0) for each in (self, other))
        return not self.worst.holds and own * FAINT < others

    def concerns(self, fact: Fact) -> bool:
        rule, subject = fact.rule, fact.subject
        if rule is not self.worst.rule:
            return False
        if not subject.scope.by_culprit:
            return True
        own, other = self.worst.explanation, fact.explanation
        if subject.scope.one_off and own.evident_cause != other.evident_cause:
            return False
        culprits = subject.ranks if subject.rank is None else [subject.rank]
        same = any(rank in self.blame for rank in culprits) if self.blame else not culprits
        return subject.phase in self.phases and (same or rule.pattern == "rotating")

    def describe(
        self,
        attempt: int,
        processes: Mapping[int, Process],
        *,
        device_time: bool,
        ongoing: bool = False,
    ) -> Finding:
        fact = self.worst
        rule, subject = fact.rule, fact.subject
        most = max(self.blame.values(), default=0)
        rotating = rule.pattern == "rotating"
        ranks = sorted(rank for rank, blame in self.blame.items() if rotating or blame > most / 4)
        rank = None if rotating or subject.rank is None else self.blame.most_common(1)[0][0]
        # A hang may name a rank of which nothing was seen.
        host_of = {each: processes[each].host if each in processes else None for each in ranks}
        hosts = set(host_of.values())
        host = host_of[rank] if rank is not None else hosts.pop() if len(hosts) == 1 else None
        phase = self.phases.most_common(1)[0][0] or fact.wait
        severity, confidence, steps = self._scores
        values = {
            **fact.metrics,
            **fact.evidence,
            "who": _who(ranks, host if len(hosts) <= 1 else None),
            "rank": rank,
            "host": host,
            "phase": phase,
            "step": subject.step,
            "cost_s": self.cost_s,
            "count": self.count,
        }
        symptoms = [  # that came with a third of the cost, and so by no mere chance
            each
            for kind, each in self.symptoms.items()
            if rank is not None and self._symptom_weights[kind] >= self.phases.total() / 3
        ]
        meanwhile = f" Meanwhile {', and '.join(each.words for each in symptoms)}." * bool(symptoms)
        evidence = fact.evidence | {each.metric: each.value for each in symptoms}
        if isinstance(subject, CollectiveHang):
            meanwhile, evidence = f" {subject.words}", subject.metrics | evidence
        advice, cause = rule.advice(values), None
        if verdict := self._explanation.verdict():
            cause, evidence = verdict.cause, evidence | {"cause_share": verdict.share}
            meanwhile = f" {verdict.words}{meanwhile}"
            advice = f"{advice} {verdict.advice}" if rule.own_advice else verdict.advice
            if verdict.ends_by_itself and subject.scope is HANG:
                confidence = min(confidence, _MAY_YET_END * steps)
        on_device = any("stepring.accelerator" in p.facts["about"] for p in processes.values())
        stretches, start_ns, end_ns = self._place()
        return Finding(
            id=f"{rule.id}:{attempt}:{self._name}",
            type=rule.type,
            rule=rule.id,
            rank=rank,
            ranks=tuple(ranks),
            host=host,
            phase=phase,
            pattern=rule.pattern,
            attempt=attempt,
            step=subject.step,
            steps=tuple(stretches),
            count=self.count,
            start_ns=start_ns,
            end_ns=end_ns,
            severity=round(severity / steps, 3),
            confidence=round(confidence / steps, 3),
            cost_s=self.cost_s,
            ongoing=ongoing,
            upper_bound=on_device and fact.wait is not None and not device_time,
            evidence=evidence,
            symptoms=tuple(each.kind for each in symptoms),
            tags=rule.tags,
            summary=rule.summary(values) + meanwhile,
            advice=advice,
            cause=cause,
            bucket=rule.bucket,
        )


def _union(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """In order. The last takes in all that are past the limit."""
    union: list[tuple[int, int]] = []
    for first, last in sorted(span for span in spans if span[0] <= span[1]):
        if union and (first <= union[-1][1] + 1 or len(union) == _MOST_RANGES):
            union[-1] = union[-1][0], max(union[-1][1], last)
        else:
            union.append((first, last))
    return union


def _who(ranks: list[int], host: str | None) -> str:
    if not ranks:
        return "The job"
    listed = ranges(ranks)
    who = f"Rank{'s' * (len(ranks) > 1)} {listed}" if len(listed) < 40 else f"{len(ranks):,} ranks"
    return f"{who} on {host}" if host else who


class FindingSet:
    def __init__(self) -> None:
        self._found: list[FindingBuilder] = []
        self._doubtful: list[FindingBuilder] = []  # runs of windows in which only `adjoining` held

    def copy(self) -> FindingSet:
        twin = FindingSet()
        twin._found = list(map(copy.copy, self._found))
        twin._doubtful = list(map(copy.copy, self._doubtful))
        return twin

    def add(self, facts: list[Fact], window: int, steps: int) -> None:
        doubtful, self._doubtful = self._doubtful, []
        for fact in facts:
            finding = FindingBuilder(fact, window, steps)
            if (
                before := next((each for each in doubtful if each.concerns(fact)), None)
            ) is not None:
                doubtful.remove(before)
                before.take(finding)
                finding = before
            known = next((each for each in self._found if each.concerns(fact)), None)
            if known is not None and (fact.holds or known.last_window == window - 1):
                known.take(finding)
            else:
                (self._found if fact.holds else self._doubtful).append(finding)

    def settled(self, steps: int) -> list[FindingBuilder]:
        """`steps` is how many were analysed."""
        cost_ns = sum(each.cost_s for each in self._found) * SECOND
        found = [
            copy.copy(each)
            for each in self._found
            if not each.is_noise
            if not each.worst.rule.overall
            or (each.window_steps > steps / 2 and cost_ns < (each.end_ns - each.start_ns) / 10)
        ]
        for rotating in [each for each in found if each.worst.rule.pattern == "rotating"]:
            for each in list(found):  # a window that happened to fall within one rank's turn
                rule = each.worst.rule
                alike = rule.type == rotating.worst.rule.type and rule.pattern == "fixed"
                brief = each.count <= min(2 * len(each.steps), rotating.count)
                if alike and each.phases.keys() == rotating.phases.keys() and brief:
                    rotating.take(each)
                    found.remove(each)
        return found
