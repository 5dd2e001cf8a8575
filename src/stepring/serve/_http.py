"""OTLP over HTTP, and /metrics."""

import contextlib
import re
import socket
import socketserver
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any

from stepring.live import CONTENT_TYPE
from stepring.serve import _limits
from stepring.serve._access import Access
from stepring.serve._limits import MAX_REQUEST_BYTES, RefusalError, Why, too_large
from stepring.serve._scrape import Scrape
from stepring.serve._store import Store

_SIGNALS = {f"/v1/{signal}": signal for signal in ("logs", "traces", "metrics")}
_PROTOBUF = "application/x-protobuf"
_QUEUE_S = 5
_BODY_S = 15  # a stalled sender must not keep one of the few workers
_LINGER_S = 2
_MAX_GZIP_MEMBERS = 64


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, host: str, port: int, store: Store, scrape: Scrape, access: Access) -> None:
        self.store, self.scrape, self.access = store, scrape, access
        self.workers = threading.Semaphore(_limits.WORKERS)
        self.stopped = False
        self._connections = threading.Semaphore(_limits.MAX_CONNECTIONS)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._connections.acquire(blocking=False)  # a sender retries if it is hung up on

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(_Handler.timeout)
            if self.access.tls is not None:
                request = self.access.tls.context.wrap_socket(request, server_side=True)
            with request:
                super().finish_request(request, client_address)
        finally:
            self._connections.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # which is a client that went away
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    timeout = 60
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        try:
            if self._admit() != "/metrics":
                raise RefusalError(Why.NO_SUCH_PATH, "only /metrics can be read")
            self._reply(200, self.server.scrape.text(), CONTENT_TYPE)
        except RefusalError as refusal:
            self._reply(refusal.http_status, f"{refusal}\n".encode(), "text/plain")
        except ImportError as error:
            self._reply(501, f"{error}\n".encode(), "text/plain")

    def do_POST(self) -> None:
        try:
            self._reply(200, self._export(), _PROTOBUF)
        except RefusalError as refusal:
            self._reply(refusal.http_status, refusal.encode(), _PROTOBUF, refusal.retry)
            # Closing with the body unread would reset the connection, and lose the reply.
            deadline = time.monotonic() + _LINGER_S
            self.connection.settimeout(_LINGER_S)
            while time.monotonic() < deadline and self.connection.recv(1 << 16):
                pass

    def log_message(self, format: str, *args: Any) -> None:
        """Each sender is told of its own errors."""

    def _admit(self) -> str:
        self.server.access.check(self.headers.get("Authorization", ""))
        return self.path.partition("?")[0]

    def _export(self) -> bytes:
        if (signal := _SIGNALS.get(self._admit())) is None:
            raise RefusalError(Why.NO_SUCH_PATH, f"post to one of {', '.join(_SIGNALS)}")
        encoding = self.headers.get("Content-Encoding", "identity").strip().lower()
        if self.headers.get_content_type() != _PROTOBUF or encoding not in ("identity", "gzip"):
            raise RefusalError(Why.UNSUPPORTED, f"send {_PROTOBUF}, plain or with gzip")
        if self.server.stopped or not self.server.workers.acquire(timeout=_QUEUE_S):
            raise RefusalError(Why.UNAVAILABLE, "the server is busy")
        try:
            self._deadline = time.monotonic() + _BODY_S
            self.connection.settimeout(_BODY_S)
            body = self._body()
            self.connection.settimeout(self.timeout)
            return self.server.store.export(signal, _gunzip(body) if encoding == "gzip" else body)
        finally:
            self.server.workers.release()

    def _body(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").strip().lower() != "chunked":
            length = self.headers.get("Content-Length", "").strip()
            if not re.fullmatch(r"[0-9]{1,20}", length):
                raise RefusalError(Why.MALFORMED, "the request needs a Content-Length")
            return self._read(int(length), MAX_REQUEST_BYTES)
        body = bytearray()
        while head := re.fullmatch(rb"([0-9a-fA-F]{1,16})(;.*)?\r\n", self.rfile.readline(256)):
            size = int(head[1], 16)
            body += self._read(size, MAX_REQUEST_BYTES - len(body))
            if self.rfile.read(2) != b"\r\n":
                break
            if size == 0:
                return bytes(body)
        raise RefusalError(Why.MALFORMED, "the request's chunks are malformed")

    def _read(self, size: int, room: int) -> bytes:
        if size > room:
            raise too_large()
        data = bytearray()
        while len(data) < size:
            if time.monotonic() > self._deadline:
                raise RefusalError(Why.UNAVAILABLE, f"the request took over {_BODY_S} s to arrive")
            if not (piece := self.rfile.read1(size - len(data))):
                raise RefusalError(Why.MALFORMED, "the request is shorter than it says")
            data += piece
        return bytes(data)

    def _reply(self, status: int, body: bytes, kind: str, retry: bool = False) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        if status != 200:
            self.send_header("Connection", "close")
        if status == 401:
            self.send_header("WWW-Authenticate", "Bearer")
        if retry:
            self.send_header("Retry-After", str(_limits.RETRY_AFTER_S))
        self.end_headers()
        self.wfile.write(body)


def _gunzip(data: bytes) -> bytes:
    plain = b""
    with contextlib.suppress(zlib.error):
        for _ in range(_MAX_GZIP_MEMBERS):
            member = zlib.decompressobj(wbits=31)
            plain += member.decompress(data, MAX_REQUEST_BYTES + 1 - len(plain))
            if len(plain) > MAX_REQUEST_BYTES:
                raise too_large()
            if not member.eof:
                break
            if not (data := member.unused_data):
                return plain
    raise RefusalError(Why.MALFORMED, "the request is not valid gzip")


@contextlib.contextmanager
def serving_http(
    host: str, port: int, store: Store, scrape: Scrape, access: Access
) -> Iterator[int]:
    """Gives the port."""
    try:
        server = _Server(host, port, store, scrape, access)
    except OSError as error:
        raise OSError(
            f"cannot listen on port {port} of {host} ({error.strerror}):"
            " choose another --http-port or --host"
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.stopped = True
            server.shutdown()
            deadline = time.monotonic() + _QUEUE_S
            for _ in range(_limits.WORKERS):  # lets the requests under way finish
                server.workers.acquire(timeout=max(deadline - time.monotonic(), 0))
