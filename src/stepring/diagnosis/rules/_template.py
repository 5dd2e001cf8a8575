"""A rule's sentences, in which `{name}` stands for a value."""

import re
from collections.abc import Mapping
from numbers import Real

from stepring._words import duration, percent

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
        return shown(name, values.get(name))

    return _BRACES.sub(replacement, template)


def shown(name: str, value: object) -> str:
    """A value in the unit that the end of its name gives."""
    if value is None or value != value:
        return "unknown"
    if not isinstance(value, Real):
        return str(value)
    number = float(value)
    sign, size = "-" if number < 0 else "", abs(number)
    if size < 1e15 and name.endswith("_s") and not name.endswith("_per_s"):
        return sign + duration(size)
    if size < 1e15 and name.endswith("_share"):
        return sign + percent(size)
    if name.endswith("_ratio"):
        return f"{number:.0f}x" if 10 <= size < 1e15 else f"{number:.{3 if size < 1.2 else 2}g}x"
    return f"{number:.0f}" if 100 <= size < 1e15 else f"{number:.3g}"
