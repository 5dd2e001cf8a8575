"""OTLP over gRPC. Requests are already encoded, so no generated code is needed."""

import re
import threading
from pathlib import Path
from urllib.parse import urlsplit

import grpc

from stepring.config import Destination
from stepring.otlp import _messages
from stepring.otlp._transport import MAX_RESPONSE_BYTES, Reply, Verdict, is_loopback, user_agent

_METHODS = {
    "logs": "/opentelemetry.proto.collector.logs.v1.LogsService/Export",
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
}

_VERDICTS = {
    grpc.StatusCode.CANCELLED: Verdict.RETRY,
    grpc.StatusCode.DEADLINE_EXCEEDED: Verdict.RETRY,
    grpc.StatusCode.ABORTED: Verdict.RETRY,
    grpc.StatusCode.OUT_OF_RANGE: Verdict.RETRY,
    grpc.StatusCode.UNAVAILABLE: Verdict.RETRY,
    grpc.StatusCode.DATA_LOSS: Verdict.RETRY,
    grpc.StatusCode.UNAUTHENTICATED: Verdict.DENIED,
    grpc.StatusCode.PERMISSION_DENIED: Verdict.DENIED,
    grpc.StatusCode.UNIMPLEMENTED: Verdict.UNSERVED,
}

# Servers use these codes for other things too, so only the wording marks a size limit. grpcio
# says "CLIENT:" when it is the response that was too large.
_SIZE_CODES = (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.OUT_OF_RANGE)
_SIZE_WORDING = re.compile(r"(?!.*CLIENT:).*(larger than|too (large|big)|max.* size)", re.I | re.S)

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_RESPONSE_BYTES),
    # By default a channel waits up to two minutes to reconnect, long after a job has ended.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 2000),
    ("grpc.http2.bdp_probe", 0),  # pings that size our receiving window, and replies are tiny
    ("grpc.use_local_subchannel_pool", 1),
)


class GrpcChannels:
    """One channel for all the signals that go to the same server with the same identity."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[tuple[str | None, ...], grpc.Channel] = {}
        self._closed = False

    def get(self, destination: Destination) -> grpc.Channel:
        key = (
            destination["url"],
            destination["certificate"],
            destination["client_certificate"],
            destination["client_key"],
            destination["headers"].get("user-agent"),
        )
        with self._lock:
            if self._closed:
                raise ConnectionAbortedError("the exporter has stopped")
            if key not in self._open:
                self._open[key] = _open_channel(destination)
            return self._open[key]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            channels, self._open = self._open, {}
        for channel in channels.values():
            channel.close()


class GrpcTransport:
    def __init__(self, signal: str, destination: Destination, channels: GrpcChannels) -> None:
        self._method = _METHODS[signal]
        self._destination = destination
        self._channels = channels
        self._metadata = tuple(
            (name, value.encode() if name.endswith("-bin") else value)
            for name, value in destination["headers"].items()
            if name != "user-agent"
        )
        self._compression = grpc.Compression.Gzip if destination["compression"] == "gzip" else None

    def send(self, request: bytes) -> Reply:
        try:
            export: grpc.UnaryUnaryMultiCallable[bytes, bytes]
            export = self._channels.get(self._destination).unary_unary(self._method)
            response = export(
                request,
                timeout=self._destination["timeout"],
                metadata=self._metadata,
                compression=self._compression,
            )
        except grpc.RpcError as error:
            return _failure(error)
        except (OSError, ValueError) as error:  # an unreadable TLS file, or a closed channel
            return Reply(Verdict.RETRY, "no connection", str(error))
        rejected, message = _messages.partial_success(response)
        return Reply(Verdict.ACCEPTED, detail=message, rejected=rejected)

    def close(self) -> None:
        self._channels.close()


def _open_channel(destination: Destination) -> grpc.Channel:
    url = urlsplit(destination["url"])
    secure = url.scheme == "https"
    address = url.netloc if url.port else f"{url.netloc.rstrip(':')}:{443 if secure else 80}"
    target = f"dns:///{address}"
    options = [
        *_OPTIONS,
        ("grpc.primary_user_agent", user_agent(destination)),
        ("grpc.enable_http_proxy", int(not is_loopback(url.hostname or ""))),
    ]
    if not secure:
        return grpc.insecure_channel(target, options)
    credentials = grpc.ssl_channel_credentials(
        _read(destination["certificate"]),
        _read(destination["client_key"]),
        _read(destination["client_certificate"]),
    )
    return grpc.secure_channel(target, credentials, options)


def _read(path: str | None) -> bytes | None:
    return Path(path).read_bytes() if path else None


def _failure(error: grpc.RpcError) -> Reply:
    code, detail, delay = error.code(), error.details() or "", _retry_delay(error)
    if throttled := code is grpc.StatusCode.RESOURCE_EXHAUSTED and delay is not None:
        verdict = Verdict.RETRY
    elif code in _SIZE_CODES and _SIZE_WORDING.match(detail):
        verdict = Verdict.TOO_LARGE
    else:
        verdict = _VERDICTS.get(code, Verdict.INVALID)
    return Reply(verdict, f"gRPC {code.name}", detail, retry_after=delay, throttled=throttled)


def _retry_delay(error: grpc.RpcError) -> float | None:
    trailers: dict[str, object] = dict(error.trailing_metadata() or ())  # type: ignore[arg-type]
    if isinstance(info := trailers.get("google.rpc.retryinfo-bin"), bytes):
        return _messages.retry_delay(info)
    if isinstance(status := trailers.get("grpc-status-details-bin"), bytes):
        return _messages.status_retry_delay(status)
    return None
