"""Tells from a file's date that its times may be in another unit."""

from stepring._words import duration
from stepring.model import SECOND

_UNITS = {"seconds": SECOND, "milliseconds": 10**6, "microseconds": 10**3, "nanoseconds": 1}
_RECENT_NS = range(946_684_800 * SECOND, 4_102_444_800 * SECOND)  # 2000 to 2099


def doubt_about(key: str, unit: str, first_ns: int, last_ns: int) -> str | None:
    """Times may rightly count from a boot or the job's start, so an odd date is no refusal."""
    if first_ns >= _RECENT_NS.start:
        return None
    doubt = (
        f'"{key}" is read as {unit}, which dates the run before 2000 and has it last'
        f" {duration((last_ns - first_ns) / SECOND)}."
    )
    for other, ns in _UNITS.items():
        if (factor := ns // _UNITS[unit]) * first_ns in _RECENT_NS:
            return f"{doubt} If the times are {other}, multiply them by {factor:,} and import again"
    return f"{doubt} If that length is wrong, convert the times to {unit} and import again"
