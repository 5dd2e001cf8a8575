"""Puts the processes of all hosts on one timeline, whatever their clocks say.

Ranks that train together end each step together, which ties their hosts' clocks to each other. Of
the clocks that are so tied, the middle one is believed.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from stepring._words import duration
from stepring.model import SECOND
from stepring.run._attempts import Attempt, Use
from stepring.run._processes import MOST_SKEW_NS, Correction, Process
from stepring.run._step_ends import STEPS, Offset, StepEnds, measure_offset

_NEAR_NS = 5 * SECOND
_STARTS_ERROR_NS = 60 * SECOND  # by which a job's ranks may start apart
_NOTABLE_NS = SECOND
_LOST_STEPS = 3  # that a rank's record may lack at its start
_FULL_SUPPORT = 3
_MOST_NAMED = 5


@dataclass(eq=False)
class _Life:
    """Ranks that ran together. Add `shift_ns` to `lead`'s times for those of its group."""

    ranks: set[int]
    lead: Process
    ends: StepEnds | None  # None unless it completed a step
    shift_ns: int = 0

    @property
    def start_ns(self) -> int:
        return self.lead.first_ns + self.shift_ns

    @property
    def end_ns(self) -> int:
        return self.lead.alive_ns + self.shift_ns

    @property
    def busy_ns(self) -> int:
        """A moment at which all the job's ranks were alive."""
        if self.ends is None or self.ends.first_ns is None:
            return (self.start_ns + self.end_ns) // 2
        return self.ends.first_ns + self.lead.shift_ns + self.shift_ns

    def begins_like(self, other: _Life) -> bool:
        own, others = self.lead.facts["first_step"], other.lead.facts["first_step"]
        return own is others if own is None or others is None else abs(own - others) <= _LOST_STEPS


@dataclass(eq=False)
class _Group:
    """Clocks whose offsets from each other are known."""

    lives: list[_Life]  # in order of start
    offsets: dict[str, Offset] = field(default_factory=dict)  # by clock

    def life_at(self, time_ns: int) -> _Life | None:
        index = bisect_right(self.lives, time_ns, key=lambda life: life.start_ns)
        return next((x for x in self.lives[max(index - 1, 0) : index] if time_ns <= x.end_ns), None)

    def support(self, other: _Group, offset_ns: int) -> int:
        """How well `other`'s lives then match these; 0 if a rank would live twice."""
        points = 0
        for life in other.lives:
            if (own := self.life_at(life.busy_ns + offset_ns)) is None:
                continue
            if life.ranks & own.ranks:
                return 0
            ours, theirs = own.lead.facts, life.lead.facts
            if own.begins_like(life):
                began_together = abs(own.busy_ns - life.busy_ns - offset_ns) < _NOTABLE_NS
                ended_together = abs((ours["latest_step"] or 0) - (theirs["latest_step"] or 0)) <= 1
                points += 1 + began_together + ended_together
        return points

    def shift(self, offset: Offset) -> None:
        for life in self.lives:
            life.shift_ns += offset.ns
        for clock, (ns, error_ns) in self.offsets.items():
            self.offsets[clock] = Offset(ns + offset.ns, max(error_ns, offset.error_ns))

    def take(self, other: _Group, offset: Offset) -> None:
        other.shift(offset)
        self.offsets |= other.offsets
        for life, own in [(life, self.life_at(life.busy_ns)) for life in other.lives]:
            if own is None:
                self.lives.append(life)
                continue
            own.ranks |= life.ranks
            if (not life.ends, life.lead.rank) < (not own.ends, own.lead.rank):
                own.lead, own.ends, own.shift_ns = life.lead, life.ends, life.shift_ns
        self.lives.sort(key=lambda life: life.start_ns)


class Clocks:
    """Follows a run. For one thread at a time."""

    def __init__(self, run_path: str) -> None:
        self._path = run_path
        self._ends: dict[str, tuple[int, StepEnds]] = {}  # and the cursor at which they were read
        self._known: tuple[object, dict[str, Correction]] = (None, {})

    def correct(self, processes: list[Process]) -> None:
        """`processes` are in order of start, before and after."""
        by_clock: dict[str, list[Process]] = defaultdict(list)
        for process in processes:
            if process.is_rank:
                by_clock[process.clock].append(process)
        if len(by_clock) < 2:
            return
        groups = [
            _Group([self._life(each) for each in _together(ranks)], {clock: Offset(0, 0)})
            for clock, ranks in by_clock.items()
        ]
        evidence = [
            (life.lead.stream, life.lead.facts["ended"], life.ends and life.ends.count)
            for group in groups
            for life in group.lives
        ]
        if evidence != self._known[0]:
            self._known = evidence, _corrections(groups)
        for process in processes:
            process.correction = self._known[1].get(process.clock, process.correction)
            process.shift_ns += process.correction.offset_ns
        processes.sort(key=lambda process: process.order)

    def _life(self, ranks: dict[int, Process]) -> _Life:
        lead = min(ranks.values(), key=lambda each: (each.facts["first_step"] is None, each.rank))
        cursor, ends = self._ends.get(lead.stream, (0, None))
        grown = cursor != lead.facts["cursor"] and lead.facts["first_step"] is not None
        if grown and (ends is None or ends.count < STEPS):
            ends = StepEnds(self._path, lead.stream)
            self._ends[lead.stream] = lead.facts["cursor"], ends
        return _Life(set(ranks), lead, ends if ends and ends.count else None)


def _together(processes: list[Process]) -> Iterator[dict[int, Process]]:
    """The ranks of one host that were alive at once. A restart may give it other ranks."""
    ranks: dict[int, Process] = {}
    alive_ns = processes[0].alive_ns
    for process in processes:
        if process.rank in ranks or process.first_ns > alive_ns:
            yield ranks
            ranks, alive_ns = {}, process.alive_ns
        ranks[process.rank] = process
        alive_ns = max(alive_ns, process.alive_ns)
    yield ranks


def _corrections(groups: list[_Group]) -> dict[str, Correction]:
    # Clocks that nearly agree are tied first, so that none is taken for another attempt's.
    groups = _tie(groups, _by_steps, _NEAR_NS, _has_steps)
    groups = _tie(groups, _by_steps, 1 << 63, _has_steps)
    groups = _tie(groups, _by_starts, 2 * MOST_SKEW_NS, _has_restarted)
    for group in groups:
        _believe_the_middle(group)
    _order_resumptions(groups)
    return {
        clock: Correction(ns, error_ns, number, agreed)
        for number, group in enumerate(groups)
        for agreed in [sum(not each.ns for each in group.offsets.values()) > 1]
        for clock, (ns, error_ns) in group.offsets.items()
    }


def _tie(
    groups: list[_Group],
    offsets: Callable[[_Group, _Group], Iterator[Offset]],
    most_ns: int,
    may_tie: Callable[[_Group], bool],
) -> list[_Group]:
    """`may_tie` spares thousands of hosts that have nothing to show a look at each other."""
    tied: list[_Group] = []
    for group in groups:
        found = []
        for other in tied if may_tie(group) else ():
            for offset in offsets(group, other):
                if support := other.support(group, offset.ns):
                    found.append(((-support, offset.error_ns, abs(offset.ns)), other, offset))
                    if support == _FULL_SUPPORT * len(group.lives) and not offset.ns:
                        break
        _, other, offset = min(found, key=lambda each: each[0], default=(0, group, Offset(0, 0)))
        if other is group or abs(offset.ns) > most_ns:
            tied.append(group)
        else:
            other.take(group, offset)
    # One clock can be the link between two groups.
    return tied if len(tied) in (1, len(groups)) else _tie(tied, offsets, most_ns, may_tie)


def _has_steps(group: _Group) -> bool:
    return any(life.ends for life in group.lives)


def _has_restarted(group: _Group) -> bool:
    return len(group.lives) > 1


def _partners(life: _Life, other: _Group) -> list[_Life]:
    """Those that it could have run with, the nearest in time first."""
    apart = (each for each in other.lives if each.ranks.isdisjoint(life.ranks))
    return sorted(apart, key=lambda each: abs(each.busy_ns - life.busy_ns))


def _by_steps(group: _Group, other: _Group) -> Iterator[Offset]:
    """From the first of `group`'s lives that kept step with any of `other`'s."""
    for life in sorted(group.lives, key=lambda each: -(each.ends.count if each.ends else 0)):
        found = False
        for partner in _partners(life, other):
            if life.begins_like(partner) and life.ends and partner.ends:
                known_ns = life.lead.shift_ns - partner.lead.shift_ns
                if offset := measure_offset(life.ends, partner.ends, known_ns):
                    found = True
                    yield offset._replace(ns=offset.ns + partner.shift_ns - life.shift_ns)
        if found:
            return


def _by_starts(group: _Group, other: _Group) -> Iterator[Offset]:
    """A job that never completed a step shows an offset only by starting again and again."""
    life = group.lives[0]
    for partner in _partners(life, other):
        gap_ns = partner.start_ns - life.start_ns
        stepless = life.ends is None and partner.ends is None
        if stepless and other.support(group, gap_ns) > _FULL_SUPPORT:
            yield Offset(gap_ns * (abs(gap_ns) > _STARTS_ERROR_NS), _STARTS_ERROR_NS)


def _believe_the_middle(group: _Group) -> None:
    """Of two in the middle, that of the lowest rank at the start, or else the nearer to it."""
    offsets = sorted(each.ns for each in group.offsets.values())
    middles = offsets[(len(offsets) - 1) // 2], offsets[len(offsets) // 2]
    lead_ns = group.offsets[group.lives[0].lead.clock].ns
    group.shift(Offset(-min(middles, key=lambda each: abs(each - lead_ns)), 0))
    # The clock that the others were measured against has no error of its own.
    least_ns = min((each.error_ns for each in group.offsets.values() if each.error_ns), default=0)
    for clock, (ns, error_ns) in group.offsets.items():
        error_ns = error_ns or least_ns
        group.offsets[clock] = Offset(ns if abs(ns) > error_ns else 0, error_ns)


def _order_resumptions(groups: list[_Group]) -> None:
    """With no host in common, an attempt still comes after the one that it resumed."""
    begun_by: dict[int, list[int]] = defaultdict(list)  # the groups whose first life has a rank
    for number, group in enumerate(groups):
        for rank in group.lives[0].ranks:
            begun_by[rank].append(number)
    for earlier in groups:
        last = earlier.lives[-1]
        for number in sorted({each for rank in last.ranks for each in begun_by[rank]}):
            later = groups[number]
            early_ns = last.end_ns - later.lives[0].start_ns
            overlap = later is not earlier and 0 < early_ns <= 2 * MOST_SKEW_NS
            if overlap and _resumes(later.lives[0], last):
                later.shift(Offset(early_ns, 0))


def _resumes(later: _Life, earlier: _Life) -> bool:
    facts, step = earlier.lead.facts, later.lead.facts["first_step"]
    if step is None or facts["first_step"] is None or facts["latest_step"] is None:
        return False
    cut_short = Attempt({earlier.lead.rank: earlier.lead}, superseded=True).state != "finished"
    return cut_short and facts["first_step"] < step <= facts["latest_step"] + 1


def host_offsets(use: Use) -> dict[str, float]:
    """By how many seconds each host's clock was found to be ahead, the furthest out first."""
    corrected = [each for each in use.processes if each.correction.offset_ns]
    corrected.sort(key=lambda each: (-abs(each.correction.offset_ns), each.rank))
    return {each.host or each.clock: -each.correction.offset_ns / SECOND for each in corrected}


def clock_notes(use: Use) -> Iterator[str]:
    large = [(host, s) for host, s in host_offsets(use).items() if abs(s) * SECOND >= _NOTABLE_NS]
    if large:
        named = ", ".join(
            f"{host[:100]} is {duration(abs(s))} {'ahead' if s > 0 else 'behind'}"
            for host, s in large[:_MOST_NAMED]
        )
        more = f", and {len(large) - _MOST_NAMED:,} more are off" * (len(large) > _MOST_NAMED)
        yield f"The hosts' clocks disagree, and were corrected: {named}{more}. Check their NTP."
    for number, attempt in enumerate(use.attempts, 1):
        starts = {each.correction.group: each.first_ns for each in attempt.ranks.values()}
        if (apart_ns := max(starts.values()) - min(starts.values())) > _NEAR_NS:
            yield (
                f"Ranks of attempt {number} start {duration(apart_ns / SECOND)} apart by their"
                " hosts' clocks, which cannot be checked, since the ranks did no steps together."
            )
            break
    for number, pair in enumerate(pairwise(use.attempts), 1):
        before, after = (attempt.lead.correction for attempt in pair)
        if before.group != after.group and not (before.agreed and after.agreed):
            yield (
                f"Attempts {number} and {number + 1} share no host, so the downtime between them"
                " is only as right as their hosts' clocks."
            )
            break
