"""A rule's sentences, in which `{name}` stands for a value."""

import re
from collections.abc import Mapping

from stepring._words import in_unit

MAX_LENGTH = 1000
_BRACES = re.compile(r"\{\{|\}\}|\{(\w+)\}|[{}]", re.ASCII)


def placeholders(template: str) -> list[str]:
    """The names in `template`. Raises ValueError with the cause."""
    if len(template) > MAX_LENGTH:
        raise ValueError(f"it is over {MAX_LENGTH:,} characters long")
    found = list(_BRACES.finditer(template))
    for match in found:
        if len(match[0]) == 1:
            raise ValueError(
                f"braces may hold only a name, unlike {template[match.start() :][:30]!r}; "
                "write {{ or }} for a brace"
            )
    return [match[1].lower() for match in found if match[1]]


def fill(template: str, values: Mapping[str, object]) -> str:
    def replacement(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0][0]
        name = match[1].lower()
        return in_unit(name, values.get(name))

    return _BRACES.sub(replacement, template)
