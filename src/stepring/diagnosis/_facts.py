"""Asks the rules about subjects."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stepring.diagnosis.causes import Explanation
from stepring.diagnosis.detectors import WINDOW, Scope, Subject, is_of_steps
from stepring.diagnosis.rules import Rule, RuleSet
from stepring.model.report import Claim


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
    explanation: Explanation = Explanation()
    claims: tuple[Claim, ...] = ()

    @property
    def wait(self) -> str | None:
        """The phase, if the rule went by the host's wait in one."""
        waits = (*WINDOW.waits.items(), *self.subject.scope.waits.items())
        return next((phase for metric, phase in waits if metric in self.evidence), None)


def apply_rules(rules: RuleSet, subjects: Sequence[Subject]) -> list[Fact]:
    """A rule that holds silences the later ones that have a tag which it suppresses."""
    whole = next((each.metrics for each in subjects if each.scope is WINDOW), {})
    shared = {name: value for name, value in whole.items() if is_of_steps(name)}
    by_scope: dict[Scope, list[tuple[Subject, dict[str, float]]]] = {}
    for subject in subjects:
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
