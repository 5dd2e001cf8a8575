"""Requests to one URL: on a connection that is kept alive, and bounded in time and space.

It loads urllib3, so import it only once there is a URL to ask.
"""

import contextlib
import logging
import math
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib.parse import SplitResult, unquote

import urllib3

_NO_RETRIES = urllib3.Retry(False)
_TLS_ENDS = (ssl.SSLEOFError, ssl.SSLZeroReturnError)

# urllib3 logs each URL, whose query can be a secret, and an inline flusher shares a trainer's log.
_ours = ContextVar("stepring_request", default=False)
for _name in ("urllib3.connection", "urllib3.connectionpool"):
    logging.getLogger(_name).addFilter(lambda _: not _ours.get())


class Response(NamedTuple):
    status: int
    reason: str
    headers: Mapping[str, str]
    body: bytes | None  # as it was sent; None if it is over the limit
    delimited: bool  # if not, a broken connection looks like the body's end


class HttpClient:
    """Follows no redirect. `request` is for one thread at a time, and `close` for any."""

    def __init__(
        self,
        url: SplitResult,
        timeout: float | None,
        max_bytes: int,
        tls: Callable[[], ssl.SSLContext] = ssl.create_default_context,
        proxy: SplitResult | None = None,
    ) -> None:
        self._url, self._timeout, self._max_bytes = url, timeout, max_bytes
        self._tls, self._proxy = tls, proxy
        forwarded = proxy and url.scheme == "http"
        self._target = (url if forwarded else url._replace(scheme="", netloc="")).geturl()
        self._pool: urllib3.HTTPConnectionPool | None = None
        self._socket: socket.socket | None = None
        self._closed = False

    def request(self, method: str, headers: dict[str, str], body: bytes | None = None) -> Response:
        """Raises the cause, not urllib3's wrapper: OSError, ValueError or HTTPException."""
        if self._socket is not None and self._socket.fileno() >= 0:
            # The server may have dropped the idle connection, which is no failure.
            with contextlib.suppress(ConnectionError, *_TLS_ENDS):
                return self._attempt(method, headers, body)
        return self._attempt(method, headers, body)

    def close(self) -> None:
        self._closed = True
        if self._socket is not None:
            # This wakes a thread in `request`. The base class's method leaves alone the TLS state
            # that the thread is using.
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
        if self._pool is not None:
            self._pool.close()

    def _attempt(self, method: str, headers: dict[str, str], body: bytes | None) -> Response:
        self._check_open()
        deadline = time.monotonic() + (self._timeout or math.inf)
        token = _ours.set(True)
        try:
            self._pool = self._pool or self._open_pool()
            response = self._pool.urlopen(
                *(method, self._target, body, headers),
                retries=_NO_RETRIES,
                timeout=self._timeout,
                redirect=False,
                assert_same_host=False,
                preload_content=False,
                decode_content=False,
            )
            with contextlib.closing(response):
                delimited = response.chunked or response.length_remaining is not None
                content = self._read(response, deadline)
            response.release_conn()
        except urllib3.exceptions.HTTPError as error:
            raise _cause(error) from None
        finally:
            _ours.reset(token)
        return Response(
            response.status, response.reason or "", response.headers, content, delimited
        )

    def _read(self, response: urllib3.BaseHTTPResponse, deadline: float) -> bytes | None:
        content = bytearray()
        while piece := response.read1(1 << 16):
            content += piece
            if len(content) > self._max_bytes:
                return None
            if time.monotonic() > deadline:  # a trickle never trips the socket's own timeout
                raise TimeoutError("timed out")
        return bytes(content)

    def _open_pool(self) -> urllib3.HTTPConnectionPool:
        tls = self._tls() if self._url.scheme == "https" else None
        if self._proxy is None:
            pools = urllib3.PoolManager(ssl_context=tls)
        else:
            address, login = split_login(self._proxy)
            headers = urllib3.make_headers(proxy_basic_auth=login)
            pools = urllib3.ProxyManager(address.geturl(), proxy_headers=headers, ssl_context=tls)
        pool, client = pools.connection_from_url(self._url.geturl()), self

        class Connection(pool.ConnectionCls):  # type: ignore[name-defined, misc]
            def connect(self) -> None:
                super().connect()
                client._socket = getattr(self.sock, "socket", self.sock)  # TLS inside TLS wraps it
                client._check_open()

            def request(self, *arguments: Any, **keywords: Any) -> None:
                # A server may refuse and hang up before the body is through; its answer is still
                # there. urllib3 allows for that only without TLS.
                with contextlib.suppress(*_TLS_ENDS):
                    super().request(*arguments, **keywords)

        pool.ConnectionCls = Connection
        return pool

    def _check_open(self) -> None:
        if self._closed:
            raise ConnectionAbortedError("the client is closed")


def split_login(url: SplitResult) -> tuple[SplitResult, str | None]:
    """The URL without its `user:password`, and that as `urllib3.make_headers` takes it."""
    login = None
    if url.username is not None:  # urllib3 encodes as Latin-1, so this keeps the bytes
        text = f"{url.username}:{url.password or ''}".encode(errors="surrogateescape")
        login = unquote(text.decode("latin-1"), "latin-1")
    return url._replace(netloc=url.netloc.rpartition("@")[2]), login


def _cause(wrapper: urllib3.exceptions.HTTPError) -> BaseException:
    error: BaseException = wrapper
    while isinstance(error, urllib3.exceptions.HTTPError):
        wrapped = (each for each in error.args if isinstance(each, Exception))
        if (inner := error.__cause__ or next(wrapped, None)) is None:
            return error if isinstance(error, HTTPException | ValueError) else OSError(str(error))
        error = inner
    if isinstance(wrapper, urllib3.exceptions.ProxyError) and isinstance(error, ssl.SSLError):
        if error.reason == "WRONG_VERSION_NUMBER":
            return OSError("the proxy has no TLS, so start its URL with http://")
        return OSError(f"TLS through the proxy failed: {error}")
    return error
