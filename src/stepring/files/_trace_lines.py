"""Checks a line of a DFTracer trace, and tells whose it is. Files and streams both use it."""

import json
from collections import OrderedDict
from typing import NamedTuple

from stepring import _core
from stepring._core import Slice
from stepring.files._values import MAX_NS, MAX_RANK, MAX_STEP, Fields, encodable, id32
from stepring.model import STATUS_NAMES

# In the `args` of our own exports, what DFTracer has no place for.
STEP, STATUS, TASK, PROCESS = "stepring.step", "stepring.status", "stepring.task", "stepring.about"

_OPEN = "open"  # the status of a span whose end was not recorded
_MAX_HOSTS = 100_000
_MAX_NAME = 1024
_MAX_ABOUT_BYTES = 16 << 10  # a journal has room for this and for what we add


class Exported(NamedTuple):
    """What our own export says of a process."""

    resource: dict[str, str]
    child: bool
    steps_given: bool
    losses: dict[str, int]


class TraceLine(NamedTuple):
    process: tuple[str, int]  # its host, by hash or by name, and its pid
    span: Slice | None = None  # DFTracer's marks are a PROCESS_START and a PROCESS_END
    rank: int | None = None
    parent: int | None = None  # a pid
    exported: Exported | None = None


class TraceReader:
    """Remembers the names that hashes stand for."""

    def __init__(self) -> None:
        self.words = _core.TraceWords()
        self._hosts: OrderedDict[str, str] = OrderedDict()

    def host(self, process: tuple[str, int]) -> str | None:
        kind, _, text = process[0].partition(":")
        return self._hosts.get(text) if kind == "hash" else text or None

    def read(self, fields: Fields) -> TraceLine:
        """Raises ValueError."""
        args, name = fields.nested("args"), fields.get("name")
        pid = fields.whole_number("pid", (1 << 63) - 1)
        if pid is None or not isinstance(name, str) or not name:
            raise ValueError('it needs "pid", a whole number, and "name"')
        host = f"hash:{args['hhash']}" if "hhash" in args else f"name:{args.get('hostname', '')}"
        process = encodable(host[:_MAX_NAME]), pid
        phase = str(fields.get("ph")).strip().upper()
        if phase == "M":
            return TraceLine(process, rank=self._metadata(name, args))
        if phase not in ("X", "I"):
            raise ValueError(f'"ph" is {phase[:8]!r}, and only X, i and M lines can be read')
        span = self._slice(fields, name, args, is_span=phase == "X")
        if span.name != "PROCESS_START":
            return TraceLine(process, span)
        parent = args.get("ppid")
        return TraceLine(
            process,
            span,
            parent=parent if type(parent) is int else None,
            exported=_exported(args[PROCESS]) if PROCESS in args else None,
        )

    def _metadata(self, kind: str, args: Fields) -> int | None:
        if kind in ("HH", "FH"):
            name, value = args.get("name"), args.get("value")
            if name in (None, "") or value is None:
                raise ValueError(f'the "args" of an {kind} line need "name" and "value"')
            value, name = (encodable(str(each)[:_MAX_NAME]) for each in (value, name))
            if kind == "FH":
                self.words.name_file(value, name)
            else:
                self._hosts[value] = name
                if len(self._hosts) > _MAX_HOSTS:
                    self._hosts.popitem(last=False)
        elif kind in ("PR", "CM") and args.get("name") == "rank":
            return args.whole_number("value", MAX_RANK)
        return None

    def _slice(self, fields: Fields, name: str, args: Fields, is_span: bool) -> Slice:
        start_ns = fields.microseconds_as_ns("ts")
        end_ns = start_ns + fields.microseconds_as_ns("dur") if is_span else start_ns
        status = str(args.get(STATUS, "ok")) if is_span else None
        if is_span and status not in (*STATUS_NAMES, _OPEN):
            raise ValueError(f'"{STATUS}" must be one of {", ".join(STATUS_NAMES)}')
        track = id32(args.get(TASK, 0)) << 32 | id32(fields.get("tid", 0))
        span = Slice(start_ns, end_ns, name, track, args.whole_number(STEP, MAX_STEP), status, args)
        return self.words.translate(span, encodable(str(fields.get("cat", ""))))


def _exported(text: object) -> Exported:
    try:
        given = json.loads(str(text))
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise ValueError(f'"{PROCESS}" must hold a JSON object')
    about, losses = map(Fields(given).nested, ("resource", "losses"))
    if len(json.dumps(about)) > _MAX_ABOUT_BYTES:
        raise ValueError(f'"{PROCESS}" is over {_MAX_ABOUT_BYTES >> 10} KiB')
    counts = {
        key: count
        for key, count in losses.items()
        if type(count) is int and 0 <= count <= MAX_NS and key.isascii()
    }
    child, steps_given = given.get("child") is True, given.get("steps_given") is True
    return Exported(about.as_resource(), child, steps_given, counts)
