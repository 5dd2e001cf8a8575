"""Turns whole spans, which come in any order, into starts and ends that nest."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

OPEN = "open"  # the status of a span whose end was not recorded

Value = str | int | float  # of an attribute

_MAX_DEPTH = 200  # the pairer's limit is 256
_REUSED_LANES = 32


class Slice(NamedTuple):
    """A whole span or, with no `status`, a single event."""

    start_ns: int
    end_ns: int
    name: str
    track: int  # task << 32 | thread
    step: int | None
    status: str | None
    attributes: dict[str, Value]


class Boundary(NamedTuple):
    opens: bool
    lane: int
    span: Slice


class Nester:
    """Takes the spans of a process in order of start, the longest first.

    One that partly overlaps another of its track goes on a further lane of that track.
    """

    def __init__(self) -> None:
        self._stacks: dict[tuple[int, int], list[Slice]] = {}
        self._ends: list[tuple[int, int, int, int]] = []
        self._count = 0

    def close(self, until_ns: int | None = None) -> Iterator[Boundary]:
        """End what is over by then. Do so up to a span's start before opening it."""
        while self._ends and (until_ns is None or self._ends[0][0] <= until_ns):
            _, _, track, lane = heapq.heappop(self._ends)
            stack = self._stacks[track, lane]
            span = stack.pop()
            if not stack:
                del self._stacks[track, lane]
            yield Boundary(False, lane, span)

    def open(self, span: Slice) -> Boundary:
        self._count += 1
        for lane in range(_REUSED_LANES):
            stack = self._stacks.get((span.track, lane))
            if stack is None or (len(stack) < _MAX_DEPTH and _holds(stack[-1], span)):
                break
        else:
            lane = _REUSED_LANES + self._count  # searching on would take quadratic time
        self._stacks.setdefault((span.track, lane), []).append(span)
        heapq.heappush(self._ends, (span.end_ns, -self._count, span.track, lane))
        return Boundary(True, lane, span)

    def is_inside(self, span: Slice, name: str) -> bool:
        stack = self._stacks.get((span.track, 0), ())
        return any(outer.name == name and _holds(outer, span) for outer in stack)


def _holds(outer: Slice, inner: Slice) -> bool:
    return outer.start_ns <= inner.start_ns and inner.end_ns <= outer.end_ns
