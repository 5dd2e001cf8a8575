"""Fetches an exporter's page: directly, in bounded time and space, and with its secrets unsaid."""

import http.client
from urllib.parse import urlsplit

from urllib3 import make_headers

from stepring._http_client import HttpClient, split_login

MAX_BYTES = 4 << 20


class Scraper:
    def __init__(self, url: str, timeout_s: float) -> None:
        url = url.strip()
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            parts, login = split_login(parts)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:  # whose message may quote a password
            usable = False
        # An @ further on is a password with a slash in it, whose start would pass for a port.
        if not usable or "@" in parts.path + parts.query + parts.fragment:
            raise ValueError(
                "dcgm_url must be like http://localhost:9400/metrics, with any password"
                " percent-encoded"
            )
        self.shown = f"{parts.scheme}://{parts.netloc}"
        path = "/metrics" if parts.path in ("", "/") else parts.path
        self._client = HttpClient(parts._replace(path=path, fragment=""), timeout_s, MAX_BYTES)
        self._headers = {"Accept": "text/plain"} | make_headers(basic_auth=login)
        self.close = self._client.close

    def fetch(self) -> str:
        """Raises OSError, with a message that is safe to show."""
        try:
            return self._get().decode("utf-8-sig", "replace")
        except OSError as error:
            reason = error.strerror or str(error)
        except http.client.IncompleteRead:
            reason = "its page was cut short"
        except (http.client.HTTPException, ValueError):
            reason = "no whole HTTP answer"
        raise OSError(f"the DCGM exporter at {self.shown} gives no readings ({reason})")

    def _get(self) -> bytes:
        response = self._client.request("GET", self._headers)
        if response.status != 200:
            raise OSError(f"HTTP status {response.status}")
        if (body := response.body) is None:
            raise OSError(f"its page is over {MAX_BYTES >> 20} MiB")
        # Half a number would pass for a reading.
        return body if response.delimited else body[: body.rfind(b"\n") + 1]
