"""Puts each instant of a job into one bucket. docs/goodput.md has the definitions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stepring.analysis._attempts import Attempt
from stepring.analysis._processes import Process

if TYPE_CHECKING:
    from stepring._core import Durations, Timeline

RECOVERY = ("detection", "downtime", "restart", "reprocessing")
BUCKETS = (
    *("productive", "startup", "warmup", "input", "validation", "checkpoint"),
    *(*RECOVERY, "other"),
)
FOREVER = (1 << 63) - 1

# A process's timeline, up to a time and given the highest step done before.
ReadTimeline = Callable[[Process, int, int], "Timeline"]


@dataclass
class Entry:
    """One attempt's share of the ledger, with the downtime that follows it. In nanoseconds."""

    attempt: Attempt
    start_ns: int
    timeline: Timeline
    time: dict[str, int] = field(default_factory=lambda: dict.fromkeys(BUCKETS, 0))
    lost_steps: int | None = None  # None until a later attempt shows where it resumed

    @property
    def batches(self) -> Durations:
        return self.timeline.batches


@dataclass
class Ledger:
    entries: list[Entry]
    steps_known: bool

    def total(self, bucket: str) -> int:
        return sum(entry.time[bucket] for entry in self.entries)

    @property
    def wall_ns(self) -> int:
        return sum(map(self.total, BUCKETS))

    @property
    def goodput(self) -> float | None:
        return self.total("productive") / self.wall_ns if self.wall_ns else None

    @property
    def lost_steps(self) -> int | None:
        if not self.steps_known and sum(entry.batches.count > 0 for entry in self.entries[:-1]):
            return None
        return sum(entry.lost_steps or 0 for entry in self.entries)


def make_ledger(attempts: list[Attempt], read_timeline: ReadTimeline) -> Ledger:
    steps_known = any(attempt.lead.facts["steps_given"] for attempt in attempts)
    # The attempts' first records, and the job's last. Clocks that disagree cannot reorder them.
    bounds = [attempt.first_ns for attempt in attempts]
    bounds.append(max((attempt.last_ns for attempt in attempts), default=0))
    for index in range(1, len(bounds)):
        bounds[index] = max(bounds[index], bounds[index - 1])

    entries: list[Entry] = []
    done_before = -1
    for attempt, start_ns, next_ns in zip(attempts, bounds, bounds[1:], strict=False):
        fault = attempt.fault
        end_ns = min(max(fault.time_ns if fault else attempt.last_ns, start_ns), next_ns)
        # While nothing is cut off, the same timeline can go on being brought up to date.
        until_ns = FOREVER if end_ns >= attempt.lead.last_ns else end_ns - attempt.lead.shift_ns
        entry = Entry(attempt, start_ns, read_timeline(attempt.lead, until_ns, done_before))
        _fill(entry, end_ns, "restart" if entries else "startup")
        entry.time["downtime" if attempt.superseded else "other"] += next_ns - end_ns
        entries.append(entry)
        if steps_known:
            done_before = max(done_before, entry.timeline.highest_step)

    resumed_at = None
    for entry in reversed(entries):
        if entry.batches.count == 0 and entry.attempt.superseded:
            entry.lost_steps = 0
        elif steps_known and resumed_at is not None:
            entry.lost_steps = entry.timeline.count_steps_from(resumed_at)
        if (first_step := entry.attempt.lead.facts["first_step"]) is not None:
            resumed_at = first_step
    return Ledger(entries, steps_known)


def _fill(entry: Entry, end_ns: int, opening: str) -> None:
    """Share out the time from the attempt's first record to its fault or last record."""
    time, timeline, shift_ns = entry.time, entry.timeline, entry.attempt.lead.shift_ns
    first = timeline.first_batch
    if first is None or first.start_ns + shift_ns >= end_ns:
        time[opening] = end_ns - entry.start_ns
        return
    redone = timeline.redone
    last = timeline.completed if entry.attempt.fault else timeline.latest

    time[opening] = max(first.start_ns + shift_ns - entry.start_ns, 0)
    time["reprocessing"] = redone.time_ns - first.start_ns
    if entry.attempt.fault:
        time["detection"] = end_ns - (last.time_ns + shift_ns)
    time["checkpoint"] = last.checkpoint - redone.checkpoint
    time["validation"] = last.validation - redone.validation
    time["input"] = last.input - redone.input
    time["productive"] = last.productive - redone.productive
    if not time["reprocessing"] and first.duration:
        time["warmup"] = min(max(first.duration - _median(entry.batches), 0), first.productive)
        time["productive"] -= time["warmup"]
    time["other"] = end_ns - entry.start_ns - sum(time.values())


def _median(durations: Durations) -> int:
    middle = (durations.count // 2 + 0.5) / durations.count
    return ((durations.quantile(0.5) or 0) + (durations.quantile(middle) or 0)) // 2
