"""JSON, as one function of the dataclasses. Their fields' names and order are the keys'."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

NOT_IN_JSON = {"json": "never"}
UNLESS_NONE = {"json": "unless none"}

_SCALARS = {str, int, float, bool, type(None)}


def to_json(value: Any) -> Any:
    """Dicts, lists and scalars, which share nothing with `value`."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, tuple):
        return [to_json(each) for each in value]
    if isinstance(value, Mapping):
        return {key: to_json(each) for key, each in value.items()}
    return {
        name: each if type(each) in _SCALARS else to_json(each)
        for name, always in _keys(value.__class__)
        if (each := getattr(value, name)) is not None or always
    }


@functools.cache
def _keys(kind: type) -> list[tuple[str, bool]]:
    fields = (each for each in dataclasses.fields(kind) if each.metadata != NOT_IN_JSON)
    return [(each.name, each.metadata != UNLESS_NONE) for each in fields]


def json_keys(kind: type) -> list[str]:
    return [name for name, _ in _keys(kind)]
