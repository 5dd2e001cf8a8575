"""What a line of a DFTracer trace means. Files and streams both use it."""

import json
from collections import OrderedDict
from typing import Any, NamedTuple

from stepring.files._nesting import OPEN, Slice
from stepring.files._values import (
    MAX_NS,
    MAX_RANK,
    MAX_STEP,
    encodable,
    json_object,
    resource_of,
    track_of,
    whole_number,
)
from stepring.model import STATUS_NAMES

# Each of ours as DFTracer's `cat` and `name`.
CURRENT_NAMES = {
    "TRAINING": ("pipeline", "train"),
    "EPOCH": ("pipeline", "epoch"),
    "VALIDATION": ("pipeline", "evaluate"),
    "DATA": ("dataloader", "fetch.iter"),
    "BATCH": ("compute", "compute"),
    "FORWARD": ("compute", "forward"),
    "BACKWARD": ("compute", "backward"),
    "OPTIMIZER": ("compute", "step"),
    "CHECKPOINT": ("checkpoint", "capture"),
}
# A trace can have these beside the current names, for the same stretch of time.
OLDER_NAMES = {
    "DLIOBenchmark.run": "TRAINING",
    "DLIOBenchmark._train": "EPOCH",
    "epoch.block": "EPOCH",
    "DLIOBenchmark._eval": "VALIDATION",
    "loop.iter": "DATA",
    "<module>.iter": "DATA",
    "fetch-data.iter": "DATA",
    "TorchFramework.compute": "BATCH",
    "TFFramework.compute": "BATCH",
    "PyTorchCheckpointing.save_checkpoint": "CHECKPOINT",
}
CATEGORY = "dftracer.cat"  # the attribute that keeps it
# In the `args` of our own exports, what DFTracer has no place for.
STEP, STATUS, TASK, PROCESS = "stepring.step", "stepring.status", "stepring.task", "stepring.about"

_OURS = {theirs: ours for ours, theirs in CURRENT_NAMES.items()}
_BOOKKEEPING = {"hhash", "hostname", "p_idx", "level", STEP, STATUS, TASK, PROCESS}
_MAX_NAMES = 100_000
_MAX_NAME = 1024
_MAX_ABOUT_BYTES = 16 << 10  # a journal has room for this and for what we add


class TraceLine(NamedTuple):
    process: tuple[str, int]  # its host, by hash or by name, and its pid
    span: Slice | None = None  # DFTracer's marks are a PROCESS_START and a PROCESS_END
    rank: int | None = None
    parent: int | None = None  # a pid
    exported: dict[str, Any] | None = None  # what our own export says of the process


def is_trace_line(fields: dict[str, Any]) -> bool:
    return "ph" in fields and "time_ns" not in fields


class TraceReader:
    """Remembers the names that hashes stand for."""

    def __init__(self) -> None:
        self._names: dict[str, OrderedDict[str, str]] = {"HH": OrderedDict(), "FH": OrderedDict()}

    def host(self, process: tuple[str, int]) -> str | None:
        kind, _, text = process[0].partition(":")
        return self._names["HH"].get(text) if kind == "hash" else text or None

    def read(self, fields: dict[str, Any]) -> TraceLine:
        """Raises ValueError."""
        args, name = json_object(fields, "args"), fields.get("name")
        pid = whole_number(fields, "pid", (1 << 63) - 1)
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

    def _metadata(self, kind: str, args: dict[str, Any]) -> int | None:
        if (names := self._names.get(kind)) is not None:
            name, value = args.get("name"), args.get("value")
            if name in (None, "") or value is None:
                raise ValueError(f'the "args" of an {kind} line need "name" and "value"')
            names[str(value)[:_MAX_NAME]] = encodable(str(name)[:_MAX_NAME])
            if len(names) > _MAX_NAMES:
                names.popitem(last=False)
        elif kind in ("PR", "CM") and args.get("name") == "rank":
            return whole_number(args, "value", MAX_RANK)
        return None

    def _slice(
        self, fields: dict[str, Any], name: str, args: dict[str, Any], is_span: bool
    ) -> Slice:
        start_ns = _nanoseconds(fields, "ts")
        end_ns = start_ns + _nanoseconds(fields, "dur") if is_span else start_ns
        category = str(fields.get("cat", ""))
        attributes = {
            key: json.dumps(value) if isinstance(value, dict | list) else value
            for key, value in args.items()
            if key not in _BOOKKEEPING and value is not None
        }
        status = args.get(STATUS, "ok") if is_span else None
        if is_span and status not in (*STATUS_NAMES, OPEN):
            raise ValueError(f'"{STATUS}" must be one of {", ".join(STATUS_NAMES)}')
        if category == "dftracer" and name in ("start", "end"):
            name, status, end_ns = f"PROCESS_{name.upper()}", None, start_ns
        elif is_span and (category.lower(), name) in _OURS:
            name = _OURS[category.lower(), name]
        elif category != "stepring":
            attributes[CATEGORY] = category
            if name == "PROCESS":  # whose START and END would be those of the process
                name = f"{category}.{name}"
        if (file := self._names["FH"].get(str(attributes.get("fhash")))) is not None:
            del attributes["fhash"]
            attributes["file"] = file
        track = track_of(args.get(TASK, 0), fields.get("tid", 0))
        return Slice(
            start_ns, end_ns, name, track, whole_number(args, STEP, MAX_STEP), status, attributes
        )


def _nanoseconds(fields: dict[str, Any], key: str) -> int:
    value = fields.get(key)
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 20:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f'it needs "{key}", a number of microseconds')
    if not 0 <= value <= MAX_NS // 2000:
        raise ValueError(f'"{key}" is out of range. Is it in microseconds?')
    return round(value * 1000)


def _exported(text: object) -> dict[str, Any]:
    try:
        given = json.loads(str(text))
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise ValueError(f'"{PROCESS}" must hold a JSON object')
    about = json_object(given, "resource")
    if len(json.dumps(about)) > _MAX_ABOUT_BYTES:
        raise ValueError(f'"{PROCESS}" is over {_MAX_ABOUT_BYTES >> 10} KiB')
    return {
        "resource": resource_of(about),
        "child": given.get("child") is True,
        "steps_given": given.get("steps_given") is True,
        "losses": {
            key: count
            for key, count in json_object(given, "losses").items()
            if type(count) is int and 0 <= count <= MAX_NS and key.isascii()
        },
    }
