"""Sends changes in findings as OTLP log records, and keeps them while the collector is away."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence

from stepring._periodic import PeriodicTask
from stepring.config import Destination
from stepring.model.report import FindingChange, Origin, group_title, stack_lines, to_json
from stepring.otlp._messages import add_attributes, set_scope, set_value
from stepring.otlp._single_try import NotSentError, SingleTrySender

EVENT_NAME = "STEPRING_FINDING"
MAX_WAITING = 256

_MAX_RANKS = 1024
_MAX_STEP_RANGES = 32
_MAX_FRAMES = 32
_MAX_GROUPS = 6
_MAX_FRAMES_IN_GROUP = 8
_IDLE_S = 3600.0
_RETRIES_S = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
_LEVELS = ((0.85, "ERROR"), (0.3, "WARN"))
# LogRecord.event_name, encoded: the classes that work with protobuf 4 do not have that field.
_EVENT_NAME_FIELD = b"\x62%c%b" % (len(EVENT_NAME), EVENT_NAME.encode())


class FindingLog:
    """For any thread. `on_error` is told why records are held up or refused."""

    def __init__(
        self, destination: Destination, on_error: Callable[[str], None] = lambda _: None
    ) -> None:
        self.unsent: Counter[str] = Counter()  # by run
        self._sender = SingleTrySender("logs", destination)
        self._on_error = on_error
        self._lock = threading.Lock()
        self._waiting: dict[tuple[str, str, str], bytes] = {}  # by run, id and change
        self._failures = 0
        self.rounds = PeriodicTask("findings", self._send, _IDLE_S)

    def add(self, origin: Origin, changes: list[FindingChange]) -> None:
        with self._lock:
            for each in changes:
                key = origin.run, each.finding.id, each.change
                self._waiting.pop(key, None)  # only the latest growth is of interest
                self._waiting[key] = _request(origin, each)
            self._trim()
        self.rounds.wake(at_once=not self._failures)

    def stop(self) -> None:
        self.rounds.stop()
        self._sender.close()

    def _trim(self) -> None:
        for key in list(self._waiting)[:-MAX_WAITING]:
            del self._waiting[key]
            self.unsent[key[0]] += 1

    def _send(self) -> float | None:
        if remaining := self._sender.throttled_for():
            return remaining
        with self._lock:
            batch, self._waiting = self._waiting, {}
        if not batch:
            return None
        try:
            result = self._sender.send(b"".join(batch.values()), len(batch))
        except Exception as error:  # any other's message could quote a header
            known = isinstance(error, NotSentError)
            self._on_error(str(error) if known else f"cannot send logs: {type(error).__name__}")
            with self._lock:
                older = {key: record for key, record in batch.items() if key not in self._waiting}
                self._waiting = older | self._waiting
                self._trim()
            self._failures += 1
            return _RETRIES_S[min(self._failures, len(_RETRIES_S)) - 1]
        self._failures = 0
        if result.rejected:
            self._on_error(result.message)
            with self._lock:  # a server does not say which, so only the sum over runs is exact
                self.unsent.update(run for run, _, _ in list(batch)[: result.rejected])
        return None


def _lines(stack: Sequence[str], most: int) -> list[str]:
    return [line.text for line in stack_lines(stack, most)]


def _request(origin: Origin, change: FindingChange) -> bytes:
    """Requests may be concatenated."""
    from opentelemetry.proto.logs.v1.logs_pb2 import LogsData, SeverityNumber

    finding = change.finding
    values = {key: value for key, value in to_json(finding).items() if key != "evidence"}
    values |= {f"evidence.{name}": value for name, value in finding.evidence.items()}
    # Few back ends take an array of arrays.
    ranges = finding.steps[-_MAX_STEP_RANGES:]
    values["steps"] = [str(low) if low == high else f"{low}-{high}" for low, high in ranges]
    values["ranks"] = finding.ranks[:_MAX_RANKS]
    values["stack"] = finding.stack and _lines(finding.stack, _MAX_FRAMES)
    values["stacks"] = [
        "\n".join([group_title(group), *_lines(group.stack, _MAX_FRAMES_IN_GROUP)])
        for group in finding.stacks[:_MAX_GROUPS]
    ]
    values |= {"change": change.change, "observer": origin.observer, "partial": origin.partial}
    named = {f"stepring.finding.{key}": value for key, value in values.items() if value is not None}
    named["stepring.synthetic"] = True  # no event of the job, so `serve` does not store it

    score = 0.0 if change.change == "ended" else finding.severity
    level = next((word for least, word in _LEVELS if score >= least), "INFO")

    request = LogsData()  # the same fields as an export request
    group = request.resource_logs.add()
    add_attributes(group.resource.attributes, origin.resource)
    scope = group.scope_logs.add()
    set_scope(scope.scope)
    record = scope.log_records.add(severity_text=level)
    record.severity_number = SeverityNumber.Value(f"SEVERITY_NUMBER_{level}")
    record.time_unix_nano = record.observed_time_unix_nano = time.time_ns()
    record.MergeFromString(_EVENT_NAME_FIELD)
    set_value(record.body, change.headline(origin))
    add_attributes(record.attributes, named)
    return request.SerializeToString()
