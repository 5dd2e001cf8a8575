"""Sends the server's findings on to a collector, as OTLP log records and metrics."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping

from stepring._periodic import PeriodicTask
from stepring._warn import warn_once
from stepring.config import Destination, export_interval, resolve_destinations
from stepring.model import Collection, Point
from stepring.model.report import Origin
from stepring.otlp import FindingLog, NotSentError, SingleTrySender, encode_metrics

_RETRY_S = 5.0
_LAST_EXPORT_S = 1.0


@contextlib.contextmanager
def forwarding(endpoint: str, environ: Mapping[str, str]) -> Iterator["Forwarder"]:
    """The `OTEL_*` variables give all but the endpoint. Raises ValueError if that is bad."""
    try:
        destinations = resolve_destinations(endpoint, None, environ)
    except ValueError as error:
        raise ValueError(f"--forward {str(error).removeprefix('endpoint ')}") from None
    if not destinations.keys() & {"logs", "metrics"}:
        raise ValueError(
            "--forward has nothing to send: unset OTEL_LOGS_EXPORTER or OTEL_METRICS_EXPORTER"
        )
    with contextlib.closing(Forwarder(destinations, export_interval(environ))) as forwarder:
        yield forwarder


class Forwarder:
    def __init__(self, destinations: Mapping[str, Destination], interval: float) -> None:
        self._started_ns = time.time_ns()
        self._interval = interval
        self._lock = threading.Lock()
        self._unsent: dict[str, Collection] = {}  # of each run that has been diagnosed since
        self._sender: SingleTrySender | None = None
        self._task = PeriodicTask("metrics", self._send, interval)
        if "metrics" in destinations:
            self._sender = SingleTrySender("metrics", destinations["metrics"])
        self.log = FindingLog(destinations["logs"], _warn) if "logs" in destinations else None

    def add(self, origin: Origin, points: list[Point], *, urgent: bool) -> None:
        with self._lock:
            self._unsent[origin.run] = Collection(points, self._started_ns, dict(origin.resource))
        if urgent:
            self._task.wake(at_once=True)

    def close(self) -> None:
        self._task.wake(at_once=True)
        if self.log is not None:
            self.log.rounds.wake(at_once=True)
            self.log.rounds.wait(_LAST_EXPORT_S)
            self.log.stop()
        self._task.wait(_LAST_EXPORT_S)
        self._task.stop()
        if self._sender is not None:
            self._sender.close()

    def _send(self) -> float | None:
        if self._sender and (remaining := self._sender.throttled_for()):
            return remaining
        with self._lock:
            runs, self._unsent = self._unsent, {}
        if not (runs and self._sender):
            return None
        try:
            requests = [encode_metrics(each, time.time_ns()) for each in runs.values()]
            joined = b"".join(request for request, _ in requests)
            result = self._sender.send(joined, sum(items for _, items in requests))
        except Exception as error:
            _warn(str(error) if isinstance(error, NotSentError) else type(error).__name__)
            with self._lock:
                self._unsent = runs | self._unsent
            return min(self._interval, _RETRY_S)
        if result.rejected:
            _warn(result.message)
        return None


def _warn(problem: str) -> None:
    warn_once(f"serve: forward {problem.partition(': ')[0]}", f"--forward: {problem}")
