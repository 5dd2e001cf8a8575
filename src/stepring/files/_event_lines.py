"""Reads event lines."""

import re
from typing import NamedTuple

from stepring.files._values import MAX_NS, MAX_RANK, MAX_STEP, Fields, hashed, track_of
from stepring.model import STATUS_NAMES

_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


class Record(NamedTuple):
    time_ns: int
    event: str
    rank: int
    process: str | None
    step: int | None
    span_id: int
    track: int
    status: int
    attributes: dict[str, object]
    about: dict[str, str]  # of its process
    state: dict[str, int]
    missing_before: int
    sample: bool


def read_record(fields: Fields) -> Record:
    """Raises ValueError."""
    try:
        time_ns, event = fields.whole_number("time_ns", MAX_NS), fields.get("event")
    except ValueError as error:
        raise ValueError(f"{error}. Is it in nanoseconds?") from None
    if time_ns is None or not isinstance(event, str) or not event:
        raise ValueError('it needs "time_ns", a whole number, and "event", a name')
    status = str(fields.get("status", "ok")).strip().lower()
    if status not in STATUS_NAMES:
        raise ValueError(f'"status" must be one of {", ".join(STATUS_NAMES)}')
    if (sample := _TRUTHS.get(str(fields.get("sample", False)).strip().lower())) is None:
        raise ValueError('"sample" must be true or false')
    attributes, about, state = map(fields.nested, ("attributes", "resource", "state"))
    if event == "PROCESS_END" and status == "failed":
        attributes.setdefault("stepring.outcome", "failed")
    if "host" in fields:
        about["host.name"] = fields["host"]
    return Record(
        time_ns=time_ns,
        event=event,
        rank=fields.whole_number("rank", MAX_RANK) or 0,
        process=str(fields["process"]) if "process" in fields else None,
        step=fields.whole_number("step", MAX_STEP),
        span_id=_span_id(fields.get("span_id", "")),
        track=track_of(fields.get("task", 0), fields.get("thread", 0)),
        status=STATUS_NAMES.index(status),
        attributes=dict(attributes),  # marshal takes no subclass
        about=about.as_resource(),
        state={k: int(v) for k, v in state.items() if isinstance(v, int) and 0 <= v < 1 << 62},
        missing_before=fields.whole_number("missing_before", 1 << 40) or 0,
        sample=sample,
    )


def _span_id(value: object) -> int:
    text = str(value).strip()
    if re.fullmatch(r"[0-9a-fA-F]{16}", text):
        return int(text, 16)
    return hashed(text, 8) if text else 0
