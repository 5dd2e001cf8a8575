"""Checks the values in a user's JSON line, and fits them to a journal."""

import hashlib
import re
from typing import Any

MAX_STEP = (1 << 40) - 2
MAX_RANK = (1 << 31) - 1
MAX_NS = (1 << 62) - 1


def whole_number(fields: dict[str, Any], key: str, most: int) -> int | None:
    value = fields.get(key)
    if (isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,19}\s*", value)) or (
        isinstance(value, float) and value.is_integer()
    ):
        value = int(value)
    if value is None or (type(value) is int and 0 <= value <= most):
        return value
    raise ValueError(f'"{key}" must be a whole number from 0 to {most:,}, not {str(value)[:40]!r}')


def json_object(fields: dict[str, Any], key: str) -> dict[str, Any]:
    value = fields.get(key, {})
    if not isinstance(value, dict):
        raise ValueError(f'"{key}" must be a JSON object')
    return value


def encodable(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()


def hashed(value: object, size: int) -> int:
    return int.from_bytes(hashlib.sha256(ascii(value).encode()).digest()[:size]) or 1


def resource_of(given: dict[str, Any]) -> dict[str, str]:
    """Without the keys that begin with a dot, which are the journal's own."""
    return {encodable(k): encodable(str(v)) for k, v in given.items() if not k.startswith(".")}


def track_of(task: object, thread: object) -> int:
    return _id32(task) << 32 | _id32(thread)


def _id32(value: object) -> int:
    return value if type(value) is int and 0 <= value < 1 << 32 else hashed(value, 4)
