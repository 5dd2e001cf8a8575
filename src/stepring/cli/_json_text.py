"""Indented JSON. With `indent`, the standard library encodes in Python, at a fifth of the speed."""

import json
from itertools import chain
from typing import Any

_SCALARS = {str, int, float, bool, type(None)}


def json_text(value: Any, margin: str = "\n") -> str:
    """The same as `json.dumps(value, indent=2)`, if all keys are text."""
    if not value or type(value) not in (dict, list):
        return json.dumps(value)
    inner, is_list = margin + "  ", isinstance(value, list)
    kinds = set(map(type, value if is_list else value.values()))
    if kinds <= _SCALARS:
        body = json.dumps(value, separators=("," + inner, ": "))[1:-1]
    elif is_list and kinds == {dict} and all(value) and _are_flat(value):
        # No text has a line break of its own, so this finds only the joints between rows.
        deeper = inner + "  "
        rows = json.dumps(value, separators=("," + deeper, ": "))[2:-2]
        rows = rows.replace(f"}},{deeper}{{", f"{inner}}},{inner}{{{deeper}")
        body = f"{{{deeper}{rows}{inner}}}"
    elif is_list:
        body = f",{inner}".join([json_text(each, inner) for each in value])
    else:
        pairs = [f"{json.dumps(key)}: {json_text(each, inner)}" for key, each in value.items()]
        body = f",{inner}".join(pairs)
    opening, closing = "[]" if is_list else "{}"
    return f"{opening}{inner}{body}{margin}{closing}"


def _are_flat(rows: list[dict[str, Any]]) -> bool:
    return set(map(type, chain.from_iterable(map(dict.values, rows)))) <= _SCALARS
