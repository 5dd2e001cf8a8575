"""Gets a request to one destination by OTLP's rules: retries, throttling and size limits."""

import math
import random
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from stepring.config import Destination, describe_endpoint, require_transport
from stepring.otlp import _messages
from stepring.otlp._redaction import Redactor
from stepring.otlp._transport import Reply, Transport, Verdict

_FIRST_BACKOFF_S = 0.25
_LONGEST_BACKOFF_S = 8.0
_LONGEST_RETRY_AFTER_S = 3600.0
# A server that calls even this too large would otherwise get a request for every item.
_SMALLEST_SPLIT_BYTES = 2048
# A request that is over a quota's burst, as Loki counts it, is throttled however long we wait. So
# one that is throttled again is split. The cause may be only the rate, so that limit does not last.
_THROTTLED_LIMIT_S = 60.0


class FailedAttempt(NamedTuple):
    """A failed attempt that is worth another."""

    error: str
    failing_for: float  # seconds since the first attempt began
    backoff: float  # the wait that we would choose
    retry_after: float  # the wait that the server demands, or 0


class ExportResult(NamedTuple):
    """What became of a request in the end."""

    rejected: int
    message: str  # why; with nothing rejected, the server's warning or ""
    refusal: Verdict | None  # DENIED or UNSERVED, if it is the destination that is wrong


class Sender:
    def __init__(self, signal: str, destination: Destination, transport: Transport) -> None:
        self.signal = signal
        self.destination = destination
        self.last_success = time.monotonic()
        self._transport = transport
        self._redactor = Redactor(destination)
        self._random = random.Random()  # the module's own generator belongs to the training script
        self._size_limit = self._throttled_limit = math.inf
        self._throttled_at = -math.inf

    def send(
        self, request: bytes, items: int, pause: Callable[[FailedAttempt], None]
    ) -> ExportResult:
        """Send until each item is accepted or rejected. `pause` waits, or raises to give up."""
        rejected, message, refusal = 0, "", None
        pieces = [(request, items)]
        began, backoff, throttled = time.monotonic(), _FIRST_BACKOFF_S, False
        while pieces:
            request, items = pieces.pop()
            splittable = items > 1 and len(request) > _SMALLEST_SPLIT_BYTES
            if splittable and len(request) > self._limit():
                first, second = _messages.split_request(self.signal, request, items // 2)
                if first and second:
                    pieces += [(second, items - items // 2), (first, items // 2)]
                    continue
                splittable = False
            reply = self._transport.send(request)
            if reply.verdict is Verdict.RETRY:
                pause(self._failure(reply, began, backoff))
                if throttled and reply.throttled and splittable:
                    self._throttled_limit = len(request) * 3 // 4
                    self._throttled_at = time.monotonic()
                backoff, throttled = min(2 * backoff, _LONGEST_BACKOFF_S), reply.throttled
                pieces.append((request, items))
                continue
            began, backoff, throttled = time.monotonic(), _FIRST_BACKOFF_S, False
            if reply.verdict is Verdict.TOO_LARGE and splittable:
                self._size_limit = len(request) * 3 // 4
                pieces.append((request, items))
                continue
            if reply.verdict is Verdict.ACCEPTED:
                self.last_success = time.monotonic()
                lost = min(reply.rejected, items)
            else:
                lost = items
            if reply.verdict in (Verdict.DENIED, Verdict.UNSERVED):
                refusal = reply.verdict
            if lost or (reply.detail and not rejected):
                message = self._explain(reply)
            rejected += lost
        return ExportResult(rejected, message, refusal)

    def probe(self) -> tuple[Verdict, str]:
        """The answer to one request with nothing in it, and that answer in words."""
        reply = self._transport.send(b"")
        return reply.verdict, self._explain(reply)

    def close(self) -> None:
        self._transport.close()

    def explain_exception(self, error: Exception) -> str:
        detail = self._redactor.clean(f"{type(error).__name__}: {error}")
        return f"cannot export {self.signal}: {detail}"

    def _limit(self) -> float:
        lately = time.monotonic() - self._throttled_at < _THROTTLED_LIMIT_S
        return min(self._size_limit, self._throttled_limit if lately else math.inf)

    def _failure(self, reply: Reply, began: float, backoff: float) -> FailedAttempt:
        return FailedAttempt(
            self._explain(reply),
            time.monotonic() - began,
            backoff * self._random.uniform(0.8, 1.2),
            min(reply.retry_after or 0.0, _LONGEST_RETRY_AFTER_S),
        )

    def _explain(self, reply: Reply) -> str:
        where, signal = describe_endpoint(self.destination), self.signal
        remedy = ""
        if reply.verdict is Verdict.ACCEPTED:
            what = f"{where} {'rejected some' if reply.rejected else 'warned about'} {signal}"
        elif reply.verdict is Verdict.RETRY:
            what = f"cannot send {signal} to {where}"
            if "WRONG_VERSION_NUMBER" in reply.detail:
                remedy = " (if the collector has no TLS, start the endpoint with http://)"
        else:
            what = f"{where} refused {signal}"
            if reply.verdict is Verdict.DENIED:
                remedy = " (check the credentials in OTEL_EXPORTER_OTLP_HEADERS)"
            elif reply.verdict is Verdict.UNSERVED:
                remedy = f" (if it takes no {signal}, set OTEL_{signal.upper()}_EXPORTER=none)"
        parts = (what, reply.status, self._redactor.clean(reply.detail))
        return ": ".join(filter(None, parts)) + remedy


def open_senders(destinations: Mapping[str, Destination]) -> list[Sender]:
    """A sender for each signal. Nothing connects until the first request."""
    require_transport(destinations)
    senders = []
    channels = None
    for signal, destination in destinations.items():
        transport: Transport
        # Each transport is slow to import, and grpcio is optional.
        if destination["protocol"] == "grpc":
            from stepring.otlp._grpc import GrpcChannels, GrpcTransport

            channels = channels or GrpcChannels()
            transport = GrpcTransport(signal, destination, channels)
        else:
            from stepring.otlp._http import HttpTransport

            transport = HttpTransport(destination)
        senders.append(Sender(signal, destination, transport))
    return senders
