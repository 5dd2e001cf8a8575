"""Asks the rules about subjects."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from stepring.analysis._catalog import is_of_steps
from stepring.analysis._rules import Rule, RuleSet
from stepring.analysis._subjects import Subject


class Symptom(NamedTuple):
    """Something wrong with a culprit's device, at the same time."""

    kind: str
    metric: str
    value: float
    words: str


class Fact(NamedTuple):
    """One rule's word on one subject."""

    rule: Rule
    subject: Subject
    holds: bool  # if not, it counts only next to a window in which the rule holds
    severity: float
    confidence: float
    cost_s: float
    evidence: dict[str, float]
    metrics: Mapping[str, float]  # all that the rule could see
    symptoms: tuple[Symptom, ...] = ()


def apply_rules(rules: RuleSet, subjects: Iterable[Subject]) -> list[Fact]:
    """A rule that holds silences the later ones that have a tag which it suppresses."""
    by_scope: dict[str, list[tuple[Subject, dict[str, float]]]] = {}
    shared: dict[str, float] = {}
    for subject in subjects:
        if subject.scope == "window":
            shared = {k: v for k, v in subject.metrics.items() if is_of_steps(k)}
        by_scope.setdefault(subject.scope, []).append((subject, shared | subject.metrics))

    facts: list[Fact] = []
    suppressing: set[Rule] = set()
    for rule in rules.rules:
        if any(each.removes(rule) for each in suppressing):
            continue
        for subject, metrics in by_scope.get(rule.scope, ()):
            if (outcome := rule.apply(metrics)) is not None:
                facts.append(Fact(rule, subject, *outcome, metrics))
                if outcome.holds and rule.suppresses:
                    suppressing.add(rule)
    return facts
