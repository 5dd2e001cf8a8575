"""Sorts a request's records by the run and the process that they came from.

csrc/receive/ reads the records. This sees only where the sender changes.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from stepring import _core
from stepring._ids import digest
from stepring.config import safe_run_name
from stepring.model import GAP_KEY, samples_path, stored_about
from stepring.run import NUMBERED, UNNUMBERED
from stepring.serve import _limits
from stepring.serve._limits import RefusalError, Why

_MAX_ABOUT_BYTES = 24 << 10
_REMEMBERED_BYTES = 2 << 10
_TOO_LONG = "the resource attributes exceed 24 KiB"
_OWN_STREAM = re.compile(r"[0-9a-f]{20}")

Key = tuple[str, str]  # a run's directory or its samples', within the server's; and a stream


@dataclass(slots=True)
class StreamBatch:
    """The records of one process in one request."""

    key: Key
    numbered: bool
    about: Callable[[], dict[str, str]]  # needed only to open its stream
    ranges: list[tuple[int, int]] = field(default_factory=list)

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


class Splitter:
    """For any number of threads."""

    def __init__(self) -> None:
        self._keys: dict[bytes, Key] = {}  # of numbered records, by their encoded resource

    def split(self, request: _core.LogsRequest, rejected: Counter[str]) -> list[StreamBatch]:
        """Counts in `rejected`, by reason, the records that are no events of a job."""
        rejected["a record needs an event's name as its body, and a time"] += request.unusable
        batches: dict[Key, StreamBatch] = {}
        encoded, resource = request.encoded_resources(), None
        for number, numbered, job, trace, own_trace, (first, end) in request.stretches():
            if numbered and (key := self._keys.get(encoded[number])):
                about = partial(_about, request, number)
            else:
                if resource is None or resource.number != number:
                    resource = _Resource(request, number)
                try:
                    key, known = resource.place(job, None if numbered else (trace, own_trace))
                except _UnusableError as error:
                    rejected[str(error)] += end - first
                    continue
                about = partial(dict, known)
                if numbered:
                    self._remember(encoded[number], key)
            if key not in batches:
                if len(batches) == _limits.MAX_REQUEST_STREAMS:
                    raise _limits.too_large(f"{_limits.MAX_REQUEST_STREAMS:,} processes' records")
                batches[key] = StreamBatch(key, numbered, about)
            batches[key].ranges.append((first, end))
        return list(batches.values())

    def _remember(self, resource: bytes, key: Key) -> None:
        if len(self._keys) >= _limits.MAX_KNOWN_STREAMS:
            self._keys = {}
        if len(resource) <= _REMEMBERED_BYTES:
            self._keys[resource] = key


def _about(request: _core.LogsRequest, number: int) -> dict[str, str]:
    return _Resource(request, number).place(None, None)[1]


class _Resource:
    def __init__(self, request: _core.LogsRequest, number: int) -> None:
        self.number = number
        self._rank, values = request.resource(number)
        # Keys with a dot first are this machine's own facts, such as where to look for rings.
        self._about = about = {
            key: str(value) for key, value in values.items() if value is not None and key[:1] != "."
        }
        self._process = about.get("service.instance.id", "")
        self._size = len("".join([*about, *about.values()]).encode()) + 4 * len(about)
        self._known: dict[tuple[str, str | None], tuple[Key, dict[str, str]]] = {}

    def place(self, job: object, ids: tuple[object, bytes] | None) -> tuple[Key, dict[str, str]]:
        """A stream and its description. `ids` are the trace's, if its records are not numbered."""
        if self._size > _MAX_ABOUT_BYTES:  # before any work that grows with it
            raise _UnusableError(_TOO_LONG)
        life = None if ids is None else str(ids[0] or ids[1].hex() or self._process).lower()
        run = self._about.get("stepring.run") or job or self._about.get("job_name")
        if not isinstance(run, str) or not 0 < len(run) <= 1024:
            raise _UnusableError("a record needs a job_name of 1 to 1024 characters")
        if (run, life) in self._known:
            return self._known[run, life]
        added = {"stepring.run": run, _core.RECEIVED: NUMBERED}
        if life is not None:
            stream = digest(life, self._rank)[:20]
            added |= {_core.RECEIVED: UNNUMBERED, "service.instance.id": stream}
        elif _OWN_STREAM.fullmatch(self._process):
            stream = self._process
        else:
            stream = digest(self._process)[:20]
        if self._size + len(run.encode()) + 128 > _MAX_ABOUT_BYTES:
            raise _UnusableError(_TOO_LONG)
        folder, about = safe_run_name(run), self._about | added
        if about.get(GAP_KEY):
            folder, about = samples_path(folder), stored_about(about)
        self._known[run, life] = (folder, stream), about
        return self._known[run, life]


def _span_id(attribute: object) -> int:
    return int(digest(str(attribute))[:16], 16)
