"""Gives a hang or a stall the Python stacks that were taken during it, and no others."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from stepring.diagnosis.detectors import HANG, STALL, Present, Subject, standstill_positions
from stepring.model import SECOND
from stepring.model.report import Finding, StackGroup, own_frame
from stepring.run import Process, TakenStack, stacks_of

_MOST_GROUPS = 16
_SLACK_NS = 2 * SECOND  # a window's times are one rank's, and the others are only near it
_SPANS = ("DATA", "FORWARD", "BACKWARD", "OPTIMIZER")


def with_stacks(finding: Finding, subject: Subject, present: Present) -> Finding:
    ranks = present.attempt.ranks
    if subject.scope not in (HANG, STALL) or not any(p.facts["stacks"] for p in ranks.values()):
        return finding
    taken = dict((_in_hang if subject.scope is HANG else _in_stall)(subject, present))
    culprits = (finding.ranks or tuple(ranks)) if finding.rank is None else (finding.rank,)
    places = {taken[rank].frames if rank in taken else None for rank in culprits}
    stack = places.pop() if len(places) == 1 else None
    groups = _groups(taken, set(culprits))
    summary = finding.summary + _words(stack, groups, set(culprits))
    return replace(finding, stack=stack, stacks=groups, summary=summary)


def _in_hang(hang: Subject, present: Present) -> Iterator[tuple[int, TakenStack]]:
    for process, at in standstill_positions(present.attempt, present.reader).items():
        during = [
            each
            for each in stacks_of(process)
            if at["moved_ns"] <= each.time_ns <= (at["until_ns"] or each.time_ns)
            and each.time_ns - each.still_ns + process.shift_ns <= hang.end_ns
        ]
        if during:
            yield process.rank, during[-1]


def _in_stall(stall: Subject, present: Present) -> Iterator[tuple[int, TakenStack]]:
    for rank, process in present.attempt.ranks.items():
        if during := [each for each in stacks_of(process) if _shows(stall, process, each)]:
            lines = [own_frame(each.frames) for each in during]
            counts = Counter(lines)
            yield rank, during[max(range(len(during)), key=lambda i: (counts[lines[i]], i))]


def _shows(stall: Subject, process: Process, taken: TakenStack) -> bool:
    """A silence is the stall and some usual work. A stack is taken only once it has outlasted a
    usual step, and is certain to be of the stall if it has not yet outlasted that."""
    time_ns = taken.time_ns + process.shift_ns
    if (
        not stall.start_ns - _SLACK_NS <= time_ns <= stall.end_ns + _SLACK_NS
        or taken.still_ns > stall.metrics["stall_s"] * SECOND
        or {"CHECKPOINT", "VALIDATION"}.intersection(taken.open_spans)
    ):
        return False
    if stall.rank not in (None, process.rank):  # it may have got to the next step before it waited
        return stall.start_ns <= time_ns <= stall.end_ns
    return taken.step == stall.step and (
        stall.phase not in _SPANS or stall.phase in taken.open_spans
    )


def _groups(taken: Mapping[int, TakenStack], culprits: set[int]) -> tuple[StackGroup, ...]:
    found: dict[tuple[bool, tuple[str, ...]], set[int]] = defaultdict(set)
    for rank, each in taken.items():
        found[False, each.frames].add(rank)
        for frames in each.workers:
            found[True, frames].add(rank)
    groups = [StackGroup(tuple(sorted(ranks)), *place) for place, ranks in found.items()]

    def oddness(group: StackGroup) -> tuple[object, ...]:
        idle = group.workers and own_frame(group.stack) is None
        return idle, culprits.isdisjoint(group.ranks), group.workers, len(group.ranks), group.ranks

    return tuple(sorted(groups, key=oddness)[:_MOST_GROUPS])


def _words(
    stack: tuple[str, ...] | None, groups: tuple[StackGroup, ...], culprits: set[int]
) -> str:
    if stack is None:
        return ""
    who = f"Rank {min(culprits)} was" if len(culprits) == 1 else "Those ranks were"
    words = f" {who} at {own_frame(stack) or stack[-1]}"
    if any("torch/utils/data/dataloader.py:" in frame for frame in stack):
        busy = {own_frame(g.stack) for g in groups if g.workers and culprits.intersection(g.ranks)}
        if len(busy := busy - {None}) == 1:
            words += f", and a loader worker at {busy.pop()}"
    return words + "."
