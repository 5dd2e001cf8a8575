"""OTLP over HTTP, on one connection that is kept alive, with the standard library alone."""

import base64
import contextlib
import datetime
import email.utils
import http.client
import math
import socket
import ssl
import time
import urllib.request
import zlib
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

from stepring.export import _wire
from stepring.export._transport import MAX_RESPONSE_BYTES, Reply, Verdict, is_loopback, user_agent
from stepring.recording._destinations import Destination

_GZIP_FRAMING = 16 + zlib.MAX_WBITS
_GZIP_LEVEL = 1  # the flusher shares its cores with training
_DISCONNECTS = (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError)

_VERDICTS = {
    **dict.fromkeys((429, 502, 503, 504), Verdict.RETRY),
    **dict.fromkeys((401, 403, 407), Verdict.DENIED),
    # Following a redirect would hand the headers to a server that the user never named.
    **dict.fromkeys((301, 302, 303, 307, 308, 404, 405, 501), Verdict.UNSERVED),
    413: Verdict.TOO_LARGE,
}


class HttpTransport:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._url = urlsplit(destination["url"])
        self._target = self._url._replace(scheme="", netloc="").geturl()
        self._headers = destination["headers"] | {
            "content-type": "application/x-protobuf",
            "user-agent": user_agent(destination),
        }
        if destination["compression"] == "gzip":
            self._headers["content-encoding"] = "gzip"
        self._proxy = _proxy_for(self._url)
        if self._proxy and self._url.scheme == "http":
            self._target = destination["url"]
            self._headers |= _proxy_authorization(self._proxy)
        self._tls: ssl.SSLContext | None = None
        self._connection: http.client.HTTPConnection | None = None
        self._sending = False
        self._closed = False

    def send(self, request: bytes) -> Reply:
        if self._destination["compression"] == "gzip":
            request = zlib.compress(request, _GZIP_LEVEL, _GZIP_FRAMING)
        self._sending = True
        try:
            if self._connection is not None:
                # The server may have dropped the idle connection, which is no failure.
                with contextlib.suppress(*_DISCONNECTS):
                    return self._post(request)
                self._disconnect()
            return self._post(request)
        except (OSError, ValueError, http.client.HTTPException) as error:
            self._disconnect()
            return _no_answer(error)
        finally:
            self._sending = False
            if self._closed:
                self._disconnect()

    def close(self) -> None:
        self._closed = True
        connection = self._connection
        if not self._sending:
            self._disconnect()
        elif connection and (open_socket := connection.sock):
            # This wakes the sending thread, which then closes the socket. The base class's method
            # leaves alone the TLS state that the thread is using.
            with contextlib.suppress(OSError):
                socket.socket.shutdown(open_socket, socket.SHUT_RDWR)

    def _post(self, body: bytes) -> Reply:
        timeout = self._destination["timeout"]
        deadline = time.monotonic() + (timeout or math.inf)
        connection = self._connection
        if connection is None and not self._closed:
            connection = self._connection = self._new_connection()
            connection.connect()
        if connection is None or self._closed:
            raise ConnectionAbortedError("the exporter has stopped")
        # A server may refuse and hang up before the body is through; its answer is still there.
        cut_short = True
        with contextlib.suppress(*_DISCONNECTS):
            connection.request("POST", self._target, body, self._headers)
            cut_short = False
        with connection.getresponse() as response:
            content = _read(response, deadline)
        if cut_short or content is None or response.will_close:
            self._disconnect()
        if content is None:
            return Reply(Verdict.INVALID, f"a response of over {MAX_RESPONSE_BYTES >> 20} MiB")
        return _interpret(response, content)

    def _new_connection(self) -> http.client.HTTPConnection:
        secure = self._url.scheme == "https"
        server = self._url.hostname or "", self._url.port or (443 if secure else 80)
        peer = (self._proxy.hostname or "", self._proxy.port or 80) if self._proxy else server
        timeout = self._destination["timeout"]
        if not secure:
            return http.client.HTTPConnection(*peer, timeout=timeout)
        self._tls = self._tls or _tls_context(self._destination)
        connection = http.client.HTTPSConnection(*peer, timeout=timeout, context=self._tls)
        if self._proxy:
            connection.set_tunnel(*server, headers=_proxy_authorization(self._proxy))
        return connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()


def _tls_context(destination: Destination) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=destination["certificate"])
    if certificate := destination["client_certificate"]:
        # With no password given, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(certificate, destination["client_key"], password="")
    return context


def _proxy_for(url: SplitResult) -> SplitResult | None:
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or is_loopback(url.hostname or "") or urllib.request.proxy_bypass(url.netloc):
        return None
    with contextlib.suppress(ValueError):  # gRPC, too, goes direct when the setting is malformed
        parts = urlsplit(proxy if "://" in proxy else f"//{proxy}")
        if parts.hostname and parts.port != 0:
            return parts
    return None


def _proxy_authorization(proxy: SplitResult) -> dict[str, str]:
    if not proxy.username:
        return {}
    credentials = unquote_to_bytes(f"{proxy.username}:{proxy.password or ''}")
    return {"proxy-authorization": f"Basic {base64.b64encode(credentials).decode()}"}


def _read(response: http.client.HTTPResponse, deadline: float) -> bytes | None:
    """The decompressed body, or None if it is too large."""
    content = bytearray()
    while chunk := response.read1(1 << 16):
        content += chunk
        if len(content) > MAX_RESPONSE_BYTES:
            return None
        if time.monotonic() > deadline:  # a trickle never trips the socket's own timeout
            raise TimeoutError("timed out")
    if response.getheader("content-encoding", "").lower() != "gzip":
        return bytes(content)
    try:
        plain = zlib.decompressobj(_GZIP_FRAMING).decompress(content, MAX_RESPONSE_BYTES + 1)
    except zlib.error:
        return b""
    return plain if len(plain) <= MAX_RESPONSE_BYTES else None


def _interpret(response: http.client.HTTPResponse, content: bytes) -> Reply:
    status = f"HTTP {response.status}"
    media_type = response.getheader("content-type", "").lower()
    is_page = "html" in media_type and bool(content.lstrip().startswith(b"<"))
    is_text = media_type.startswith("text/") or "json" in media_type
    if 200 <= response.status < 300:
        if is_page:  # a dashboard or a sign-in page, which has thrown the data away
            return Reply(Verdict.UNSERVED, f"{status} with a web page")
        rejected, message = (0, "") if is_text else _wire.partial_success(content)
        return Reply(Verdict.ACCEPTED, detail=message, rejected=rejected)
    message = content.decode(errors="replace") if is_text else _wire.status_message(content)
    return Reply(
        _VERDICTS.get(response.status, Verdict.INVALID),
        status,
        response.reason if is_page or not message else message,
        retry_after=_retry_after(response.getheader("retry-after", "")),
    )


def _retry_after(value: str) -> float | None:
    """The header is either seconds or a date."""
    with contextlib.suppress(ValueError):
        seconds = float(value)
        return seconds if seconds >= 0 else None
    with contextlib.suppress(ValueError, OverflowError):
        date = email.utils.parsedate_to_datetime(value)
        return max(0.0, date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp() - time.time())
    return None


def _no_answer(error: Exception) -> Reply:
    if isinstance(error, http.client.BadStatusLine) and not isinstance(error, ConnectionError):
        return Reply(Verdict.RETRY, "the answer is not HTTP/1 (is this a gRPC port?)")
    return Reply(Verdict.RETRY, "no answer", str(error) or type(error).__name__)
