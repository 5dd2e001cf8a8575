"""Rules: what one is, and how the built-in ones and a user's file make a set."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import isfinite, nan
from typing import NamedTuple

from stepring._words import in_unit
from stepring.diagnosis.detectors import SCOPES, Scope
from stepring.diagnosis.rules._expression import Evaluate, holds
from stepring.diagnosis.rules._fields import Fields, Vocabulary, unknown
from stepring.diagnosis.rules._template import fill
from stepring.diagnosis.rules._yaml import Value, read_yaml
from stepring.model.report import BUCKETS
from stepring.steps import Windowing

MAX_RULES = 200
MAX_TERMS = 20_000  # in all, which bounds the time that a window takes
MAX_WINDOW = 100_000

_BUILT_IN = os.path.join(os.path.dirname(__file__), "rules.yaml")
_OF_A_TYPE = ("bucket", "overall")  # by default, those of the built-in rule of its type
_KEYS = (
    *("id", "fact_type", "priority", "rule_version", "required_metrics", "derived_metrics"),
    *("when", "severity_score", "confidence", "opportunity_tags", "suppresses_tags"),
    *("scope", "pattern", "adjoining", "cost_s", "summary", "advice", "enabled", *_OF_A_TYPE),
)


class RuleError(ValueError):
    """Names the file, the rule and the cause."""


class Outcome(NamedTuple):
    holds: bool  # False: only `adjoining` held
    severity: float
    confidence: float
    cost_s: float
    evidence: dict[str, float]


@dataclass(frozen=True, slots=True, eq=False)
class Rule:
    id: str
    type: str
    version: str
    priority: int
    scope: Scope
    pattern: str | None
    bucket: str | None  # of the report's `time_s`, which already has the time that it concerns
    overall: bool  # it describes the job, so it must hold nearly throughout, with little else amiss
    tags: tuple[str, ...]
    suppresses: tuple[str, ...]
    _required: tuple[str, ...]
    reads: tuple[str, ...]
    _derived: tuple[tuple[str, Evaluate], ...]
    _when: Evaluate
    _adjoining: Evaluate
    _severity: Evaluate
    _confidence: Evaluate
    _cost: Evaluate
    _summary: str
    _advice: str
    _terms: int
    own_advice: bool = False  # the user's, which that of a cause does not replace

    def apply(self, metrics: Mapping[str, float]) -> Outcome | None:
        """None if a required metric is missing, or neither `when` nor `adjoining` holds."""
        for name in self._required:
            if not isfinite(metrics.get(name, nan)):
                return None
        values = {}
        for name in self.reads:
            value = float(metrics.get(name, nan))
            values[name] = value if isfinite(value) else nan
        for name, derive in self._derived:
            values[name] = derive(values)
        held = holds(self._when(values))
        if not held and not holds(self._adjoining(values)):
            return None
        return Outcome(
            held,
            min(_at_least_0(self._severity(values)), 1.0),
            min(_at_least_0(self._confidence(values)), 1.0),
            min(_at_least_0(self._cost(values)), 1e15),  # so that sums stay finite
            {name: value for name, value in values.items() if value == value},
        )

    def removes(self, other: "Rule") -> bool:
        """Whether this rule suppresses `other`, by a tag, its type or its id."""
        names = {name.lower() for name in (*other.tags, other.type, other.id)}
        return any(tag.lower() in names for tag in self.suppresses)

    def summary(self, values: Mapping[str, object]) -> str:
        if self._summary:
            return fill(self._summary, values)
        names = [name for name in (*self.reads, *dict(self._derived)) if name in values]
        evidence = ", ".join(f"{name} is {in_unit(name, values[name])}" for name in names)
        return f"{self.id}: {evidence or 'it holds'}."

    def advice(self, values: Mapping[str, object]) -> str:
        return fill(self._advice, values)


class RuleSet(NamedTuple):
    rules: tuple[Rule, ...]  # highest priority first
    windowing: Windowing


def _at_least_0(value: float) -> float:
    return value if value > 0 else 0.0  # NaN too


class _Loaded(NamedTuple):
    entries: dict[str, tuple[dict[str, Value], Rule | None]]  # by id in lower case; None if off
    windowing: Windowing


def load_rules(
    path: str | os.PathLike[str] | None = None, window: str | int | None = None
) -> RuleSet:
    """The built-in rules, with the file's laid over them. `window` overrides both."""
    entries, windowing = _built_in() if path is None else _overlay(_built_in(), path)
    if window is not None:
        try:
            windowing = _with_steps(windowing, str(window))
        except ValueError as error:
            raise RuleError(str(error)) from None
    rules = [rule for _, rule in entries.values() if rule]
    return RuleSet(tuple(sorted(rules, key=lambda rule: -rule.priority)), windowing)


@functools.cache
def _built_in() -> _Loaded:
    return _overlay(_Loaded({}, Windowing()), _BUILT_IN)


def _overlay(base: _Loaded, path: str | os.PathLike[str]) -> _Loaded:
    where = os.fspath(path)
    try:
        top = Fields(read_yaml(path), ("window", "rules"), "the file")
        windowing = _windowing(base.windowing, top.given.get("window"))
        entries, seen, terms = dict(base.entries), set(), 0
        for number, entry in enumerate(top.items("rules", MAX_RULES), 1):
            name = entry.get("id") if isinstance(entry, dict) else None
            where = f"{os.fspath(path)}: rule " + (
                f"{name[:100]!r}" if isinstance(name, str) else f"number {number}"
            )
            fields = Fields(entry, _KEYS, "a rule")
            key = fields.name("id").lower()
            if key in seen:
                raise ValueError("an earlier rule has the same id")
            seen.add(key)
            given = fields.given
            if key not in base.entries and given.get("when") is None:
                raise ValueError(f"it has no `when`, and {unknown(key, base.entries, 'built in')}")
            if kind := fields.text("fact_type").lower():
                like = base.entries.get(kind, ({}, None))[0]
                given = {each: like.get(each) for each in _OF_A_TYPE} | given
            if key in base.entries:
                inherited = base.entries[key][0]
                given = inherited | given | {"id": inherited["id"]}
            fields = Fields(given, _KEYS, "a rule")
            rule = _build(fields)
            if path != _BUILT_IN and isinstance(entry, dict) and entry.get("advice"):
                rule = replace(rule, own_advice=True)
            terms += rule._terms
            if terms > MAX_TERMS:
                raise ValueError(f"the file's expressions have over {MAX_TERMS:,} terms in all")
            entries[key] = given, rule if fields.flag("enabled", True) else None
    except ValueError as error:
        raise RuleError(f"{where}: {error}") from None
    return _Loaded(entries, windowing)


def _windowing(base: Windowing, given: Value) -> Windowing:
    fields = Fields(given, ("steps", "warmup", "grace_s"), "`window`")
    if steps := fields.text("steps"):
        base = _with_steps(base, steps)
    return base._replace(
        warmup=fields.number("warmup", int, base.warmup, 0, 10**9),
        grace_s=fields.number("grace_s", float, base.grace_s, 0, 86_400),
    )


def _with_steps(base: Windowing, text: str) -> Windowing:
    word = text.strip().lower()
    if word in ("auto", "epoch"):
        return base._replace(steps=None, by_epoch=word == "epoch")
    if word.isdecimal() and len(word) < 10 and 1 <= int(word) <= MAX_WINDOW:
        return base._replace(steps=int(word), by_epoch=False)
    raise ValueError(f"a window is auto, epoch, or 1 to {MAX_WINDOW:,} steps, not {text[:40]!r}")


def _build(fields: Fields) -> Rule:
    scope = SCOPES[fields.choice("scope", SCOPES) or "window"]
    required = tuple(name.lower() for name in fields.names("required_metrics"))
    words = Vocabulary(scope, required)
    derived = words.derive(fields.given.get("derived_metrics"))
    # The arguments are evaluated in order, and `words` has seen every name before the last two.
    return Rule(
        id=fields.name("id"),
        type=fields.name("fact_type", fields.name("id")),
        version=fields.name("rule_version", "1"),
        priority=fields.number("priority", int, 0, -(10**9), 10**9),
        scope=scope,
        pattern=fields.choice("pattern", ("fixed", "rotating", "mismatch")),
        bucket=fields.choice("bucket", BUCKETS),
        overall=fields.flag("overall", False),
        tags=fields.names("opportunity_tags"),
        suppresses=fields.names("suppresses_tags"),
        _required=required,
        _derived=derived,
        _when=words.expression(fields, "when", ""),
        _adjoining=words.expression(fields, "adjoining", "false"),
        _severity=words.expression(fields, "severity_score", "0.5"),
        _confidence=words.expression(fields, "confidence", "1"),
        _cost=words.expression(fields, "cost_s", "0"),
        _summary=words.template(fields, "summary"),
        _advice=words.template(fields, "advice"),
        reads=tuple(words.read),
        _terms=words.terms,
    )
