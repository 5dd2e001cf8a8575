"""Fetches an exporter's page: directly, in bounded time and space, and with its secrets unsaid."""

import base64
import contextlib
import http.client
import ssl
import time
from urllib.parse import quote, unquote, urlsplit

MAX_BYTES = 4 << 20


class ExporterPage:
    def __init__(self, url: str, timeout_s: float) -> None:
        url = url.strip()
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, self._port = parts.hostname or "", parts.port
            # An @ further on is a password with a slash in it, whose start would pass for a port.
            astray = "@" in parts.path + parts.query + parts.fragment
            usable = parts.scheme in ("http", "https") and self._host and not astray
        except ValueError:  # whose message may quote a password
            usable = False
        if not usable:
            raise ValueError(
                "dcgm_url must be like http://localhost:9400/metrics, with any password"
                " percent-encoded"
            )
        self.shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self._timeout_s = timeout_s
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        path = "/metrics" if parts.path in ("", "/") else parts.path
        self._target = quote(f"{path}?{parts.query}" if parts.query else path, "/?&=%+:,")
        self._headers = {"Accept": "text/plain"}
        if parts.username is not None:
            secret = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            self._headers["Authorization"] = f"Basic {base64.b64encode(secret.encode()).decode()}"

    def fetch(self) -> str:
        """Raises OSError, with a message that is safe to show."""
        try:
            with contextlib.closing(self._connection()) as connection:
                return self._get(connection).decode("utf-8-sig", "replace")
        except OSError as error:
            reason = error.strerror or str(error)
        except (http.client.HTTPException, ValueError):
            reason = "no whole HTTP answer"
        raise OSError(f"the DCGM exporter at {self.shown} gives no readings ({reason})")

    def _connection(self) -> http.client.HTTPConnection:
        # Unlike urllib, http.client knows no proxy and follows no redirect.
        if self._tls:
            return http.client.HTTPSConnection(
                self._host, self._port or 443, timeout=self._timeout_s, context=self._tls
            )
        return http.client.HTTPConnection(self._host, self._port or 80, timeout=self._timeout_s)

    def _get(self, connection: http.client.HTTPConnection) -> bytes:
        deadline = time.monotonic() + self._timeout_s
        connection.request("GET", self._target, headers=self._headers)
        with connection.getresponse() as response:
            if response.status != 200:
                raise OSError(f"HTTP status {response.status}")
            delimited = response.chunked or response.length is not None
            body = bytearray()
            while piece := response.read1(1 << 16):
                body += piece
                if len(body) > MAX_BYTES:
                    raise OSError(f"its page is over {MAX_BYTES >> 20} MiB")
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
            if response.length:
                raise OSError("its page was cut short")
        # Half a number would pass for a reading.
        return bytes(body if delimited else body[: body.rfind(b"\n") + 1])
