"""Checks of what a rule file gives for each key. Each raises ValueError with the cause."""

import difflib
import keyword
import re
from collections.abc import Collection
from typing import TypeVar

from stepring.diagnosis.detectors import SCOPES, Scope
from stepring.diagnosis.rules._expression import RESERVED, Evaluate, parse_expression
from stepring.diagnosis.rules._template import placeholders
from stepring.diagnosis.rules._yaml import Value
from stepring.model import METRICS, OLD_NAMES

MAX_NAMES = 32  # in a list, or in derived_metrics
SUBJECT = ("who", "rank", "host", "phase", "step", "cost_s", "count")

_Number = TypeVar("_Number", int, float)
_NAME = re.compile(r"[\w.:/+-]{1,100}")


def unknown(name: str, known: Collection[str], what: str) -> str:
    close = difflib.get_close_matches(name[:100], known, 1)
    return f"{name[:100]!r} is not {what}" + (f"; did you mean {close[0]!r}?" if close else "")


class Fields:
    """A mapping that may have only certain keys. An empty value is the same as none."""

    def __init__(self, given: Value, keys: Collection[str], what: str) -> None:
        if given is not None and not isinstance(given, dict):
            raise ValueError(f"{what} must be a mapping, with keys among {', '.join(keys)}")
        self.given = given or {}
        for key in self.given:
            if key not in keys:
                raise ValueError(unknown(key, keys, f"a key of {what}"))

    def text(self, key: str) -> str:
        value = self.given.get(key)
        if value is not None and not isinstance(value, str):
            raise ValueError(f"{key}: it must be text; put it in quotes")
        return (value or "").strip()

    def name(self, key: str, default: str = "") -> str:
        return _name(key, self.text(key) or default)

    def names(self, key: str) -> tuple[str, ...]:
        if isinstance(self.given.get(key), str):
            return (self.name(key),)
        return tuple(_name(key, item) for item in self.items(key, MAX_NAMES))

    def items(self, key: str, most: int) -> list[Value]:
        value = self.given.get(key)
        if value is not None and (not isinstance(value, list) or len(value) > most):
            raise ValueError(f"{key}: it must be a list, of at most {most}")
        return value or []

    def choice(self, key: str, choices: Collection[str]) -> str | None:
        word = self.text(key).lower()
        if word and word not in choices:
            raise ValueError(f"{key}: {unknown(word, choices, 'one of ' + ', '.join(choices))}")
        return word or None

    def flag(self, key: str, default: bool) -> bool:
        word = self.choice(key, ("true", "false", "yes", "no", "on", "off"))
        return default if word is None else word in ("true", "yes", "on")

    def number(
        self, key: str, kind: type[_Number], default: _Number, least: int, most: int
    ) -> _Number:
        text = self.text(key)
        try:
            if least <= (number := kind(text) if text else default) <= most:
                return number
        except ValueError:
            pass
        what = "a whole number" if kind is int else "a number"
        raise ValueError(f"{key}: {text[:40]!r} is not {what} from {least:,} to {most:,}")


def _name(key: str, value: Value) -> str:
    if not value:
        raise ValueError(f"{key}: a name is needed")
    if not isinstance(value, str) or not _NAME.fullmatch(value):
        raise ValueError(f"{key}: a name is 1 to 100 letters, digits and any of _ . : / + -")
    return value


class Vocabulary:
    """The names that one rule may use, and those that it has."""

    def __init__(self, scope: Scope, required: tuple[str, ...]) -> None:
        self._scope = scope.name
        self._metrics = {*scope.metrics, *required}
        if scope.in_window:
            self._metrics |= {*SCOPES["window"].metrics, *METRICS, *OLD_NAMES, "link_errors"}
        self._derived: set[str] = set()
        self.read = dict.fromkeys(required)
        self.terms = 0

    def derive(self, given: Value) -> tuple[tuple[str, Evaluate], ...]:
        if given is not None and (not isinstance(given, dict) or len(given) > MAX_NAMES):
            raise ValueError(f"derived_metrics: it must map at most {MAX_NAMES} names to formulas")
        fields = Fields(given, given or (), "derived_metrics")
        derived = []
        for name in fields.given:
            if not (name.isascii() and name.isidentifier()):
                raise ValueError(f"derived_metrics: {name!r} must be letters, digits and _")
            if name in (*self._metrics, *RESERVED, *SUBJECT) or keyword.iskeyword(name):
                raise ValueError(f"derived_metrics: {name!r} already has a meaning; rename it")
            try:
                derived.append((name, self.expression(fields, name, "")))
            except ValueError as error:
                raise ValueError(f"derived_metrics: {error}") from None
            self._derived.add(name)
        return tuple(derived)

    def expression(self, fields: Fields, key: str, default: str) -> Evaluate:
        text = fields.text(key) or default
        try:
            if not text:
                raise ValueError("an expression is needed")
            expression = parse_expression(text)
            self._use(expression.names, ())
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
        self.terms += expression.terms
        return expression.evaluate

    def template(self, fields: Fields, key: str) -> str:
        text = fields.text(key)
        try:
            self._use(placeholders(text), SUBJECT)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
        return " ".join(text.split())

    def _use(self, names: Collection[str], also: tuple[str, ...]) -> None:
        for name in names:
            if name in self._metrics:
                self.read[name] = None
            elif name not in self._derived and name not in also:
                raise ValueError(self._stranger(name, also))

    def _stranger(self, name: str, also: tuple[str, ...]) -> str:
        for scope in SCOPES.values():
            if name in scope.metrics:
                return f"{name!r} needs `scope: {scope.name}`, and this rule's is {self._scope}"
        known = sorted({*self._metrics, *self._derived, *also})
        what = f"a metric of scope {self._scope}, derived earlier, or in required_metrics"
        return unknown(name, known, what)
