"""Numbers and users' text, fit to be read."""

from collections.abc import Sequence


def plain(text: object) -> str:
    """`text` with nothing in it that a terminal would act on."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def clause(text: object) -> str:
    """`text` on one line and with no full stop, to go inside a sentence."""
    return " ".join(str(text).split()).rstrip(".")


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds >= 3570:
        hours, minutes = divmod(round(seconds / 60), 60)
        return f"{hours} h {minutes} min" if minutes else f"{hours} h"
    if seconds >= 99.5:
        minutes, rest = divmod(round(seconds), 60)
        return f"{minutes} min {rest} s" if rest else f"{minutes} min"
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size * 0.9995:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.0f} ns" if seconds else "0 s"


def percent(share: float) -> str:
    """Never 0% or 100% for what is only nearly so."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.1 or 0.99 < share < 1 else f"{share:.0%}"


def rate(per_s: float) -> str:
    return f"{per_s:,.0f}" if per_s >= 100 else f"{per_s:.3g}"


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith(("ch", "ss")) else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def ranges(numbers: Sequence[int]) -> str:
    """Sorted numbers in short, such as `0-3, 7`."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)


def in_unit(name: str, value: object) -> str:
    """A value in the unit that the end of its name gives."""
    if value is None or value != value:
        return "unknown"
    if not isinstance(value, int | float):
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
