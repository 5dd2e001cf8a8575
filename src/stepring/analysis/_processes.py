"""The processes of a run, each summarised, and put on one timeline."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stepring._core import RECEIVED

if TYPE_CHECKING:
    from stepring._core import Moment, Snapshot

SECOND = 1_000_000_000
# Under RECEIVED in a stream's description: how the server told new records from resent ones.
NUMBERED, UNNUMBERED = "numbered", "unnumbered"

# A flusher writes at least every 5 s; the rest allows for a shared file system's caches.
_SILENCE_NS = 60 * SECOND
_LEAST_CLOCK_STEP_NS = SECOND // 20


@dataclass(eq=False)
class Process:
    stream: str
    facts: Snapshot
    rank: int
    is_rank: bool
    shift_ns: int = 0  # puts the times in `facts` on the run's timeline

    @property
    def first_ns(self) -> int:
        return (self.facts["first_ns"] or 0) + self.shift_ns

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
    def clock(self) -> str | None:
        return self.facts["about"].get("stepring.clock")

    @property
    def received(self) -> bool:
        """Whether `serve` wrote its journal."""
        return RECEIVED in self.facts["about"]

    @property
    def running(self) -> bool:
        if ".imported" in self.facts["about"]:
            return False
        heard_ns = self.facts["alive_ns"] + self.facts["skew_ms"] * 1_000_000
        return not self.facts["ended"] and time.time_ns() - heard_ns < _SILENCE_NS

    def time_of(self, moment: Moment) -> int:
        return moment["time_ns"] + self.shift_ns


def is_unnumbered(facts: Snapshot) -> bool:
    """Whether it came from a sender that does not number its records, as HyperPod's SDK."""
    return facts["about"].get(RECEIVED) == UNNUMBERED


def arrange(snapshots: Iterable[tuple[str, Snapshot]]) -> list[Process]:
    """Those with any event, in order of start."""
    processes = [
        Process(stream, facts, facts["rank"], not facts["child"])
        for stream, facts in snapshots
        if facts["first_ns"] is not None
    ]
    _undo_clock_steps(processes)
    processes.sort(key=lambda process: (process.first_ns, process.rank, process.stream))

    by_name = {process.facts["process"]: process for process in processes}
    for process in processes:
        parent = by_name.get(process.facts["about"].get("stepring.parent", ""))
        if parent is None:
            continue
        if process.facts["child"]:
            process.rank = parent.rank  # which may have been corrected since
        elif parent.rank == process.rank and parent.facts["first_step"] is None:
            parent.is_rank = False  # a launcher
    return processes


def _undo_clock_steps(processes: list[Process]) -> None:
    """Processes that share a monotonic clock are dated by it, from the first one's wall time."""
    by_clock: dict[str, list[tuple[Process, int]]] = defaultdict(list)
    for process in processes:
        offset = process.facts["about"].get("stepring.clock_offset_ns", "")
        if process.clock and offset.isascii() and offset.isdigit() and len(offset) < 20:
            by_clock[process.clock].append((process, int(offset)))
    for sharing in by_clock.values():
        _, first_offset = min(sharing, key=lambda each: each[0].first_ns - each[1])
        for process, own_offset in sharing:
            if abs(own_offset - first_offset) > _LEAST_CLOCK_STEP_NS:
                process.shift_ns = first_offset - own_offset
