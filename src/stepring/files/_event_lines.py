"""Reads event lines."""

import hashlib
import re
from typing import Any, NamedTuple

from stepring.recording._status import STATUS_NAMES

MAX_STEP = (1 << 40) - 2


class Record(NamedTuple):
    time_ns: int
    event: str
    rank: int
    process: str | None
    step: int | None
    span_id: int
    track: int
    status: int
    attributes: dict[str, Any]
    about: dict[str, str]  # of its process
    state: dict[str, int]
    missing_before: int


def read_record(fields: dict[str, Any]) -> Record:
    """Raises ValueError."""
    time_ns, event = whole(fields, "time_ns", (1 << 62) - 1), fields.get("event")
    if time_ns is None or not isinstance(event, str) or not event:
        raise ValueError('it needs "time_ns", a whole number, and "event", a name')
    status = str(fields.get("status", "ok")).strip().lower()
    if status not in STATUS_NAMES:
        raise ValueError(f'"status" must be one of {", ".join(STATUS_NAMES)}')
    attributes, about, state = (nested(fields, key) for key in ("attributes", "resource", "state"))
    if event == "PROCESS_END" and status == "failed":
        attributes.setdefault("stepring.outcome", "failed")
    if "host" in fields:
        about["host.name"] = fields["host"]
    return Record(
        time_ns=time_ns,
        event=event,
        rank=whole(fields, "rank", (1 << 31) - 1) or 0,
        process=str(fields["process"]) if "process" in fields else None,
        step=whole(fields, "step", MAX_STEP),
        span_id=_span_id(fields.get("span_id", "")),
        track=label(fields.get("task", 0)) << 32 | label(fields.get("thread", 0)),
        status=STATUS_NAMES.index(status),
        attributes=attributes,
        about={sound(k): sound(str(v)) for k, v in about.items() if not k.startswith(".")},
        state={k: int(v) for k, v in state.items() if isinstance(v, int) and 0 <= v < 1 << 62},
        missing_before=whole(fields, "missing_before", 1 << 40) or 0,
    )


def whole(fields: dict[str, Any], key: str, most: int) -> int | None:
    value = fields.get(key)
    if (isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,19}\s*", value)) or (
        isinstance(value, float) and value.is_integer()
    ):
        value = int(value)
    if value is None or (type(value) is int and 0 <= value <= most):
        return value
    raise ValueError(f'"{key}" must be a whole number from 0 to {most:,}, not {str(value)[:40]!r}')


def nested(fields: dict[str, Any], key: str) -> dict[str, Any]:
    value = fields.get(key, {})
    if not isinstance(value, dict):
        raise ValueError(f'"{key}" must be a JSON object')
    return value


def sound(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()


def _hash(value: object, size: int) -> int:
    return int.from_bytes(hashlib.sha256(ascii(value).encode()).digest()[:size]) or 1


def _span_id(value: object) -> int:
    text = str(value).strip()
    if re.fullmatch(r"[0-9a-fA-F]{16}", text):
        return int(text, 16)
    return _hash(text, 8) if text else 0


def label(value: object) -> int:
    return value if type(value) is int and 0 <= value < 1 << 32 else _hash(value, 4)
