"""Each rank's latest COMM spans, as they stood when the job stopped, numbered to match up."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stepring._words import ranges
from stepring.model import SECOND
from stepring.run import DUMP, Process
from stepring.steps import COMM, WindowReader

if TYPE_CHECKING:
    from stepring._core import Position

PAIRED = ("send", "recv")
_MOST_RANKS = 1 << 17


class Hold(IntEnum):
    """How surely an unfinished call holds its rank up. The wait for one is not recorded."""

    NONE = 0  # it has finished
    UNLIKELY = 1  # it does not block, and is a send, or the rank has gone on to another phase
    LIKELY = 2
    SURE = 3


@dataclass(eq=False)
class Group:
    words: str
    members: set[int] = field(default_factory=set)
    partial: bool = False  # it may have others, which are out of view


class Call(NamedTuple):
    rank: int
    group: Group  # for a send or a receive, one for each pair and direction
    op: str  # empty if the record only says how far the rank had got
    step: int | None  # that `number` counts the op's calls in; None if that is the group's `seq`
    number: int
    hold: Hold
    enqueued: bool  # its end shows only that the host has handed it to the device


class LatestCalls:
    def __init__(self, reader: WindowReader, positions: Mapping[Process, Position]) -> None:
        self.seen = {process.rank for process in positions}
        size = max(max(p.world_size or 0, p.rank + 1) for p in positions)
        self.unseen = set(range(min(size, _MOST_RANKS))) - self.seen
        self._most_peers = size if any(p.world_size for p in positions) else _MOST_RANKS
        self.whole = all(at["whole"] for at in positions.values())
        self.from_dumps = all(DUMP in process.facts["about"] for process in positions)
        # Ranks that have recorded no call, and so may be inside one.
        self.mute = {p.rank for p in positions if COMM not in p.facts["spans"]}
        if self.from_dumps:
            self.mute.clear()
        # Steps are counted among those that ranks are at, since their keys may jump.
        keys = {key: n for n, key in enumerate(sorted({at["key"] for at in positions.values()}))}
        self.first_steps = {process.rank: keys[at["key"]] for process, at in positions.items()}
        self._axes = reader.axes()
        self._ranks = [process.rank for process in reader.processes]
        self._groups: dict[tuple[object, str], Group] = {}
        self._lines: dict[str, dict[int, Group]] = {}
        self.calls = list(self._read(reader, positions))  # each rank's in order

    def _read(self, reader: WindowReader, positions: Mapping[Process, Position]) -> Iterator[Call]:
        found = reader.latest()
        chosen = np.flatnonzero(found.named(COMM))
        texts = [*found.texts, ""]
        words = (
            [texts[number] for number in found.text_numbers(key)[chosen].tolist()]
            for key in ("op", "group", "communicator", "description", "shape")
        )
        keys = ("peer", "seq", "blocking", "enqueued")
        numbers = (found.values(key)[chosen].tolist() for key in keys)
        counts: Counter[object] = Counter()
        for row, op, name, communicator, description, shape, peer, seq, blocking, enqueued in zip(
            found.rows[chosen].tolist(), *words, *numbers, strict=True
        ):
            start_ns, end_ns, wait_ns, place, later, _, _ = row
            process = reader.processes[place]
            rank, at = process.rank, positions[process]
            until_ns = at["until_ns"] + process.shift_ns if at["until_ns"] else math.inf
            numbered = 0 <= seq < math.inf and op not in PAIRED
            if start_ns >= until_ns or not (op or numbered):
                continue
            # A failure on another thread reaches the training thread a little later.
            failed = wait_ns < 0 and (self.from_dumps or end_ns >= until_ns - SECOND)
            unfinished = not end_ns or end_ns >= until_ns or failed
            if not unfinished and enqueued != 1:
                hold = Hold.NONE
            elif unfinished and blocking != 0:
                hold = Hold.SURE
            elif op == "send" or at["entered_ns"] + process.shift_ns > start_ns:
                hold = Hold.UNLIKELY
            else:
                hold = Hold.LIKELY
            if op not in PAIRED:
                group = self._group(rank, name, communicator, description)
                op = f"{op} of {shape}" if shape else op
            else:
                group = self._pair(rank, op, peer, communicator)
            step: int | None = self.first_steps[rank] + later
            if numbered:
                step = None
            elif self.from_dumps or not self.whole:  # so only the unfinished ones can be counted
                if not unfinished:
                    continue
                step = len(self.first_steps)
            counts[rank, group, op, step] += 1
            number = int(seq) if numbered else counts[rank, group, op, step]
            yield Call(rank, group, op, step, number, hold, enqueued == 1)

    def _pair(self, rank: int, op: str, peer: float, communicator: str) -> Group:
        if not 0 <= peer < self._most_peers:
            return Group("", {rank}, partial=True)
        pair = (rank, int(peer)) if op == "send" else (int(peer), rank)
        if (pair, communicator) not in self._groups:
            self._groups[pair, communicator] = Group("from rank {} to {}".format(*pair), set(pair))
        return self._groups[pair, communicator]

    def _group(self, rank: int, name: str, communicator: str, description: str) -> Group:
        if name in self._axes and name != "world":
            if name not in self._lines:
                self._lines[name] = self._along(name)
            return self._lines[name].get(rank) or Group(f"on {name}", {rank}, partial=True)
        if (name, communicator) not in self._groups:
            parts = [part.strip() for part in name.split(",")]
            if name == "world":
                group = Group("on all ranks", self.seen | self.unseen)
            elif all(part.isdecimal() and len(part) < 10 for part in parts):
                members = set(map(int, parts))
                group = Group(f"on ranks {ranges(sorted(members))[:60]}", members)
                group = self._groups.setdefault((frozenset(members), communicator), group)
            else:
                group = Group(f"on group {name or communicator}"[:60], partial=True)
            if description:
                group.words = f"on {description[:60]}"
            self._groups[name, communicator] = group
        group = self._groups[name, communicator]
        if group.partial and not communicator:  # other ranks may mean another by that name
            return Group(group.words, {rank}, partial=True)
        group.members.add(rank)
        return group

    def _along(self, axis: str) -> dict[int, Group]:
        """Each rank's group, of those that differ from it only on `axis`."""
        sizes = {name: int(each.max()) + 1 for name, each in self._axes.items()}
        sized = math.prod(sizes.values()) >= len(self.seen) + len(self.unseen)
        lines: dict[tuple[int, ...], Group] = defaultdict(lambda: Group(f"on {axis}"))
        for place, rank in enumerate(self._ranks):
            if self._axes[axis][place] >= 0:
                others = (each[place] for name, each in self._axes.items() if name != axis)
                lines[tuple(others)].members.add(rank)
        for group in lines.values():
            group.partial = not sized or len(group.members) < sizes[axis]
        return {rank: group for group in lines.values() for rank in group.members}
