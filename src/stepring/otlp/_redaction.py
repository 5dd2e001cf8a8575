"""Makes a server's words safe to show: servers often quote the token that they refuse."""

import base64
import contextlib
import re
from urllib.parse import unquote, urlsplit

from stepring.config import Destination

_LONGEST_TEXT = 300
_SHORT_SECRET = 6


class Redactor:
    def __init__(self, destination: Destination) -> None:
        # A short value, such as the tenant "1", is hidden only where it is a word of its own.
        patterns = [
            re.escape(secret)
            if len(secret) >= _SHORT_SECRET
            else rf"(?<![\w.]){re.escape(secret)}(?!\w)"
            for secret in sorted(_secrets(destination), key=len, reverse=True)
        ]
        self._pattern = re.compile("|".join(patterns)) if patterns else None

    def clean(self, text: str) -> str:
        """`text` as one short printable line, without the destination's secrets."""
        if self._pattern:
            text = self._pattern.sub("***", text)
        text = " ".join(text.split())
        if len(text) > _LONGEST_TEXT:
            text = text[:_LONGEST_TEXT] + "..."
        return "".join(c if c.isprintable() else "?" for c in text)


def _secrets(destination: Destination) -> set[str]:
    secrets = set()
    for value in destination["headers"].values():
        scheme, _, token = value.partition(" ")
        secrets |= {value, token.strip()}
        if scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                secrets.update(base64.b64decode(token).decode().split(":", 1))
    for parameter in urlsplit(destination["url"]).query.split("&"):
        value = parameter.split("=", 1)[-1]
        secrets |= {value, unquote(value)}
    return secrets - {""}
