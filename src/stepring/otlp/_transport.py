"""What the gRPC and HTTP transports have in common: one attempt in, one `Reply` out."""

import enum
import ipaddress
import sys
from typing import NamedTuple, Protocol

from stepring._version import VERSION
from stepring.config import Destination

MAX_RESPONSE_BYTES = 4 << 20


class Verdict(enum.Enum):
    ACCEPTED = enum.auto()  # perhaps in part; never sent again
    RETRY = enum.auto()
    TOO_LARGE = enum.auto()
    INVALID = enum.auto()  # this request is refused, though the next may pass
    DENIED = enum.auto()  # the credentials are refused
    UNSERVED = enum.auto()  # nothing at this address takes the signal


class Reply(NamedTuple):
    verdict: Verdict
    status: str = ""  # in our words, such as "HTTP 503"
    detail: str = ""  # in the server's or a library's words, which may echo a secret
    rejected: int = 0
    retry_after: float | None = None
    throttled: bool = False  # a RETRY for being over a quota


class Transport(Protocol):
    def send(self, request: bytes) -> Reply:
        """Make one attempt. For one thread at a time."""

    def close(self) -> None:
        """Abandon any request in flight, without waiting for the server. For any thread."""


def user_agent(destination: Destination) -> str:
    """Ours, after the user's own if they set that header."""
    ours = f"stepring/{VERSION} Python/{sys.version_info.major}.{sys.version_info.minor}"
    return f"{destination['headers'].get('user-agent', '')} {ours}".lstrip()


def is_loopback(host: str) -> bool:
    """Whether `host` is this machine, which a proxy would take to mean itself."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
