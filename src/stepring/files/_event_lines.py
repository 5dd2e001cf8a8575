"""Checks event lines, and has them written as journals."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from stepring import _core
from stepring._ids import stream_prefix
from stepring.files._dates import doubt_about
from stepring.files._json_lines import PlainDecoder
from stepring.files._values import (
    MAX_NS,
    MAX_RANK,
    MAX_STEP,
    NO_BOUND,
    Fields,
    hashed,
    id32,
    remembered_id32,
)
from stepring.model import STATUS_NAMES, describe, samples_path, stored_about

_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_MAX_MISSING = 1 << 40


class _EventLine(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A line as programs write it. `_mended` makes one of any other."""

    time_ns: Annotated[int, Meta(ge=0, le=MAX_NS)]
    event: Annotated[str, Meta(min_length=1)]
    rank: Annotated[int, Meta(ge=0, le=MAX_RANK)] | None = None
    process: str | int | None = None
    step: Annotated[int, Meta(ge=0, le=MAX_STEP)] | None = None
    span_id: str | int | None = None
    attributes: dict[str, Any] | None = None
    thread: int | str = 0
    task: int | str = 0
    status: Literal["ok", "failed", "skipped", "aborted"] = "ok"
    missing_before: Annotated[int, Meta(ge=0, le=_MAX_MISSING)] | None = None
    sample: bool = False
    host: str | None = None


class EventImport:
    def __init__(self, counts: Counter[str], warn: Callable[[str], None]) -> None:
        self._counts, self._warn = counts, warn
        self._lines = _core.EventLines(_EventLine, remembered_id32, _span_id)
        self._plain = PlainDecoder(_EventLine, "resource", "state")
        self._paths: list[str] = []

    def begin_file(self, path: str) -> None:
        self._paths.append(path)

    def take(self, block: bytes, at: int, number: int) -> tuple[int, int]:
        return self._lines.take(block, at, number, self._plain.decode, len(self._paths) - 1)

    def add(self, fields: Fields, number: int) -> None:
        """Raises ValueError."""
        self._lines.add(*_mended(fields), len(self._paths) - 1, number)
        self._plain.learn(fields)

    def write(self, run_path: str) -> None:
        ends = self._lines.leave_out_misdated(self._tell_of_misdated)
        if ends and (doubt := doubt_about("time_ns", "nanoseconds", *ends)):
            self._counts["misdated"] += 1
            self._warn(doubt)

        def begin_stream(
            source: int, process: bytes | None, samples: bool, index: int, about: dict[str, str]
        ) -> _core.Appender:
            name = (process or b"").decode(errors="surrogatepass")
            stream = f"{source:08x}{index:012x}"
            if re.fullmatch(r"[0-9a-f]{20}", name):
                # Our prefix ties a process to its flusher's samples, whatever its host is called.
                stream = f"{stream_prefix(name)}f{source:011x}"
            about |= {".imported": "", "service.instance.id": ascii(name or stream)[1:-1]}
            if samples:
                return _core.Appender(samples_path(run_path), stream, stored_about(about), NO_BOUND)
            return _core.Appender(run_path, stream, about, NO_BOUND)

        self._counts.update(self._lines.write(begin_stream, _unit_and_kind, _number_in))

    def _tell_of_misdated(self, file: int, number: int) -> None:
        self._counts["bad_records"] += 1
        self._warn(
            f'{ascii(self._paths[file])[1:-1]}:{number}: "time_ns" is over a year from the other'
            " lines. Is it in nanoseconds?"
        )


def _mended(fields: Fields) -> tuple[_EventLine, dict[str, str], dict[str, int]]:
    """The line, its resource and its state. Raises ValueError."""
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
    line = _EventLine(
        time_ns=time_ns,
        event=event,
        rank=fields.whole_number("rank", MAX_RANK),
        process=str(fields["process"]) if "process" in fields else None,
        step=fields.whole_number("step", MAX_STEP),
        span_id=str(fields["span_id"]) if "span_id" in fields else None,
        attributes=attributes,
        thread=id32(fields.get("thread", 0)),
        task=id32(fields.get("task", 0)),
        status=status,  # type: ignore[arg-type]
        missing_before=fields.whole_number("missing_before", _MAX_MISSING),
        sample=sample,
        host=str(fields["host"]) if "host" in fields else None,
    )
    counts = {k: int(v) for k, v in state.items() if isinstance(v, int) and 0 <= v < 1 << 62}
    return line, about.as_resource(), counts


def _span_id(value: object) -> int:
    text = str(value).strip()
    if re.fullmatch(r"[0-9a-fA-F]{16}", text):
        return int(text, 16)
    return hashed(text, 8) if text else 0


def _unit_and_kind(metric: str) -> tuple[str, str]:
    unit, _, kind = describe(metric)
    return unit, kind


def _number_in(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
