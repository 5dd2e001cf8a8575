"""Sends changes in findings as OTLP log records, and keeps them while the collector is away.

The field numbers are those of opentelemetry/proto/logs/v1/logs.proto.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable

from stepring._periodic import PeriodicTask
from stepring.model.report import FindingChange, Origin, to_json
from stepring.otlp._encoding import any_value, attributes, fixed, nested, number, request, text
from stepring.otlp._single_try import NotSentError, SingleTrySender
from stepring.recording._destinations import Destination

EVENT_NAME = "STEPRING_FINDING"
MAX_WAITING = 256

_MOST_RANKS = 1024
_MOST_STRETCHES = 32
_IDLE_S = 3600.0
_RETRIES_S = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
_LEVELS = ((0.85, 17, "ERROR"), (0.3, 13, "WARN"), (0.0, 9, "INFO"))


class FindingLog:
    """For any thread. `complain` hears why records are held up or refused."""

    def __init__(
        self, destination: Destination, complain: Callable[[str], None] = lambda _: None
    ) -> None:
        self.unsent: Counter[str] = Counter()  # by run
        self._courier = SingleTrySender("logs", destination)
        self._complain = complain
        self._lock = threading.Lock()
        self._waiting: dict[tuple[str, str, str], bytes] = {}  # by run, id and change
        self._failures = 0
        self.rounds = PeriodicTask("findings", self._send, _IDLE_S)

    def add(self, origin: Origin, changes: list[FindingChange]) -> None:
        with self._lock:
            for each in changes:
                key = origin.run, each.finding.id, each.change
                self._waiting.pop(key, None)  # only the latest growth is of interest
                self._waiting[key] = request(origin.resource, [_record(origin, each)])
            self._trim()
        self.rounds.wake(at_once=not self._failures)

    def stop(self) -> None:
        self.rounds.stop()
        self._courier.close()

    def _trim(self) -> None:
        for key in list(self._waiting)[:-MAX_WAITING]:
            del self._waiting[key]
            self.unsent[key[0]] += 1

    def _send(self) -> float | None:
        if remaining := self._courier.throttled_for():
            return remaining
        with self._lock:
            batch, self._waiting = self._waiting, {}
        if not batch:
            return None
        try:
            receipt = self._courier.send(b"".join(batch.values()), len(batch))
        except Exception as error:  # any other's message could quote a header
            known = isinstance(error, NotSentError)
            self._complain(str(error) if known else f"cannot send logs: {type(error).__name__}")
            with self._lock:
                older = {key: record for key, record in batch.items() if key not in self._waiting}
                self._waiting = older | self._waiting
                self._trim()
            self._failures += 1
            return _RETRIES_S[min(self._failures, len(_RETRIES_S)) - 1]
        self._failures = 0
        if receipt.rejected:
            self._complain(receipt.message)
            with self._lock:  # a server does not say which, so only the sum over runs is exact
                self.unsent.update(run for run, _, _ in list(batch)[: receipt.rejected])
        return None


def _record(origin: Origin, change: FindingChange) -> bytes:
    finding = change.finding
    values = {key: value for key, value in to_json(finding).items() if key != "evidence"}
    values |= {f"evidence.{name}": value for name, value in finding.evidence.items()}
    # Few back ends take an array of arrays.
    stretches = finding.steps[-_MOST_STRETCHES:]
    values["steps"] = [str(low) if low == high else f"{low}-{high}" for low, high in stretches]
    values["ranks"] = finding.ranks[:_MOST_RANKS]
    values |= {"change": change.change, "observer": origin.observer, "partial": origin.partial}
    named = {f"stepring.finding.{key}": value for key, value in values.items() if value is not None}
    named["stepring.synthetic"] = True  # no event of the job, so `serve` does not store it

    score = 0.0 if change.change == "ended" else finding.severity
    _, level, word = next((each for each in _LEVELS if score >= each[0]), _LEVELS[-1])
    now_ns = time.time_ns()
    return (
        fixed(1, "Q", now_ns)
        + number(2, level)
        + text(3, word)
        + nested(5, any_value(change.headline(origin)))
        + attributes(6, named)
        + fixed(11, "Q", now_ns)
        + text(12, EVENT_NAME)
    )
