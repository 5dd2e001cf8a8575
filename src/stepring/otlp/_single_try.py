"""Gives a request one try, for callers whose next request makes up for one that failed."""

import threading
import time

from stepring.config import Destination
from stepring.otlp._sender import ExportResult, FailedAttempt, Sender, open_senders


class NotSentError(Exception):
    """It is worth another try. The message has no secret in it."""


class SingleTrySender:
    """`send` is for one thread, and `close` for any. Nothing is loaded until the first request."""

    def __init__(self, signal: str, destination: Destination) -> None:
        self._destinations = {signal: destination}
        self._sender: Sender | None = None
        self._lock = threading.Lock()
        self._closed = False
        self._throttled_until = 0.0

    def throttled_for(self) -> float:
        """What is left of the wait that the server asked for."""
        return max(self._throttled_until - time.monotonic(), 0.0)

    def send(self, request: bytes, items: int) -> ExportResult:
        with self._lock:
            if self._closed:
                raise NotSentError("the exporter has stopped")
            if self._sender is None:
                (self._sender,) = open_senders(self._destinations)
        return self._sender.send(request, items, self._give_up)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._sender is not None:
                self._sender.close()

    def _give_up(self, failure: FailedAttempt) -> None:
        self._throttled_until = time.monotonic() + failure.retry_after
        raise NotSentError(failure.error)
