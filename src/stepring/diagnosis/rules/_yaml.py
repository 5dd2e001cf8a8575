"""A rule file's YAML as mappings, lists and text, within limits.

It is built from the parser's events, so a limit is met before the work that it guards is done.
Scalars stay text: YAML's own guesses would make 1.10 a number, and 1e-3 not one.
"""

import os
from collections.abc import Iterator

import yaml

MAX_BYTES = 1 << 20
MAX_VALUES = 20_000  # with each alias counted as what it stands for
MAX_DEPTH = 8

_SLIPS = {
    b"\n\t": "indent with spaces, not tabs",
    b"\xc2\xa0": "replace the file's non-breaking spaces",
    b"```": "remove the ``` lines",
    b"summary: {": "put a sentence that begins with { in quotes",
}

Value = str | list["Value"] | dict[str, "Value"] | None


def read_yaml(path: str | os.PathLike[str]) -> Value:
    """Keys come in lower case. Raises ValueError with the cause."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror})") from None
    if len(content) > MAX_BYTES:
        raise ValueError("it is over 1 MiB")
    try:
        events = yaml.parse(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        return _Reader(events).document()
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        cause = " ".join(filter(None, [error.problem, error.context]))
        hints = [f"; {hint}" for mark, hint in _SLIPS.items() if mark in content]
        raise ValueError(f"{line}not YAML: {cause}{''.join(hints)}") from None
    except yaml.YAMLError:
        raise ValueError("it is not text; save it as UTF-8") from None


def _refusal(event: yaml.Event, cause: str) -> ValueError:
    return ValueError(f"line {event.start_mark.line + 1}: {cause}" if event.start_mark else cause)


class _Reader:
    def __init__(self, events: Iterator[yaml.Event]) -> None:
        self._events = events
        self._anchors: dict[str | None, tuple[Value, int]] = {}
        self._values = 0

    def document(self) -> Value:
        found = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                value = self._value(event, 1)
                if found is not None and value is not None:
                    raise _refusal(event, "a second document begins; join the two")
                found = found if value is None else value
        return found

    def _inside(self) -> Iterator[yaml.NodeEvent]:
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield event

    def _count(self, event: yaml.Event, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise _refusal(event, f"over {MAX_VALUES:,} values, counting what aliases stand for")

    def _value(self, event: yaml.NodeEvent, depth: int) -> Value:
        value: Value
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _refusal(event, f"*{event.anchor} names nothing complete before it")
            value, size = self._anchors[event.anchor]
            self._count(event, size)
            return value
        if depth > MAX_DEPTH:
            raise _refusal(event, f"it nests more than {MAX_DEPTH} deep")
        if getattr(event, "tag", None):
            raise _refusal(event, "YAML tags (!) are not allowed; put text in quotes")
        before = self._values
        self._count(event, 1)
        if isinstance(event, yaml.ScalarEvent):
            empty = not event.style and event.value.lower() in ("", "~", "null")
            value = None if empty else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._inside()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _mapping(self, depth: int) -> dict[str, Value]:
        own: dict[str, Value] = {}
        merged: dict[str, Value] = {}
        events = self._inside()
        for event in events:
            key, value = self._value(event, depth), self._value(next(events), depth)
            if not isinstance(key, str) or len(key) > 200:
                raise _refusal(event, "a key must be a name; put text that has braces in quotes")
            if key.lower() in own:
                rule = f" in rule {own['id']!r:.80}" if isinstance(own.get("id"), str) else ""
                raise _refusal(event, f"{key!r} is given twice{rule}")
            if key == "<<" and isinstance(value, dict):
                merged |= value
            else:
                own[key.lower()] = value
        return merged | own
