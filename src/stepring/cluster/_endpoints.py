"""Checks users' URLs, and takes their credentials out. No message quotes one."""

import base64
import ipaddress
import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

_LONGEST_URL = 2048
_HOST_NAME = re.compile(r"[a-z0-9_]([a-z0-9_.-]*[a-z0-9.])?")
_STRAY_PERCENT = re.compile(r"%(?![0-9a-fA-F]{2})")
# Only where the path tells the product: Prometheus, and Amazon's service. Mimir, Thanos and
# VictoriaMetrics are read at another path or port.
_WRITE_PATH = re.compile(r"/api/v1/write/?$|(?<=[^/])/api/v1/remote_write/?$")


class Endpoint(NamedTuple):
    url: str  # without the user and password
    login: tuple[str, str] | None = None
    token: str | None = None

    @property
    def secret(self) -> bool:
        """A query counts, since some services take their key there."""
        return bool(self.login or self.token or urlsplit(self.url).query)

    @property
    def exposed(self) -> bool:
        """Whether a secret would cross the network unencrypted."""
        return self.secret and self.url.startswith("http:") and not self.local

    @property
    def local(self) -> bool:
        host = urlsplit(self.url).hostname or ""
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"

    @property
    def authorization(self) -> str | None:
        if self.login:
            return "Basic " + base64.b64encode(":".join(self.login).encode()).decode()
        return self.token and f"Bearer {self.token}"


def parse_endpoint(flag: str, text: str) -> Endpoint:
    if len(text) > _LONGEST_URL:
        raise ValueError(f"{flag} is over {_LONGEST_URL} characters long; give only the URL")
    text = text.strip()
    if not re.fullmatch(r"[!-~]*", text) or "\\" in text or _STRAY_PERCENT.search(text):
        raise ValueError(
            f"{flag} has a space, a backslash, a stray % or a character that is not printable"
            " ASCII; percent-encode it, as in %20"
        )
    if not text.lower().startswith(("http://", "https://")):
        raise ValueError(f"{flag} must be a URL that begins with http:// or https://")
    try:
        parts = urlsplit(text)
        host, port = parts.hostname or "", parts.port
        sound = port != 0 and (":" in host or _HOST_NAME.fullmatch(host))
    except ValueError:
        sound = False
    # A password with a bare / or ? in it ends the host early, and would pass for a path.
    if not sound or "#" in text or "@" in parts.path + parts.query:
        raise ValueError(
            f"{flag} needs a host, a port from 1 to 65535 if it has one, and no # or @ after"
            " them; percent-encode any / ? # or @ in a password or a path"
        )
    url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    if parts.username is None:
        return Endpoint(url)
    user, password = unquote(parts.username), unquote(parts.password or "")
    if not user or ":" in user or "\ufffd" in user + password:
        raise ValueError(f"{flag} must give its credentials as user:password@, in UTF-8")
    return Endpoint(url, (user, password))


def query_endpoint_of(write: Endpoint) -> Endpoint | None:
    """Where the same server answers queries, if its path says so."""
    parts = urlsplit(write.url)
    path, found = _WRITE_PATH.subn("", parts.path)
    if not found or parts.query or path.startswith("/insert/"):  # a VictoriaMetrics cluster's
        return None
    return Endpoint(parts._replace(path=path).geturl(), write.login)
