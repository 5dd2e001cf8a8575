"""OTLP over HTTP, and /metrics."""

import asyncio
import asyncio.sslproto
import contextlib
import logging
import socket
import threading
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from aiohttp.http import HttpProcessingError

from stepring._warn import warn_once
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
_IDLE_S = 60
_LINGER_S = 2  # closing with a refused body unread would reset the connection, and lose the answer
_BACKLOG = 1024
_BUFFER_BYTES = 16 << 10
_MAX_GZIP_MEMBERS = 64

# Otherwise each TLS connection, however idle, takes 256 KiB.
asyncio.sslproto.SSLProtocol.max_size = _BUFFER_BYTES

# Each sender is told of its own errors.
_SENDERS_ERRORS = (HttpProcessingError, web.RequestPayloadError, OSError)
_log = logging.getLogger("stepring.serve")
_log.addFilter(lambda entry: not isinstance(entry.exc_info and entry.exc_info[1], _SENDERS_ERRORS))


class _Listener(socket.socket):
    """Limits connections, of which aiohttp sees only those that are through the TLS handshake."""

    def __init__(self, host: str, port: int) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__(family)
        self._open: list[socket.socket] = []
        self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Connections inherit this, which ends one whose peer does not read its answer.
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _IDLE_S * 1000)
        try:
            self.bind((host, port))
        except OSError as error:
            self.close()
            raise OSError(
                f"cannot listen on port {port} of {host} ({error.strerror}):"
                " choose another --http-port or --host"
            ) from None

    def accept(self) -> tuple[socket.socket, object]:
        connection, address = super().accept()
        if len(self._open) >= _limits.MAX_CONNECTIONS:
            self._open = [each for each in self._open if each.fileno() >= 0]
        if len(self._open) >= _limits.MAX_CONNECTIONS:
            connection.close()  # the sender will retry
            raise ConnectionAbortedError
        self._open.append(connection)
        return connection, address


class _Routes:
    def __init__(self, store: Store, scrape: Scrape, access: Access) -> None:
        self._store, self._scrape, self._access = store, scrape, access
        self._slots = asyncio.Semaphore(_limits.WORKERS)
        self.workers = ThreadPoolExecutor(_limits.WORKERS, "stepring-http")

    async def get(self, request: web.Request) -> web.Response:
        try:
            self._access.check(request.headers.get("Authorization", ""))
            if request.path != "/metrics":
                raise RefusalError(Why.NO_SUCH_PATH, "only /metrics can be read")
            text = await asyncio.to_thread(self._scrape.text)
        except RefusalError as refusal:
            return _refused(refusal, f"{refusal}\n".encode(), "text/plain")
        except (ImportError, OSError) as error:
            status = 501 if isinstance(error, ImportError) else 500
            return web.Response(status=status, body=f"{error}\n".encode(errors="replace"))
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE})

    async def post(self, request: web.Request) -> web.Response:
        try:
            return web.Response(body=await self._export(request), content_type=_PROTOBUF)
        except RefusalError as refusal:
            return _refused(refusal, refusal.encode(), _PROTOBUF)

    async def _export(self, request: web.Request) -> bytes:
        self._access.check(request.headers.get("Authorization", ""))
        if (signal := _SIGNALS.get(request.path)) is None:
            raise RefusalError(Why.NO_SUCH_PATH, f"post to one of {', '.join(_SIGNALS)}")
        encoding = request.headers.get("Content-Encoding", "identity").lower()
        if request.content_type != _PROTOBUF or encoding not in ("identity", "gzip"):
            raise RefusalError(Why.UNSUPPORTED, f"send {_PROTOBUF}, plain or with gzip")
        if request.content_length is None and "Transfer-Encoding" not in request.headers:
            raise RefusalError(Why.MALFORMED, "the request needs a Content-Length")
        if (request.content_length or 0) > MAX_REQUEST_BYTES:
            raise too_large()
        try:
            async with asyncio.timeout(_QUEUE_S):
                await self._slots.acquire()
        except TimeoutError:
            raise RefusalError(Why.UNAVAILABLE, "the server is busy") from None
        try:
            body = await _read(request)
            return await asyncio.get_running_loop().run_in_executor(
                self.workers,
                lambda: self._store.export(signal, _gunzip(body) if encoding == "gzip" else body),
            )
        finally:
            self._slots.release()


async def _read(request: web.Request) -> bytes:
    """Not `request.read()`, which keeps the body for as long as the connection is idle."""
    pieces, size = [], 0
    try:
        async with asyncio.timeout(_BODY_S):
            async for piece in request.content.iter_any():
                if (size := size + len(piece)) > MAX_REQUEST_BYTES:
                    raise too_large()
                pieces.append(piece)
    except TimeoutError:
        raise RefusalError(
            Why.UNAVAILABLE, f"the request took over {_BODY_S} s to arrive"
        ) from None
    except _SENDERS_ERRORS:
        raise RefusalError(Why.MALFORMED, "the request is cut short or malformed") from None
    return b"".join(pieces)


def _gunzip(data: bytes) -> bytes:
    """Not left to aiohttp, which takes a stream that is cut short for whole."""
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


def _refused(refusal: RefusalError, body: bytes, content_type: str) -> web.Response:
    response = web.Response(status=refusal.http_status, body=body, content_type=content_type)
    response.force_close()
    if refusal.http_status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if refusal.retry:
        response.headers["Retry-After"] = str(_limits.RETRY_AFTER_S)
    return response


@contextlib.contextmanager
def serving_http(
    host: str, port: int, store: Store, scrape: Scrape, access: Access
) -> Iterator[int]:
    """Gives the port."""
    routes, app = _Routes(store, scrape, access), web.Application()
    app.add_routes([web.get("/{path:.*}", routes.get), web.post("/{path:.*}", routes.post)])
    runner = web.AppRunner(
        app,
        logger=_log,
        access_log=None,
        auto_decompress=False,
        keepalive_timeout=_IDLE_S,
        lingering_time=_LINGER_S,
        read_bufsize=_BUFFER_BYTES,
        shutdown_timeout=_QUEUE_S,
    )
    # With a factory, the loop is not made the calling thread's own.
    events = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    with _Listener(host, port) as listener, routes.workers, events:
        loop, tls = events.get_loop(), access.tls.context if access.tls else None
        loop.set_exception_handler(
            lambda _, error: warn_once("serve: http", f"the HTTP port: {error['message']}")
        )
        events.run(runner.setup())
        events.run(web.SockSite(runner, listener, ssl_context=tls, backlog=_BACKLOG).start())
        thread = threading.Thread(target=loop.run_forever, name="stepring-http", daemon=True)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            events.run(runner.cleanup())  # lets the requests under way finish
