"""Puts each instant of a job into one bucket. docs/goodput.md has the definitions."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from stepring import _core
from stepring.goodput._one_rank import BUCKET_OF, rank_that_does, take_over
from stepring.model.report import BUCKETS
from stepring.run import Attempt, Process, tell

FOREVER = (1 << 63) - 1
_EVENTS_AT_ONCE = 2_000_000  # Ctrl-C and progress are seen to between native calls


@dataclass
class Entry:
    """One attempt's share of the ledger, with the downtime that follows it. In nanoseconds."""

    attempt: Attempt
    start_ns: int
    timelines: list[_core.Timeline] = field(default_factory=list)  # of the lead's `programs`
    batches: _core.Durations = field(default_factory=_core.Durations)
    time: dict[str, int] = field(default_factory=lambda: dict.fromkeys(BUCKETS, 0))
    lost_steps: int | None = None  # None until a later attempt shows where it resumed
    doers: dict[str, Process] = field(default_factory=dict)  # by span, where that is not the lead
    lost_optimizer_steps: int | None = None
    done_before: int = -1  # the highest step that earlier attempts did
    uncounted: bool = False  # a later attempt resumed, and nothing shows where

    @property
    def work_end_ns(self) -> int:
        fault, shift_ns = self.attempt.fault, self.attempt.lead.shift_ns
        return fault.time_ns if fault else self.timelines[-1].completed.time_ns + shift_ns


@dataclass
class Ledger:
    entries: list[Entry]
    steps_known: bool

    def total(self, bucket: str) -> int:
        return sum(entry.time[bucket] for entry in self.entries)

    def until(self, end_ns: int) -> Ledger:
        """With the time from the last record to `end_ns`, in which the job was seen to hang."""
        if not self.entries or (ns := end_ns - self.entries[0].start_ns - self.wall_ns) <= 0:
            return self
        *earlier, last = self.entries
        bucket = "detection" if last.attempt.fault else "other"
        last = replace(last, time=last.time | {bucket: last.time[bucket] + ns})
        return Ledger([*earlier, last], self.steps_known)

    def leads(self, span: str) -> list[Process]:
        """Those whose spans of that name are the job's."""
        ranks = (entry.doers.get(span, entry.attempt.lead) for entry in self.entries)
        return [each for rank in ranks for each in rank.programs]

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
        if any(entry.uncounted for entry in self.entries):
            return None
        return sum(entry.lost_steps or 0 for entry in self.entries)


class Timelines:
    """Follows lead ranks' time. For one thread at a time; each is good until it is next read."""

    def __init__(self, run_path: str) -> None:
        self._path = run_path
        self._known: dict[str, tuple[tuple[int, int], _core.Timeline]] = {}

    def read(self, process: Process, until_ns: int, done_before: int) -> _core.Timeline:
        """Up to a time, and given the highest step that earlier attempts did."""
        terms, timeline = self._known.get(process.stream, (None, None))
        if timeline is None or terms != (until_ns, done_before):
            timeline = _core.Timeline(self._path, process.stream, until_ns, done_before)
            self._known[process.stream] = (until_ns, done_before), timeline
        end = process.facts["cursor"]  # no further, or it would outrun the summary
        while timeline.cursor < end:
            wanted = min(timeline.cursor + _EVENTS_AT_ONCE, end)
            timeline.update(wanted)
            tell("Accounting", timeline.cursor, end)
            if timeline.cursor < wanted:  # the rest is gone
                break
        return timeline


def make_ledger(attempts: list[Attempt], timelines: Timelines) -> Ledger:
    steps_known = any(each.facts["steps_given"] for a in attempts for each in a.lead.programs)
    adrift = _adrift(attempts)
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
        entry = Entry(attempt, start_ns)
        if attempt in adrift:
            done_before = -1
        entry.done_before = done_before
        opening = "restart" if entries else "startup"
        for program in attempt.lead.programs:
            last = program is attempt.lead
            stop_ns = end_ns if last else min(max(program.last_ns, start_ns), end_ns)
            # While nothing is cut off, the same timeline can go on being brought up to date.
            until_ns = FOREVER if stop_ns >= program.last_ns else stop_ns - program.shift_ns
            timeline = timelines.read(program, until_ns, done_before)
            bounds_ns = start_ns - program.shift_ns, stop_ns - program.shift_ns
            for bucket, ns in _buckets(timeline, *bounds_ns, opening, bool(fault) and last).items():
                entry.time[bucket] += ns
            entry.timelines.append(timeline)
            entry.batches.merge(timeline.batches)
            start_ns = stop_ns
        for span, bucket in BUCKET_OF.items():
            if (rank := rank_that_does(attempt, span)) is not attempt.lead:
                entry.doers[span] = rank
                until_ns = FOREVER if end_ns >= rank.last_ns else end_ns - rank.shift_ns
                timeline = timelines.read(rank, until_ns, done_before)
                bounds_ns = entry.start_ns - rank.shift_ns, end_ns - rank.shift_ns
                take_over(entry.time, _buckets(timeline, *bounds_ns, opening, bool(fault)), bucket)
        entry.time["downtime" if attempt.superseded else "other"] += next_ns - end_ns
        entries.append(entry)
        if steps_known:
            done_before = max(done_before, *(each.highest_step for each in entry.timelines))

    resumed_at, following = None, None
    for entry in reversed(entries):
        if entry.batches.count == 0 and entry.attempt.superseded:
            entry.lost_steps = 0
        elif following in adrift:
            entry.uncounted = True
        elif steps_known and resumed_at is not None:
            entry.lost_steps = sum(each.count_steps_from(resumed_at) for each in entry.timelines)
        if following is not None:
            entry.lost_optimizer_steps = _lost_optimizer_steps(entry.attempt.lead, following.lead)
        if (first_step := entry.attempt.lead.first_step) is not None:
            resumed_at, following = first_step, entry.attempt
    return Ledger(entries, steps_known)


def _adrift(attempts: list[Attempt]) -> list[Attempt]:
    """Where steps are learnt from checkpoints, those that count from 0 for want of a known one."""
    facts = [[each.facts for each in attempt.lead.programs] for attempt in attempts]
    if not any("STEP_INFERRED" in each["single_events"] for its in facts for each in its):
        return []
    return [
        attempt
        for attempt, its in zip(attempts, facts, strict=True)
        if attempt.lead.first_step is not None and not any(each["steps_given"] for each in its)
    ]


def _lost_optimizer_steps(lead: Process, successor: Process) -> int | None:
    """By the framework's own count. Without OPTIMIZER spans, the last one could be missed."""
    first, resumed_at = lead.facts["first_global_step"], successor.facts["first_global_step"]
    if first is None or resumed_at is None or "OPTIMIZER" not in lead.facts["spans"]:
        return None
    return max(lead.facts["next_global_step"] - max(first, resumed_at), 0)


def _buckets(
    timeline: _core.Timeline, start_ns: int, end_ns: int, opening: str, failed: bool
) -> dict[str, int]:
    """Share out the time from a first record to a fault or last record, on the timeline's clock."""
    first = timeline.first_batch
    if first is None or first.start_ns >= end_ns:
        return {opening: end_ns - start_ns}
    redone = timeline.redone
    last = timeline.completed if failed else timeline.latest
    time = {
        opening: max(first.start_ns - start_ns, 0),
        "reprocessing": redone.time_ns - first.start_ns,
        "detection": end_ns - last.time_ns if failed else 0,
        "checkpoint": last.checkpoint - redone.checkpoint,
        "validation": last.validation - redone.validation,
        "input": last.input - redone.input,
        "productive": last.productive - redone.productive,
    }
    if not time["reprocessing"] and first.duration:
        usual = _median(timeline.batches) * (1 + first.extra_batches)
        time["warmup"] = min(max(first.duration - usual, 0), first.productive)
        time["productive"] -= time["warmup"]
    return time | {"other": end_ns - start_ns - sum(time.values())}


def _median(durations: _core.Durations) -> int:
    middle = (durations.count // 2 + 0.5) / durations.count
    return ((durations.quantile(0.5) or 0) + (durations.quantile(middle) or 0)) // 2
