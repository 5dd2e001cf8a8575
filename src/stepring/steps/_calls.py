"""Tells which ranks' COMM spans are the same transfer, from their `op`, `group` and `peer`."""

import numpy as np

from stepring.steps._table import Numbers, Records, StepTable

COMM = "COMM"

# Of csrc/steps/replay.h.
_CALL = np.dtype([("channel", "i8"), ("seq", "i8"), ("members", "i4"), ("may_leave", "i4")])
_ROOTED = ("send", "broadcast", "scatter", "reduce", "gather")
_PAIRS = 1 << 60  # the channels of sends and receives begin here
_OPS = 1 << 16


class Calls:
    """A row for each of the table's operations. One whose group is not all here matches nothing."""

    def __init__(self, table: StepTable) -> None:
        operations, self._table = table.operations, table
        self.op, self.group = operations.text_numbers("op"), operations.text_numbers("group")
        self.rows: Records = np.zeros(len(self.op), _CALL)
        self._groups: dict[tuple[int, ...], int] = {}  # by their members' places
        self._places = {rank: place for place, rank in enumerate(table.ranks.tolist())}
        rows, place, count = self.rows, operations.rows["place"].astype(int), len(table.ranks)
        is_call = operations.named(COMM) & (self.op >= 0)
        sends, receives = (
            is_call & (self.op == operations.number_of(op)) for op in ("send", "recv")
        )
        self.paired = sends | receives
        rows["channel"], rows["members"] = np.where(is_call, 0, -1), count + 1
        rows["may_leave"] = np.isin(self.op, list(map(operations.number_of, _ROOTED)))
        seq = operations.values("seq")
        rows["seq"] = np.where(~self.paired & (seq >= 0) & (seq < 1 << 53), seq, -1)

        at = np.flatnonzero(self.paired)
        peers = operations.values("peer")[at]
        other = np.minimum(np.searchsorted(table.ranks, peers), count - 1)
        pair = np.where(sends[at], place[at] * count + other, other * count + place[at])
        at, pair = (each[table.ranks[other] == peers] for each in (at, pair))
        rows["channel"][at], rows["members"][at] = _PAIRS + pair, 2

        at = np.flatnonzero(is_call & ~self.paired)
        at = at[np.argsort(self.group[at], kind="stable")]
        for own in np.split(at, np.flatnonzero(np.diff(self.group[at])) + 1) if len(at) else ():
            number = self.group[own[0]]
            group, size = self._resolve(operations.texts[number] if number >= 0 else "", place[own])
            rows["channel"][own], rows["members"][own] = group * _OPS + self.op[own], size

    def first_members(self) -> Numbers:
        """For each call, the first that matches it by order. -1 for other operations."""
        rows, channel = self._table.operations.rows, self.rows["channel"]
        at = np.flatnonzero(channel > 0)
        shared = np.unique(channel[at], return_inverse=True)[1] * len(self._table.steps)
        shared += rows["step"][at]
        position = positions(shared * len(self._places) + rows["place"][at])
        match = shared * (position.max(initial=0) + 1) + position
        _, firsts, which = np.unique(match, return_index=True, return_inverse=True)
        found = np.full(len(rows), -1)
        found[at] = at[firsts[which]]
        return found

    def members(self, channel: int) -> tuple[int, ...]:
        """Their places."""
        if channel >= _PAIRS:
            return divmod(channel - _PAIRS, len(self._places))
        return list(self._groups)[channel // _OPS - 1]

    def _resolve(self, name: str, places: Numbers) -> tuple[Numbers, Numbers]:
        """The number and size of the group that each of `places` means by `name`."""
        axes, count = self._table.axes, len(self._places)
        if name in axes and name != "world":
            lines: dict[tuple[int, ...], list[int]] = {}
            others = [np.zeros(count, int), *(axes[axis] for axis in axes if axis != name)]
            for place, key in enumerate(np.stack(others, axis=1).tolist()):
                lines.setdefault(tuple(key), []).append(place)
            groups = list(map(tuple, lines.values()))
        elif name == "world":
            groups = [tuple(range(count))]
        else:
            parts = [part.strip() for part in name.split(",")]
            ranks = (int(p) if p.isdecimal() and len(p) < 10 else -1 for p in parts)
            listed = {self._places.get(rank, -1) for rank in ranks}
            groups = [] if -1 in listed else [tuple(sorted(listed))]
        number, size = np.zeros(count, int), np.full(count, count + 1)
        for group in groups:
            number[list(group)] = self._groups.setdefault(group, len(self._groups) + 1)
            size[list(group)] = len(group)
        return number[places], size[places]


def positions(groups: Numbers) -> Numbers:
    """For each value, how many of its group come before it."""
    order = np.argsort(groups, kind="stable")
    new = np.diff(groups[order], prepend=-1) != 0
    found = np.empty(len(groups), int)
    found[order] = np.arange(len(groups)) - np.flatnonzero(new)[new.cumsum() - 1]
    return found
