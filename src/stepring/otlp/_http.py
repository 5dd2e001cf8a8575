"""OTLP over HTTP."""

import contextlib
import datetime
import email.utils
import http.client
import ssl
import time
import urllib.request
import zlib
from functools import partial
from urllib.parse import SplitResult, urlsplit

from stepring._http_client import HttpClient, Response
from stepring.config import Destination
from stepring.otlp import _messages
from stepring.otlp._transport import MAX_RESPONSE_BYTES, Reply, Verdict, is_loopback, user_agent

_GZIP_FRAMING = 16 + zlib.MAX_WBITS
_GZIP_LEVEL = 1  # the flusher shares its cores with training

_VERDICTS = {
    **dict.fromkeys((429, 502, 503, 504), Verdict.RETRY),
    **dict.fromkeys((401, 403, 407), Verdict.DENIED),
    # Following a redirect would hand the headers to a server that the user never named.
    **dict.fromkeys((301, 302, 303, 307, 308, 404, 405, 501), Verdict.UNSERVED),
    413: Verdict.TOO_LARGE,
}


class HttpTransport:
    def __init__(self, destination: Destination) -> None:
        url, tls = urlsplit(destination["url"]), partial(_tls_context, destination)
        timeout = destination["timeout"]
        self._client = HttpClient(url, timeout, MAX_RESPONSE_BYTES, tls, _proxy_for(url))
        self._headers = destination["headers"] | {
            "content-type": "application/x-protobuf",
            "user-agent": user_agent(destination),
        }
        if destination["compression"] == "gzip":
            self._headers["content-encoding"] = "gzip"

    def send(self, request: bytes) -> Reply:
        if "content-encoding" in self._headers:
            request = zlib.compress(request, _GZIP_LEVEL, _GZIP_FRAMING)
        try:
            response = self._client.request("POST", self._headers, request)
        except (OSError, ValueError, http.client.HTTPException) as error:
            return _no_answer(error)
        if (content := _decompressed(response)) is None:
            return Reply(Verdict.INVALID, f"a response of over {MAX_RESPONSE_BYTES >> 20} MiB")
        return _interpret(response, content)

    def close(self) -> None:
        self._client.close()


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
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if parts.hostname and parts.port != 0:
            return parts
    return None


def _decompressed(response: Response) -> bytes | None:
    """None if it is too large. Only the newest urllib3 bounds what it decompresses."""
    body = response.body
    if body is None or response.headers.get("content-encoding", "").lower() != "gzip":
        return body
    try:
        plain = zlib.decompressobj(_GZIP_FRAMING).decompress(body, MAX_RESPONSE_BYTES + 1)
    except zlib.error:
        return b""
    return plain if len(plain) <= MAX_RESPONSE_BYTES else None


def _interpret(response: Response, content: bytes) -> Reply:
    status = f"HTTP {response.status}"
    media_type = response.headers.get("content-type", "").lower()
    is_page = "html" in media_type and bool(content.lstrip().startswith(b"<"))
    is_text = media_type.startswith("text/") or "json" in media_type
    if 200 <= response.status < 300:
        if is_page:  # a dashboard or a sign-in page, which has thrown the data away
            return Reply(Verdict.UNSERVED, f"{status} with a web page")
        rejected, message = (0, "") if is_text else _messages.partial_success(content)
        return Reply(Verdict.ACCEPTED, detail=message, rejected=rejected)
    message = content.decode(errors="replace") if is_text else _messages.status_message(content)
    return Reply(
        _VERDICTS.get(response.status, Verdict.INVALID),
        status,
        response.reason if is_page or not message else message,
        retry_after=_retry_after(response.headers.get("retry-after", "")),
        throttled=response.status == 429,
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
