"""OTLP over gRPC."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NoReturn

import grpc

from stepring.serve import _limits
from stepring.serve._access import Access
from stepring.serve._limits import RefusalError
from stepring.serve._store import Store

_SIGNALS = {
    "/opentelemetry.proto.collector.logs.v1.LogsService/Export": "logs",
    "/opentelemetry.proto.collector.trace.v1.TraceService/Export": "traces",
    "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export": "metrics",
}
_CODES = {code.value[0]: code for code in grpc.StatusCode}
_OPTIONS = (
    ("grpc.max_receive_message_length", _limits.MAX_REQUEST_BYTES),
    ("grpc.so_reuseport", 0),  # or a second server would silently take half the requests
    ("grpc.http2.bdp_probe", 0),  # or each request that waits its turn is read into memory whole
    ("grpc.experimental.tcp_max_read_buffer_size", 64 << 10),  # or each connection keeps 1 MiB
)
_GRACE_S = 5


class _Services(grpc.GenericRpcHandler):
    def __init__(self, store: Store, access: Access) -> None:
        self._access = access
        self._handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            method: grpc.unary_unary_rpc_method_handler(partial(_export, store, signal))
            for method, signal in _SIGNALS.items()
        }

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        if (handler := self._handlers.get(details.method)) is None:
            return None
        try:
            self._access.check(str(dict(details.invocation_metadata).get("authorization", "")))
        except RefusalError as error:
            denial = error
            # As a stream, so that the request is never read.
            return grpc.stream_unary_rpc_method_handler(lambda _, call: _refuse(call, denial))
        return handler


def _export(store: Store, signal: str, body: bytes, call: grpc.ServicerContext) -> bytes:
    try:
        return store.export(signal, body)
    except RefusalError as refusal:
        _refuse(call, refusal)


def _refuse(call: grpc.ServicerContext, refusal: RefusalError) -> NoReturn:
    call.set_trailing_metadata((("grpc-status-details-bin", refusal.encode()),))
    call.abort(_CODES[refusal.grpc_code], str(refusal))


@contextlib.contextmanager
def serving_grpc(address: str, store: Store, access: Access) -> Iterator[int]:
    """Gives the port."""
    with ThreadPoolExecutor(_limits.WORKERS, "stepring-grpc") as workers:
        server = grpc.server(workers, [_Services(store, access)], options=_OPTIONS)
        try:
            if access.tls is None:
                port = server.add_insecure_port(address)
            else:
                credentials = grpc.ssl_server_credentials([(access.tls.key, access.tls.chain)])
                port = server.add_secure_port(address, credentials)
        except RuntimeError:
            raise OSError(f"cannot listen on {address}: choose another --grpc-port") from None
        server.start()
        try:
            yield port
        finally:
            server.stop(_GRACE_S).wait()
