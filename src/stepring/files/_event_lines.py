"""Reads event lines, as people and programs really save them."""

import codecs
import gzip
import hashlib
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from stepring.recording._status import STATUS_NAMES

_MAX_LINE = 1 << 20
_MAX_STEP = (1 << 40) - 2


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


class BadLine(NamedTuple):
    cause: str
    was_event: bool  # and not just something else that the program printed


def read_lines(
    raw: io.BufferedReader, advance: Callable[[], None]
) -> Iterator[tuple[int, Record | BadLine]]:
    """Each line with its number. `advance` is called now and then."""
    number = 0
    try:
        text = _as_text(raw)
        while line := text.readline(_MAX_LINE):
            number += 1
            if number % 4096 == 0:
                advance()
            if len(line) == _MAX_LINE and not line.endswith("\n"):
                while line and not line.endswith("\n"):
                    line = text.readline(_MAX_LINE)
                yield number, BadLine("the line is over 1 MiB", True)
            elif (line := line.strip("\ufeff \t\r\n").removesuffix(",")) not in ("", "[", "]"):
                try:
                    yield number, _parse(line)
                except (ValueError, RecursionError) as error:
                    yield number, BadLine(str(error), "{" in line or "}" in line)
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        yield number + 1, BadLine(f"the rest of the file is cut off or damaged ({error})", True)


def _as_text(raw: io.BufferedReader) -> io.TextIOWrapper:
    """Plain or gzipped; UTF-8, or UTF-16 with its mark."""
    data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
    wide = data.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    stream: BinaryIO = data
    return io.TextIOWrapper(stream, "utf-16" if wide else "utf-8", errors="surrogateescape")


def _parse(line: str) -> Record:
    try:
        line.encode()
        given = json.loads(line)
    except UnicodeEncodeError:
        raise ValueError("it is not UTF-8; save the file as that") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not one JSON object ({error.msg}, column {error.colno})") from None
    if not isinstance(given, dict):
        raise ValueError("it is not a JSON object")
    fields = {key.strip().lower(): value for key, value in given.items() if value is not None}

    time_ns, event = _whole(fields, "time_ns", (1 << 62) - 1), fields.get("event")
    if time_ns is None or not isinstance(event, str) or not event:
        raise ValueError('it needs "time_ns", a whole number, and "event", a name')
    status = str(fields.get("status", "ok")).strip().lower()
    if status not in STATUS_NAMES:
        raise ValueError(f'"status" must be one of {", ".join(STATUS_NAMES)}')
    attributes, about, state = (_object(fields, key) for key in ("attributes", "resource", "state"))
    if event == "PROCESS_END" and status == "failed":
        attributes.setdefault("stepring.outcome", "failed")
    if "host" in fields:
        about["host.name"] = fields["host"]
    return Record(
        time_ns=time_ns,
        event=event,
        rank=_whole(fields, "rank", (1 << 31) - 1) or 0,
        process=str(fields["process"]) if "process" in fields else None,
        step=_whole(fields, "step", _MAX_STEP),
        span_id=_span_id(fields.get("span_id", "")),
        track=_label(fields.get("task", 0)) << 32 | _label(fields.get("thread", 0)),
        status=STATUS_NAMES.index(status),
        attributes=attributes,
        about={_sound(k): _sound(str(v)) for k, v in about.items() if not k.startswith(".")},
        state={k: int(v) for k, v in state.items() if isinstance(v, int) and 0 <= v < 1 << 62},
        missing_before=_whole(fields, "missing_before", 1 << 40) or 0,
    )


def _whole(fields: dict[str, Any], key: str, most: int) -> int | None:
    value = fields.get(key)
    if (isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,19}\s*", value)) or (
        isinstance(value, float) and value.is_integer()
    ):
        value = int(value)
    if value is None or (type(value) is int and 0 <= value <= most):
        return value
    raise ValueError(f'"{key}" must be a whole number from 0 to {most:,}, not {str(value)[:40]!r}')


def _object(fields: dict[str, Any], key: str) -> dict[str, Any]:
    value = fields.get(key, {})
    if not isinstance(value, dict):
        raise ValueError(f'"{key}" must be a JSON object')
    return value


def _sound(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()


def _hash(value: object, size: int) -> int:
    return int.from_bytes(hashlib.sha256(ascii(value).encode()).digest()[:size]) or 1


def _span_id(value: object) -> int:
    text = str(value).strip()
    if re.fullmatch(r"[0-9a-fA-F]{16}", text):
        return int(text, 16)
    return _hash(text, 8) if text else 0


def _label(value: object) -> int:
    return value if type(value) is int and 0 <= value < 1 << 32 else _hash(value, 4)
