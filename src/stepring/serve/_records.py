"""Reads OTLP log records as events, and sorts them by the process that they came from."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord, ResourceLogs

from stepring.recording._identity import digest, safe_run_name
from stepring.recording._status import STATUS_NAMES
from stepring.serve import _limits

# In a stream's About: that the server wrote it, and how it told new records from resent ones.
RECEIVED, NUMBERED, UNNUMBERED = ".received", "numbered", "unnumbered"

_STATE = "stepring.state."
_STEP_LIMIT = (1 << 40) - 1
_LIMIT = 1 << 62  # of times, numbers and counts, so that sums of them fit
_MAX_ABOUT_BYTES = 24 << 10
_SCALARS = ("string_value", "int_value", "double_value", "bool_value")


class Record(NamedTuple):
    time_ns: int
    name: str
    step: int | None
    attributes: dict[str, object]
    track: int
    span_id: int
    status: int
    sequence: int | None
    rank: int
    child: bool
    state: dict[str, int]  # `steps_given`, and counts of losses
    hyperpod: bool
    bad_step: bool


@dataclass
class Parcel:
    """The records of one process in one request."""

    run: str  # a directory's name
    stream: str
    about: dict[str, str]
    records: list[Record] = field(default_factory=list)


class _UnusableError(Exception):
    pass


def read_parcels(resources: Iterable[ResourceLogs], rejected: Counter[str]) -> list[Parcel]:
    """Counts in `rejected`, by reason, the records that are no events of a job."""
    parcels: dict[tuple[str, str], Parcel] = {}
    count = 0
    for each in resources:
        count += 1 + sum(len(scope.log_records) for scope in each.scope_logs)
        if count > _limits.MAX_REQUEST_RECORDS:
            raise _limits.too_large(f"{_limits.MAX_REQUEST_RECORDS:,} records")
        resource = _Resource(_values(each.resource.attributes))
        for scope in each.scope_logs:
            for log in scope.log_records:
                attributes = _values(log.attributes)
                if attributes.get("stepring.synthetic") is True:
                    continue
                try:
                    record, run, life = resource.read(log, attributes)
                    resource.parcel(parcels, run, life).records.append(record)
                except _UnusableError as error:
                    rejected[str(error)] += 1
    return list(parcels.values())


class _Resource:
    def __init__(self, values: dict[str, object]) -> None:
        self._rank = _whole(values.pop("stepring.rank", 0), 1 << 31) or 0
        self._child = values.pop("stepring.child", False) is True
        # Keys with a dot first are this machine's own facts, such as where to look for rings.
        self._about = {
            key: str(value)
            for key, value in values.items()
            if value is not None and not key.startswith(".")
        }
        self._run = self._about.get("stepring.run")
        self._process = self._about.get("service.instance.id", "")
        self._size = sum(len(f"{key}{text}".encode()) + 4 for key, text in self._about.items())
        self._known: dict[tuple[str, str | None], Parcel] = {}

    def read(self, log: LogRecord, attributes: dict[str, object]) -> tuple[Record, str, str | None]:
        """The record, its run's name and, unless it is numbered, what marks its process's life."""
        name = log.body.string_value or log.event_name
        time_ns = log.time_unix_nano or log.observed_time_unix_nano
        if not name or not 0 < time_ns < _LIMIT:
            raise _UnusableError("a record needs an event's name as its body, and a time")
        sequence = _whole(attributes.pop("stepring.sequence", None), _LIMIT)
        if not (self._run and self._process):
            sequence = None

        # In stepring's own format these three keys may be the program's.
        hyperpod = sequence is None or {"job_name", "trace_id", "span_id"} <= attributes.keys()
        job, trace, span = (
            attributes.pop(key, None) if hyperpod else None
            for key in ("job_name", "trace_id", "span_id")
        )
        run = self._run or job or self._about.get("job_name")
        if not isinstance(run, str) or not 0 < len(run) <= 1024:
            raise _UnusableError("a record needs a job_name of 1 to 1024 characters")

        given = attributes.pop("stepring.step", None)
        if given is None and sequence is None:
            given = attributes.get("global_step")
        step = _whole(given, _STEP_LIMIT)
        bad_step = step is None and given is not None
        if step is not None and attributes.get("global_step") in (step, given):
            del attributes["global_step"]
        span_id = _span_id(span, log.span_id) if name.endswith(("_START", "_END")) else 0
        if span_id and name == "BATCH_END":
            step = None  # it has its START's

        thread = _whole(attributes.pop("thread.id", 0), 1 << 64) or 0
        task = _whole(attributes.pop("stepring.task", 0), 1 << 32) or 0
        status = attributes.pop("stepring.status", "ok")
        state = {}
        for key in [key for key in attributes if key.startswith(_STATE)]:
            value = attributes.pop(key)
            state[key.removeprefix(_STATE)] = int(value is True) or _whole(value, _LIMIT) or 0
        record = Record(
            time_ns=time_ns,
            name=name,
            step=step,
            attributes=attributes,
            track=task << 32 | (thread ^ thread >> 32) & 0xFFFF_FFFF,
            span_id=span_id,
            status=STATUS_NAMES.index(status) if status in STATUS_NAMES else 0,
            sequence=sequence,
            rank=self._rank,
            child=self._child,
            state=state,
            hyperpod=hyperpod,
            bad_step=bad_step,
        )
        if sequence is not None:
            return record, run, None
        return record, run, str(trace or log.trace_id.hex() or self._process).lower()

    def parcel(self, parcels: dict[tuple[str, str], Parcel], run: str, life: str | None) -> Parcel:
        if (run, life) in self._known:
            return self._known[run, life]
        added = {"stepring.run": run, RECEIVED: NUMBERED}
        if life is not None:
            stream = digest(life, self._rank)[:20]
            added |= {RECEIVED: UNNUMBERED, "service.instance.id": stream}
        elif re.fullmatch(r"[0-9a-f]{20}", self._process):
            stream = self._process
        else:
            stream = digest(self._process)[:20]
        if self._size + len(run.encode()) + 128 > _MAX_ABOUT_BYTES:
            raise _UnusableError("the resource attributes exceed 24 KiB")
        key = safe_run_name(run), stream
        if key not in parcels:
            if len(parcels) == _limits.MAX_REQUEST_STREAMS:
                raise _limits.too_large(f"{_limits.MAX_REQUEST_STREAMS:,} processes' records")
            parcels[key] = Parcel(*key, self._about | added)
        self._known[run, life] = parcels[key]
        return parcels[key]


def _values(pairs: Iterable[KeyValue]) -> dict[str, object]:
    """A list, a map or bytes become None, which the journal counts as a bad attribute."""
    values: dict[str, object] = {}
    for pair in pairs:
        value = pair.value
        kind = value.WhichOneof("value") or ""
        values[pair.key] = getattr(value, kind) if kind in _SCALARS else None
    return values


def _whole(value: object, limit: int) -> int | None:
    if isinstance(value, str | float) and re.fullmatch(r"[0-9]{1,20}(\.0)?", text := str(value)):
        value = int(text.removesuffix(".0"))
    return value if type(value) is int and 0 <= value < limit else None


def _span_id(attribute: object, own: bytes) -> int:
    if not attribute:
        return int.from_bytes(own) if len(own) == 8 else 0
    text = str(attribute)
    return int(text if re.fullmatch(r"[0-9a-fA-F]{16}", text) else digest(text)[:16], 16)
