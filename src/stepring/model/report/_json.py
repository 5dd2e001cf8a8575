"""JSON, as one function of the dataclasses. Their fields' names and order are the keys'."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

NOT_IN_JSON = {"json": "never"}
UNLESS_NONE = {"json": "unless none"}


def to_json(value: Any) -> Any:
    """Dicts, lists and scalars, which share nothing with `value`."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple):
        return [to_json(each) for each in value]
    if isinstance(value, Mapping):
        return {key: to_json(each) for key, each in value.items()}
    pairs = ((name, getattr(value, name), always) for name, always in _keys(value.__class__))
    return {name: to_json(each) for name, each, always in pairs if always or each is not None}


@functools.cache
def _keys(kind: type) -> list[tuple[str, bool]]:
    fields = (each for each in dataclasses.fields(kind) if each.metadata != NOT_IN_JSON)
    return [(each.name, each.metadata != UNLESS_NONE) for each in fields]


def json_keys(kind: type) -> list[str]:
    return [name for name, _ in _keys(kind)]
