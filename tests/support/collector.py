"""A loopback OTLP receiver that decodes with the official protobuf classes.

with Collector("grpc") as collector:            # or "http/protobuf"
    collector.script(Unavailable(), Accept(rejected=2))     # then it accepts again
    ...                                         # send to collector.endpoint
    collector.wait_for(lambda: len(collector.spans) == 3)
    assert collector.spans[0].attributes["stepring.step"] == 0
"""

import contextlib
import gzip
import socket
import ssl
import threading
import time
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import trustme
from google.protobuf import any_pb2, duration_pb2
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

PROTOCOLS = ("grpc", "http/protobuf")

# For each signal: its module, its name in the service, and the field for rejected items.
_SERVICES = {
    "logs": (logs_service_pb2, "Logs", "rejected_log_records"),
    "traces": (trace_service_pb2, "Trace", "rejected_spans"),
    "metrics": (metrics_service_pb2, "Metrics", "rejected_data_points"),
}


@dataclass(frozen=True)
class Accept:
    """Keep the request. With `rejected` or `message`, answer with a partial success."""

    rejected: int = 0
    message: str = ""


@dataclass(frozen=True)
class Fail:
    """Answer with an HTTP status, or the gRPC code of that name. The defaults are not retryable."""

    http: int = 400
    grpc: str = "INVALID_ARGUMENT"
    message: str = "scripted failure"
    retry_after: float | str | None = None  # a string is sent as it is, over HTTP only
    bare_retry_info: bool = False  # use the trailer that the Python SDK reads


@dataclass(frozen=True)
class Hang:
    """Do not answer until the collector stops."""


@dataclass(frozen=True)
class Disconnect:
    """Close the connection with no answer; over gRPC, UNAVAILABLE."""


Unavailable = partial(Fail, 503, "UNAVAILABLE")
Unauthenticated = partial(Fail, 401, "UNAUTHENTICATED")
Throttle = partial(Fail, 429, "RESOURCE_EXHAUSTED", "slow down")  # Throttle(seconds)


def value_of(any_value):
    kind = any_value.WhichOneof("value")
    if kind == "array_value":
        return [value_of(each) for each in any_value.array_value.values]
    return None if kind is None else getattr(any_value, kind)


def attributes_of(message):
    attributes = {pair.key: value_of(pair.value) for pair in message.attributes}
    assert len(attributes) == len(message.attributes), "attribute keys must be unique"
    return attributes


class Item:
    """A log record or a span: the message's fields, with `attributes` and `resource` as dicts."""

    def __init__(self, message, resource):
        self.message = message
        self.resource = resource

    @cached_property
    def attributes(self):
        return attributes_of(self.message)

    @property
    def name(self):
        return self.message.name if hasattr(self.message, "name") else self.message.event_name

    @property
    def body(self):
        return value_of(self.message.body)

    def __getattr__(self, field):
        return getattr(self.message, field)

    def __repr__(self):
        return f"<{self.name} {self.attributes}>"


@dataclass
class Request:
    signal: str
    message: object
    headers: dict  # lower-case names
    size: int  # uncompressed
    peer: str  # the same for requests that share a connection
    time: float  # time.monotonic()
    reply: object

    @cached_property
    def items(self):
        if self.signal == "logs":
            groups = [
                (group.resource, scope.log_records)
                for group in self.message.resource_logs
                for scope in group.scope_logs
            ]
        elif self.signal == "traces":
            groups = [
                (group.resource, scope.spans)
                for group in self.message.resource_spans
                for scope in group.scope_spans
            ]
        else:
            groups = [
                (group.resource, scope.metrics)
                for group in self.message.resource_metrics
                for scope in group.scope_metrics
            ]
        items = []
        for resource, messages in groups:
            attributes = attributes_of(resource)
            items += [Item(message, attributes) for message in messages]
        return items


class Certificates:
    """A throwaway authority, with PEM files under `directory` for a server and a client."""

    def __init__(self, directory):
        authority = trustme.CA()
        self.server = authority.issue_cert("127.0.0.1", "localhost", "collector.invalid")
        client = authority.issue_cert("client.test")
        self.authority_pem = authority.cert_pem.bytes()
        self.authority = str(directory / "authority.pem")
        self.client_certificate = str(directory / "client.pem")
        self.client_key = str(directory / "client.key")
        authority.cert_pem.write_to_path(self.authority)
        client.cert_chain_pems[0].write_to_path(self.client_certificate)
        client.private_key_pem.write_to_path(self.client_key)


class Collector:
    """Receives one protocol on one port. It listens from construction until `stop()`.

    `requests` has every request that was decoded. `logs`, `spans`, `metrics` and `resources` come
    from the accepted ones. Requests get the scripted replies first, then `default`, which may be a
    function of the request.
    """

    def __init__(
        self,
        protocol="http/protobuf",
        *,
        signals=tuple(_SERVICES),
        max_bytes=4 << 20,
        tls=None,
        mutual_tls=False,
        accept_gzip=True,
    ):
        assert protocol in PROTOCOLS
        self.protocol = protocol
        self.signals = signals
        self.max_bytes = max_bytes
        self.tls = tls
        self.mutual_tls = mutual_tls
        self.accept_gzip = accept_gzip
        self.default = Accept()
        self.requests = []
        self.undecodable = []
        self.port = 0
        self._scripts = defaultdict(deque)
        self._lock = threading.Lock()
        self._server = None
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.stop()
        assert kind or not self.undecodable, "the official decoder refused a request"

    @property
    def endpoint(self):
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"

    @property
    def environ(self):
        """The variables that point a process at this collector."""
        environ = {"ENDPOINT": self.endpoint, "PROTOCOL": self.protocol}
        if self.tls:
            environ["CERTIFICATE"] = self.tls.authority
        if self.mutual_tls:
            environ["CLIENT_CERTIFICATE"] = self.tls.client_certificate
            environ["CLIENT_KEY"] = self.tls.client_key
        return {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in environ.items()}

    def start(self):
        """Listen; after `stop()`, on the same port again."""
        self._stopped = threading.Event()
        self._server = (_GrpcServer if self.protocol == "grpc" else _HttpServer)(self)
        self.port = self._server.port

    def stop(self):
        if self._server:
            self._stopped.set()
            self._server.stop()
            self._server = None

    def script(self, *replies, signal=None):
        """Queue replies for the next requests of `signal`, or of any signal."""
        with self._lock:
            self._scripts[signal].extend(replies)

    def wait_for(self, condition, timeout=20):
        """Return the first true value of `condition()`."""
        deadline = time.monotonic() + timeout
        while not (result := condition()):
            assert time.monotonic() < deadline, f"timed out after {len(self.requests)} requests"
            time.sleep(0.01)
        return result

    @property
    def logs(self):
        return [each for each in self._accepted("logs") if each.name != "STEPRING_FINDING"]

    @property
    def findings(self):
        """The log records that `logs` leaves out, since they are no events."""
        return [each for each in self._accepted("logs") if each.name == "STEPRING_FINDING"]

    @property
    def spans(self):
        return self._accepted("traces")

    @property
    def metrics(self):
        return self._accepted("metrics")

    @property
    def resources(self):
        """The distinct resources, as dicts."""
        items = self.logs + self.spans + self.metrics
        return list({frozenset(item.resource.items()): item.resource for item in items}.values())

    def _accepted(self, signal):
        return [
            item
            for request in list(self.requests)
            if request.signal == signal and isinstance(request.reply, Accept)
            for item in request.items
        ]

    def _receive(self, signal, body, headers, peer):
        module, name, _ = _SERVICES[signal]
        try:
            message = getattr(module, f"Export{name}ServiceRequest").FromString(body)
        except DecodeError as error:
            self.undecodable.append(body)
            return Fail(message=str(error))
        stopped = self._stopped
        with self._lock:
            script = self._scripts[signal] or self._scripts[None]
            reply = script.popleft() if script else self.default
            request = Request(signal, message, headers, len(body), peer, time.monotonic(), reply)
            if callable(reply):
                reply = request.reply = reply(request)
            self.requests.append(request)
        if isinstance(reply, Hang):
            stopped.wait()
            return Disconnect()
        return reply


def _response(signal, accept):
    module, name, rejected_field = _SERVICES[signal]
    response = getattr(module, f"Export{name}ServiceResponse")()
    if accept.rejected or accept.message:
        setattr(response.partial_success, rejected_field, accept.rejected)
        response.partial_success.error_message = accept.message
    return response.SerializeToString()


class _GrpcServer:
    def __init__(self, collector):
        self._collector = collector
        self._pool = ThreadPoolExecutor(32)
        options = [("grpc.max_receive_message_length", collector.max_bytes)]
        if not collector.accept_gzip:
            options.append(("grpc.compression_enabled_algorithms_bitset", 1))
        handlers = []
        for signal in collector.signals:
            (service,) = _SERVICES[signal][0].DESCRIPTOR.services_by_name.values()
            method = grpc.unary_unary_rpc_method_handler(partial(self._export, signal))
            handlers.append(
                grpc.method_handlers_generic_handler(service.full_name, {"Export": method})
            )
        self._server = grpc.server(self._pool, handlers, options=options)
        address = f"127.0.0.1:{collector.port}"
        if tls := collector.tls:
            credentials = grpc.ssl_server_credentials(
                [(tls.server.private_key_pem.bytes(), tls.server.cert_chain_pems[0].bytes())],
                tls.authority_pem if collector.mutual_tls else None,
                collector.mutual_tls,
            )
            self.port = self._server.add_secure_port(address, credentials)
        else:
            self.port = self._server.add_insecure_port(address)
        self._server.start()

    def stop(self):
        self._server.stop(0.2).wait()
        self._pool.shutdown()

    def _export(self, signal, body, context):
        headers = dict(context.invocation_metadata())
        reply = self._collector._receive(signal, body, headers, context.peer())
        if isinstance(reply, Accept):
            return _response(signal, reply)
        if isinstance(reply, Disconnect):
            reply = Unavailable()
        code = grpc.StatusCode[reply.grpc]
        if reply.retry_after is not None:
            delay = duration_pb2.Duration()
            delay.FromNanoseconds(int(reply.retry_after * 1e9))
            info = error_details_pb2.RetryInfo(retry_delay=delay)
            detail = any_pb2.Any()
            detail.Pack(info)
            status = status_pb2.Status(code=code.value[0], message=reply.message, details=[detail])
            if reply.bare_retry_info:
                trailer = ("google.rpc.retryinfo-bin", info.SerializeToString())
            else:
                trailer = ("grpc-status-details-bin", status.SerializeToString())
            context.set_trailing_metadata([trailer])
        return context.abort(code, reply.message)


class _HttpServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, collector):
        self.collector = collector
        self.connections = set()
        self.context = None
        if tls := collector.tls:
            self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.server.configure_cert(self.context)
            if collector.mutual_tls:
                self.context.load_verify_locations(tls.authority)
                self.context.verify_mode = ssl.CERT_REQUIRED
        super().__init__(("127.0.0.1", collector.port), _HttpHandler)
        self.port = self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def get_request(self):
        connection, address = super().get_request()
        if self.context:  # the handshake is left to the connection's own thread
            connection = self.context.wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            )
        self.connections.add(connection)
        return connection, address

    def close_request(self, request):
        self.connections.discard(request)
        super().close_request(request)

    def stop(self):
        self.shutdown()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        self.server_close()


class _HttpHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):  # clients here vanish and fail handshakes on purpose
            super().handle()

    def log_message(self, *_):
        """Keep the tests' output clean."""

    def do_POST(self):
        collector = self.server.collector
        length = int(self.headers["Content-Length"])
        if length > collector.max_bytes:  # as proxies do: refuse without reading, and hang up
            self.close_connection = True
            self._answer("", Fail(413))
            return
        body = self.rfile.read(length)
        if len(body) < length:
            self.close_connection = True
            return
        compressed = self.headers["Content-Encoding"] == "gzip"
        body = gzip.decompress(body) if compressed else body
        signal = self.path.partition("?")[0].rpartition("/v1/")[2]
        if signal not in collector.signals:
            reply = Fail(404)
        elif self.headers["Content-Type"] != "application/x-protobuf" or (
            compressed and not collector.accept_gzip
        ):
            reply = Fail(415)
        elif len(body) > collector.max_bytes:
            reply = Fail(413)
        else:
            headers = {name.lower(): value for name, value in self.headers.items()}
            headers[":path"] = self.path
            reply = collector._receive(signal, body, headers, str(self.client_address))
        self._answer(signal, reply)

    def _answer(self, signal, reply):
        if isinstance(reply, Disconnect):
            self.close_connection = True
            return
        if isinstance(reply, Accept):
            self.send_response(200)
            body = _response(signal, reply)
        else:
            self.send_response(reply.http)
            body = status_pb2.Status(message=reply.message).SerializeToString()
            if reply.retry_after is not None:
                self.send_header("Retry-After", str(reply.retry_after))
        self.send_header("Content-Type", "application/x-protobuf")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
