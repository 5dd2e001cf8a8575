"""Who waits in what, for whom: follows unfinished calls to the ranks that wait for nobody."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from stepring._words import counted, ranges
from stepring.diagnosis.detectors._latest_calls import PAIRED, Call, Group, Hold, LatestCalls

# One rank can be done with these while another rightly waits.
_ROOTED = ("broadcast", "scatter", "reduce", "gather")
_MOST_TOLD = 2  # calls, in a summary


class Chain(NamedTuple):
    ends: set[int]  # where the waiting leads
    waiting: set[int]  # the other ranks that wait
    words: str
    named: bool = False  # `ends` are at fault; if not, the record cannot say which of them is
    sure: bool = False
    mismatch: bool = False


@dataclass(eq=False)
class _Transfer:
    """One collective, or a send with its receive."""

    group: Group
    op: str
    step: int | None
    number: int
    calls: dict[int, Call] = field(default_factory=dict)  # by rank
    absent: set[int] = field(default_factory=set)  # ranks in view that never issued it
    done: bool = False  # some rank has finished it
    hidden: bool = False  # a rank that is out of view may be absent

    @property
    def inside(self) -> set[int]:
        return {rank for rank, call in self.calls.items() if call.hold}

    def words(self, ranks: Collection[int]) -> str:
        return f"{self.calls[min(ranks)].op[:80]} {self.group.words}".strip()


def follow_chain(latest: LatestCalls) -> Chain | None:
    """None if no rank is seen to wait."""
    waits = _Waits(latest)
    if not waits.of:
        return None
    return (
        waits.mismatch()
        or waits.for_idle_ranks()
        or waits.for_unseen_ranks()
        or waits.in_a_circle()
        or waits.in_a_transfer()
    )


class _Waits:
    def __init__(self, latest: LatestCalls) -> None:
        self._latest = latest
        self._rivals: dict[tuple[Group, int], list[_Transfer]] = defaultdict(list)  # by `seq`
        self.of: dict[int, list[_Transfer]] = {}  # each rank's, in order of issue
        self._behind: set[int] = set()  # they are still in a collective that a peer has finished
        self._pending = self._match()
        for call, transfer in self._pending:
            blocks = call.hold == Hold.SURE and not call.enqueued
            hidden = transfer.hidden and (call.hold == Hold.SURE or not call.enqueued)
            if transfer.absent or hidden or (blocks and not transfer.done):
                self.of.setdefault(call.rank, []).append(transfer)
            elif blocks and call.op not in PAIRED and call.op.split(" ")[0] not in _ROOTED:
                self._behind.add(call.rank)
        for rank in self._behind:
            self.of.pop(rank, None)
        self._transfers = list(dict.fromkeys(each for own in self.of.values() for each in own))
        # A host that runs ahead of its device may itself be waiting in a call that all have issued.
        self._sure = latest.whole and not any(call.enqueued for call in latest.calls)

    def _match(self) -> list[tuple[Call, _Transfer]]:
        latest, pending = self._latest, []
        transfers: dict[object, _Transfer] = {}
        issued: dict[tuple[Group, int], int] = {}  # each rank's highest `seq`
        for call in latest.calls:
            rank, group, op, step, number, *_ = call
            if step is None:
                issued[group, rank] = max(issued.get((group, rank), -1), number)
            if not op:
                continue
            key = group, "send" if op in PAIRED else op, step, number
            if key not in transfers:
                transfers[key] = _Transfer(*key)
                if step is None:
                    self._rivals[group, number].append(transfers[key])
            transfers[key].calls[rank] = call
            if call.hold:
                pending.append((call, transfers[key]))
        for each in {transfer for _, transfer in pending}:
            group, others = each.group, (each.group.members & latest.seen) - each.calls.keys()
            if each.step is None:
                past = {rank for rank in others if issued.get((group, rank), -1) >= each.number}
                past.difference_update(*(one.calls for one in self._rivals[group, each.number]))
            else:
                past = {rank for rank in others if latest.first_steps[rank] > each.step}
            each.absent = others - past
            each.done = bool(past) or len(each.inside) < len(each.calls)
            unknown = group.partial and (len(group.members) == 1 or bool(latest.unseen))
            each.hidden = not each.done and (unknown or not group.members <= latest.seen)
        return pending

    def mismatch(self) -> Chain | None:
        """Ranks of one group entered different collectives. A majority is taken to be right."""
        firsts: dict[Group, dict[int, _Transfer]] = defaultdict(dict)
        for rank, own in self.of.items():
            for each in own:
                if each.absent and each.op != "send":
                    firsts[each.group].setdefault(rank, each)
        odd: set[int] = set()
        involved: set[int] = set()
        told, named = [], True
        for group, by_rank in firsts.items():
            first = min(by_rank.values(), key=lambda each: (each.step or 0, each.number))
            if first.step is None:
                sides = {each: set(each.calls) for each in self._rivals[group, first.number]}
            else:
                sides = {first: first.inside}
                for rank, each in by_rank.items():
                    if rank in first.absent and min(sides[first]) in each.absent:
                        sides.setdefault(each, set()).add(rank)
            if len(sides) > 1:
                most = max(sides.values(), key=len)
                named &= 2 * len(most) > len(group.members) and not group.partial
                involved.update(*sides.values())
                odd.update(*(ranks for ranks in sides.values() if ranks is not most))
                told += sorted(sides.items(), key=lambda side: (len(side[1]), min(side[1])))
        if not told:
            return None
        ends = odd if named else involved
        words = _sentence(f"{_ranks(ranks)} entered {each.words(ranks)}" for each, ranks in told)
        return Chain(ends, self.of.keys() - ends, words, named, self._sure, mismatch=True)

    def for_idle_ranks(self) -> Chain | None:
        awaited = set().union(*(each.absent | each.inside for each in self._transfers))
        if not (ends := awaited - self.of.keys()):
            return None
        ends = ends - self._latest.mute or ends
        # Those that share a call that does not block may be waiting in it, for the network.
        shared = {each for call, each in self._pending if call.rank in ends and not each.done}
        stalled = any(each.inside == each.group.members <= ends for each in shared)
        sure = self._sure and not stalled and ends.isdisjoint(self._latest.mute)
        return self._ending_at(ends, sure=sure)

    def for_unseen_ranks(self) -> Chain | None:
        if not (hidden := [each for each in self._transfers if each.hidden]):
            return None
        latest = self._latest
        groups = {each.group for each in hidden}
        ends = set().union(*(latest.unseen if g.partial else g.members for g in groups))
        ends -= latest.seen
        # With much of the job out of view, the cause may be anywhere in that.
        if ends and len(ends | latest.unseen) < max(len(latest.seen), 2):
            words = f"Nothing was seen of {_ranks(ends)}. {self._told(hidden, ())}"
            return Chain(ends, set(self.of), words, named=True)
        words = f"{self._told(hidden, ())} The ranks that they wait for are not in view."
        return Chain(set(self.of), set(), words)

    def in_a_circle(self) -> Chain | None:
        lacking = [each for each in self._transfers if each.absent]
        edges: dict[object, Collection[object]] = {each: each.absent for each in lacking}
        edges |= {rank: [each for each in own if each.absent] for rank, own in self.of.items()}
        core = _within_circles(edges)
        holds = {
            rank: max(each.calls[rank].hold for each in own)
            for rank, own in self.of.items()
            if rank in core
        }
        if not holds:
            return None
        if (least := min(holds.values())) < max(holds.values()):  # those may not be waiting at all
            return self._ending_at({rank for rank in holds if holds[rank] == least}, sure=False)
        words = self._told([each for each in lacking if each in core], ())
        words += " They wait for each other in a circle."
        return Chain(set(holds), self.of.keys() - holds, words, mismatch=True)

    def in_a_transfer(self) -> Chain:
        """Every rank has come, and it does not end: the network, or a device that has stopped."""
        full = [each for each in self._transfers if not each.absent]
        first = [each for each in full if all(self.of[rank][0] is each for rank in each.inside)]
        ends = set().union(*(each.inside for each in first or full))
        words = f"{self._told(first or full, ())} Each had issued it, so none is named."
        return Chain(ends, self.of.keys() - ends, words)

    def _ending_at(self, ends: set[int], *, sure: bool) -> Chain:
        direct = [each for each in self._transfers if ends & (each.absent | each.inside)]
        return Chain(ends, self.of.keys() - ends, self._told(direct, ends), named=True, sure=sure)

    def _told(self, transfers: list[_Transfer], ends: Collection[int]) -> str:
        """Who waits in these, each rank being counted in the first of its own."""
        chosen = set(transfers)
        waiting = sorted(self.of.keys() - ends)
        found: dict[_Transfer, list[int]] = defaultdict(list)
        for rank in waiting:
            if first := next((each for each in self.of[rank] if each in chosen), None):
                found[first].append(rank)
        most = sorted(found.items(), key=lambda each: -len(each[1]))[:_MOST_TOLD]
        clauses = [f"{_ranks(ranks)} waited in {each.words(ranks)}" for each, ranks in most]
        if rest := len(waiting) - sum(len(ranks) for _, ranks in most):
            clauses.append(f"{counted(rest, 'more rank')} waited in other calls")
        return _sentence(clauses)


def _within_circles(edges: dict[object, Collection[object]]) -> set[object]:
    """What is left once all with no edge in, and all with no edge out, have been peeled off."""
    left = set(edges)
    backward: dict[object, list[object]] = defaultdict(list)
    for node, targets in edges.items():
        for target in targets:
            backward[target].append(node)
    for graph in (edges, backward):
        incoming = Counter(target for node in left for target in graph[node] if target in left)
        peeled = [node for node in left if not incoming[node]]
        for node in peeled:
            for target in graph[node]:
                incoming[target] -= 1
                if not incoming[target]:
                    peeled.append(target)
        left.difference_update(peeled)
    return left


def _ranks(ranks: Collection[int]) -> str:
    listed = ranges(sorted(ranks))
    return f"rank{'s' * (len(ranks) > 1)} {listed}" if len(listed) < 40 else f"{len(ranks):,} ranks"


def _sentence(clauses: Iterable[str]) -> str:
    text = "; ".join(list(clauses)[: _MOST_TOLD + 1])
    return f"{text[:1].upper()}{text[1:]}."
