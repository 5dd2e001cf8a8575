"""The bearer token and the TLS certificate."""

import hmac
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from stepring.serve._limits import RefusalError, Why

TOKEN_VARIABLE = "STEPRING_SERVE_TOKEN"


@dataclass(frozen=True)
class Tls:
    context: ssl.SSLContext
    chain: bytes
    key: bytes = field(repr=False)


@dataclass(frozen=True)
class Access:
    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None

    def check(self, authorization: str) -> None:
        if self.token is None:
            return
        scheme, _, given = authorization.strip().partition(" ")
        matches = hmac.compare_digest(given.strip().encode(errors="replace"), self.token.encode())
        if not matches or scheme.lower() != "bearer":
            raise RefusalError(Why.DENIED, "send the server's token as `Authorization: Bearer ...`")


def read_access(
    token: str | None, token_file: Path | None, chain: Path | None, key: Path | None
) -> Access:
    """`token` is the variable's value. An empty one is an error, so that no slip opens the door."""
    if token_file is not None:
        token = token_file.read_text("utf-8-sig", errors="replace")
    if token is not None and not re.fullmatch(r"[!-~]{1,4096}", token := token.strip()):
        raise ValueError(
            f"{token_file or TOKEN_VARIABLE} must hold a token of 1 to 4096 ASCII characters,"
            " with no spaces"
        )
    if chain is None and key is None:
        return Access(token)
    if chain is None or key is None:
        raise ValueError("TLS needs both --tls-cert and --tls-key")
    tls = Tls(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), chain.read_bytes(), key.read_bytes())
    try:
        tls.context.load_cert_chain(chain, key, password="")
    except ssl.SSLError:
        raise ValueError(
            f"{chain} and {key} must be a certificate and its unencrypted key, as PEM"
        ) from None
    return Access(token, tls)
