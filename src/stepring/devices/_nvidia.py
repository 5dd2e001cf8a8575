"""The figures that are derived alike from NVML and from DCGM."""

from collections.abc import Hashable, Mapping

# Power cap, hardware slowdown, the two thermal slowdowns, and the power brake. The other reasons
# for a low clock, such as an idle GPU, cost a job nothing.
_SLOWED = 0x04 | 0x08 | 0x20 | 0x40 | 0x80


def throttle_status(reasons: int) -> float:
    return float(bool(reasons & _SLOWED))


class CounterSum:
    """Adds up the counters that were there at first: one that came or went would be a jump."""

    def __init__(self) -> None:
        self._parts: list[Hashable] = []

    def of(self, parts: Mapping[Hashable, float]) -> float | None:
        self._parts = self._parts or list(parts)
        if not parts or any(part not in parts for part in self._parts):
            return None
        return sum(parts[part] for part in self._parts)
