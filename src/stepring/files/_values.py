"""Checks the values in a user's JSON line, and fits them to a journal."""

import functools
import hashlib
import re
from collections.abc import Iterable
from typing import Self

MAX_STEP = (1 << 40) - 2
MAX_RANK = (1 << 31) - 1
MAX_NS = (1 << 62) - 1
MAX_US = MAX_NS // 2000  # so that a start and a length can be added
NO_BOUND = 1 << 60  # of a journal's size


class Fields(dict[str, object]):
    """A JSON object that a user wrote. The methods raise ValueError for a value that won't do."""

    spellings: Iterable[str] = ()  # a line's keys as they were written

    def whole_number(self, key: str, most: int) -> int | None:
        value = self.get(key)
        if (isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,19}\s*", value)) or (
            isinstance(value, float) and value.is_integer()
        ):
            value = int(value)
        if value is None or (type(value) is int and 0 <= value <= most):
            return value
        shown = str(value)[:40]
        raise ValueError(f'"{key}" must be a whole number from 0 to {most:,}, not {shown!r}')

    def microseconds_as_ns(self, key: str) -> int:
        value = self.get(key)
        if isinstance(value, str) and value.strip().isdecimal() and len(value) < 20:
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise ValueError(f'it needs "{key}", a number of microseconds')
        if not 0 <= value <= MAX_US:
            raise ValueError(f'"{key}" is out of range. Is it in microseconds?')
        return round(value * 1000)

    def nested(self, key: str) -> Self:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise ValueError(f'"{key}" must be a JSON object')
        return type(self)(value)

    def as_resource(self) -> dict[str, str]:
        """Without the keys that begin with a dot, which are the journal's own."""
        return {encodable(k): encodable(str(v)) for k, v in self.items() if not k.startswith(".")}


def encodable(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()


def hashed(value: object, size: int) -> int:
    return int.from_bytes(hashlib.sha256(ascii(value).encode()).digest()[:size]) or 1


def id32(value: object) -> int:
    """Of a thread or a task."""
    return value if type(value) is int and 0 <= value < 1 << 32 else hashed(value, 4)


remembered_id32 = functools.lru_cache(1024)(id32)  # of an int or a str
