"""The processes of a run, each summarised, and put on one timeline."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from stepring._core import RECEIVED
from stepring.model import SECOND

if TYPE_CHECKING:
    from stepring._core import Moment, Snapshot

# Under RECEIVED in a stream's description: how the server told new records from resent ones.
NUMBERED, UNNUMBERED = "numbered", "unnumbered"

MOST_SKEW_NS = 65 * 60 * SECOND  # an hour, and a little

# A flusher writes at least every 5 s; the rest allows for a shared file system's caches.
_SILENCE_NS = 60 * SECOND
_MOST_RANKS = 1 << 17
_LEAST_CLOCK_STEP_NS = SECOND // 20


class Correction(NamedTuple):
    """Of one host's clock."""

    offset_ns: int = 0  # that was added to its times
    error_ns: int = 0
    group: int = 0  # the same for clocks that could be compared
    agreed: bool = False  # whether two of those were found to agree


@dataclass(eq=False)
class Process:
    stream: str
    facts: Snapshot
    rank: int
    is_rank: bool
    lag_ns: int  # how far the times in `facts` are behind the reader's clock
    shift_ns: int = 0  # puts them on the run's timeline
    correction: Correction = Correction()  # noqa: RUF009 (a tuple)
    replaced: tuple[Process, ...] = ()  # the programs that it was before each `exec`, in order
    command_failed: bool = False  # as `stepring run` saw

    @property
    def programs(self) -> tuple[Process, ...]:
        return *self.replaced, self

    @property
    def first_ns(self) -> int:
        first = self.replaced[0] if self.replaced else self
        return (first.facts["first_ns"] or 0) + first.shift_ns

    @property
    def first_step(self) -> int | None:
        steps = (each.facts["first_step"] for each in self.programs)
        return next((step for step in steps if step is not None), None)

    @property
    def order(self) -> tuple[int, int, str]:
        return self.first_ns, self.rank, self.stream

    @property
    def last_ns(self) -> int:
        return self.facts["last_ns"] + self.shift_ns

    @property
    def alive_ns(self) -> int:
        """The latest time at which it is known to have been alive."""
        if self.facts["ended"]:
            return self.last_ns
        return max(self.last_ns, self.facts["alive_ns"] + self.shift_ns)

    @property
    def host(self) -> str | None:
        return self.facts["about"].get("host.name")

    @property
    def clock(self) -> str:
        about = self.facts["about"]
        return clock_of(about) or (f"rank {self.rank}" if ".imported" in about else "")

    @property
    def world_size(self) -> int | None:
        text = self.facts["about"].get("stepring.world_size", "")
        return min(int(text[:10]), _MOST_RANKS) if text.isascii() and text.isdigit() else None

    @property
    def left_by_exec(self) -> bool:
        marks = self.facts["single_events"]
        left = marks.get("PROCESS_EXEC", 0) > marks.get("PROCESS_EXEC_FAILED", 0)
        return left and self.facts["last"]["name"] != "PROCESS_END"

    @property
    def received(self) -> bool:
        """Whether `serve` wrote its journal."""
        return RECEIVED in self.facts["about"]

    @property
    def running(self) -> bool:
        if ".imported" in self.facts["about"]:
            return False
        return not self.facts["ended"] and self.now_ns - self.facts["alive_ns"] < _SILENCE_NS

    @property
    def now_ns(self) -> int:
        """The present, as the times in `facts` would have it."""
        return time.time_ns() - self.lag_ns

    def time_of(self, moment: Moment) -> int:
        return moment["time_ns"] + self.shift_ns


def clock_of(about: Mapping[str, str]) -> str:
    """The same for all streams whose times come from one clock."""
    return about.get("stepring.clock") or about.get("host.name", "")


def is_unnumbered(facts: Snapshot) -> bool:
    """Whether it came from a sender that does not number its records, as HyperPod's SDK."""
    return facts["about"].get(RECEIVED) == UNNUMBERED


def arrange(snapshots: Mapping[str, Snapshot], lags_ns: Mapping[str, int]) -> list[Process]:
    """Those with any event, in order of start by their own clocks."""
    processes = [
        Process(stream, facts, facts["rank"], not facts["child"], lags_ns[stream])
        for stream, facts in snapshots.items()
        if facts["first_ns"] is not None
    ]
    _undo_clock_steps(processes)
    processes.sort(key=lambda process: process.order)
    _join_across_exec(processes)
    processes.sort(key=lambda process: process.order)

    by_name = {process.facts["process"]: process for process in processes}
    for process in processes:
        parent = by_name.get(process.facts["about"].get("stepring.parent", ""))
        if parent is None:
            continue
        if process.facts["child"]:
            process.rank = parent.rank  # which may have been corrected since
        elif parent.rank == process.rank and parent.first_step is None:
            parent.is_rank = False  # a launcher
    return processes


def _join_across_exec(processes: list[Process]) -> None:
    """A rank that records again after an `exec` has a new stream, and is the same rank going on."""
    latest: dict[tuple[str, int], Process] = {}
    for process in processes:
        if process.is_rank and (identity := process.facts["about"].get("stepring.os_process")):
            earlier = latest.get((identity, process.rank))
            if earlier is not None and earlier.facts["last"]["name"] != "PROCESS_END":
                process.replaced = earlier.programs
                earlier.replaced, earlier.is_rank = (), False
            latest[identity, process.rank] = process


def _undo_clock_steps(processes: list[Process]) -> None:
    """Processes that share a monotonic clock are dated by it, from the first one's wall time."""
    by_clock: dict[str, list[tuple[Process, int]]] = defaultdict(list)
    for process in processes:
        offset = process.facts["about"].get("stepring.clock_offset_ns", "")
        if (
            "stepring.clock" in process.facts["about"]
            and offset.isascii()
            and offset.isdigit()
            and len(offset) < 20
        ):
            by_clock[process.clock].append((process, int(offset)))
    for sharing in by_clock.values():
        _, first_offset = min(sharing, key=lambda each: each[0].first_ns - each[1])
        for process, own_offset in sharing:
            if abs(own_offset - first_offset) > _LEAST_CLOCK_STEP_NS:
                process.shift_ns = first_offset - own_offset
