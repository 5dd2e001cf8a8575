"""What a process has logged as METRICS, as csrc/spans/metrics.h sums it up."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from stepring.run._processes import Process

WORK = ("samples", "tokens", "flops")

_PART = struct.Struct("=7q3d")


class Part(NamedTuple):
    """The values of consecutive steps. A step is -1 if no batch had begun."""

    first_step: int
    last_step: int
    first_ns: int
    last_ns: int
    steps: int
    finite: int
    nonfinite: int
    total: float  # these three are of the finite values
    least: float
    most: float


class Series(NamedTuple):
    """One name's values in one process. Its times are the process's own."""

    name: str
    inferred: bool  # by an adapter
    packed: bytes
    packed_whole: bytes
    first: float
    last: float
    first_nonfinite_step: int | None
    streak: int  # how many values have come since the last finite one
    streak_step: int  # of the first of those
    streak_ns: int

    def parts(self) -> list[Part]:
        return list(map(Part._make, _PART.iter_unpack(self.packed)))

    @property
    def whole(self) -> Part:
        return Part(*_PART.unpack(self.packed_whole))


def logged_by(ranks: Iterable[Process]) -> dict[str, dict[Process, Series]]:
    """By name, in the ranks' order. What any rank logged itself replaces all that was inferred."""
    found: dict[tuple[str, bool], dict[Process, Series]] = {}
    for rank in ranks:
        for process in rank.programs:
            for series in map(Series._make, process.facts["metrics"]["series"]):
                found.setdefault((series.name, series.inferred), {})[process] = series
    return {name: found.get((name, False)) or each for (name, _), each in found.items()}
