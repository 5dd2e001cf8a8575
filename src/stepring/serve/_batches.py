"""Sorts a request's records by the run and the process that they came from.

csrc/receive/ reads the records. This sees only where the sender changes.
"""

import re
from collections import Counter
from dataclasses import dataclass, field

from stepring import _core
from stepring._ids import digest
from stepring.config import safe_run_name
from stepring.model import GAP_KEY, samples_path, stored_about
from stepring.run import NUMBERED, UNNUMBERED
from stepring.serve import _limits
from stepring.serve._limits import RefusalError, Why

_MAX_ABOUT_BYTES = 24 << 10
_TOO_LONG = "the resource attributes exceed 24 KiB"
_OWN_STREAM = re.compile(r"[0-9a-f]{20}")

Key = tuple[str, str]  # a run's directory or its samples', within the server's; and a stream


@dataclass
class StreamBatch:
    """The records of one process in one request."""

    key: Key
    about: dict[str, str]
    ranges: list[tuple[int, int]] = field(default_factory=list)

    @property
    def numbered(self) -> bool:
        return self.about[_core.RECEIVED] == NUMBERED

    @property
    def size(self) -> int:
        return sum(end - first for first, end in self.ranges)


class _UnusableError(Exception):
    pass


def read_request(body: bytes) -> _core.LogsRequest:
    try:
        return _core.LogsRequest(body, _limits.MAX_REQUEST_RECORDS, _span_id)
    except _core.MalformedError as error:
        raise RefusalError(Why.MALFORMED, str(error)) from None
    except _core.TooManyRecordsError:
        raise _limits.too_large(f"{_limits.MAX_REQUEST_RECORDS:,} records") from None


def split_by_stream(request: _core.LogsRequest, rejected: Counter[str]) -> list[StreamBatch]:
    """Counts in `rejected`, by reason, the records that are no events of a job."""
    rejected["a record needs an event's name as its body, and a time"] += request.unusable
    batches: dict[Key, StreamBatch] = {}
    resource = None
    for number, numbered, job, trace, own_trace, (first, end) in request.stretches():
        if resource is None or resource.number != number:
            resource = _Resource(number, *request.resource(number))
        if resource.size > _MAX_ABOUT_BYTES:  # before any work that grows with it
            rejected[_TOO_LONG] += end - first
            continue
        life = None if numbered else str(trace or own_trace.hex() or resource.process).lower()
        try:
            resource.batch(batches, job, life).ranges.append((first, end))
        except _UnusableError as error:
            rejected[str(error)] += end - first
    return list(batches.values())


class _Resource:
    def __init__(self, number: int, rank: int, values: dict[str, object]) -> None:
        self.number = number
        # Keys with a dot first are this machine's own facts, such as where to look for rings.
        self._about = about = {
            key: str(value) for key, value in values.items() if value is not None and key[:1] != "."
        }
        self.process = about.get("service.instance.id", "")
        self.size = len("".join([*about, *about.values()]).encode()) + 4 * len(about)
        self._rank = rank
        self._known: dict[tuple[str, str | None], StreamBatch] = {}

    def batch(self, batches: dict[Key, StreamBatch], job: object, life: str | None) -> StreamBatch:
        """`life` marks one life of a process that does not number its records."""
        run = self._about.get("stepring.run") or job or self._about.get("job_name")
        if not isinstance(run, str) or not 0 < len(run) <= 1024:
            raise _UnusableError("a record needs a job_name of 1 to 1024 characters")
        if (run, life) in self._known:
            return self._known[run, life]
        added = {"stepring.run": run, _core.RECEIVED: NUMBERED}
        if life is not None:
            stream = digest(life, self._rank)[:20]
            added |= {_core.RECEIVED: UNNUMBERED, "service.instance.id": stream}
        elif _OWN_STREAM.fullmatch(self.process):
            stream = self.process
        else:
            stream = digest(self.process)[:20]
        if self.size + len(run.encode()) + 128 > _MAX_ABOUT_BYTES:
            raise _UnusableError(_TOO_LONG)
        folder, about = safe_run_name(run), self._about | added
        if about.get(GAP_KEY):
            folder, about = samples_path(folder), stored_about(about)
        key = folder, stream
        if key not in batches:
            if len(batches) == _limits.MAX_REQUEST_STREAMS:
                raise _limits.too_large(f"{_limits.MAX_REQUEST_STREAMS:,} processes' records")
            batches[key] = StreamBatch(key, about)
        self._known[run, life] = batches[key]
        return batches[key]


def _span_id(attribute: object) -> int:
    return int(digest(str(attribute))[:16], 16)
