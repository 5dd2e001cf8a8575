"""The CPU, memory and I/O of each rank, with those of its children."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import add, sub
from typing import NamedTuple

from stepring.devices._kernel_files import read_start, read_text, stat_fields
from stepring.devices._new_processes import NewProcesses
from stepring.devices._source import Rank, Reading, Source, rank_device

PROCESSES_A_TURN = 24  # with more, turns are skipped, so that the cost stays the same

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_GONE = (OSError, ValueError, IndexError)
_IO = (  # in the order of /proc/PID/io
    *("rank_read_call_bytes", "rank_write_call_bytes", "rank_read_calls", "rank_write_calls"),
    *("rank_read_bytes", "rank_write_bytes"),
)
_COUNTS = ("rank_major_faults", *_IO)

_Key = tuple[int, int]  # a rank and its pid


class _Totals(NamedTuple):
    """A process's totals. The kernel adds in those of each child that it has waited for."""

    own_cpu_s: float = 0
    cpu_s: float = 0
    counts: tuple[int, ...] = (0,) * len(_COUNTS)


@dataclass
class _RankUsage:
    since: float | None = None
    cpu_s: float = 0  # since then
    counts: tuple[int, ...] = _Totals().counts


class _Stat(NamedTuple):
    parent: int
    started: int
    own_cpu_s: float
    cpu_s: float
    major_faults: int


def _read_stat(pid: int) -> _Stat:
    fields = stat_fields(read_start(f"/proc/{pid}/stat"))
    faults, children_faults, user, system, children_user, children_system = map(int, fields[12:18])
    own, children = user + system, children_user + children_system
    seconds = own / _TICKS_A_SECOND, (own + children) / _TICKS_A_SECOND
    return _Stat(int(fields[4]), int(fields[22]), *seconds, faults + children_faults)


def _read_memory(pid: int) -> tuple[int, int]:
    """The bytes that are resident, and those of them that no file backs."""
    resident, shared = map(int, read_start(f"/proc/{pid}/statm").split()[1:3])
    return resident * _PAGE_BYTES, (resident - shared) * _PAGE_BYTES


def _command(pid: int) -> str:
    return read_text(f"/proc/{pid}/cmdline")


class _Process:
    def __init__(self, pid: int, owner: _Key | None) -> None:
        self.pid = pid
        self.started = _read_stat(pid).started
        self.owner = owner
        self.parent = 0
        self.counted = self.used = _Totals()
        self.has_io = False
        self.resident = self.private = self.inherited = 0

    def refresh(self) -> bool:
        """Whether it is still there."""
        try:
            stat, memory = _read_stat(self.pid), _read_memory(self.pid)
        except _GONE:
            return False
        if stat.started != self.started:  # the pid is now another's
            return False
        self.parent = stat.parent
        try:
            io = tuple(map(int, read_start(f"/proc/{self.pid}/io").split()[1 : 2 * len(_IO) : 2]))
        except _GONE:  # a zombie, or a kernel that keeps none
            io = ()
        self.has_io = len(io) == len(_IO)
        counts = (stat.major_faults, *(io if self.has_io else self.used.counts[1:]))
        self.used = _Totals(stat.own_cpu_s, stat.cpu_s, counts)
        self.resident, self.private = memory
        self.inherited = min(self.inherited, self.private)
        return True


class Ranks(Source):
    def __init__(self, ranks: Callable[[], list[Rank]]) -> None:
        self._ranks = ranks
        self._new = NewProcesses()
        self._processes: dict[int, _Process] = {}
        self._usage: dict[_Key, _RankUsage] = {}
        self._turns_to_skip = 0

    def read(self) -> list[Reading]:
        keys = [(rank.rank, rank.pid) for rank in self._ranks()]
        arrived = [key for key in keys if key not in self._usage]
        self._usage = {key: self._usage.get(key) or _RankUsage() for key in keys}
        if not keys:
            self._processes.clear()
            return []
        if self._turns_to_skip > 0 and not arrived:
            self._turns_to_skip -= 1
            return []
        for key in arrived:  # only then: if its process dies, the pid may become a stranger's
            self._claim(key)
        self._adopt(self._new.parents(self._processes, everyone=bool(arrived)))
        self._accumulate(self._refresh())
        self._turns_to_skip = math.ceil(len(self._processes) / PROCESSES_A_TURN) - 1
        now = time.monotonic()
        return [reading for key in keys if (reading := self._reading(key, now))]

    def close(self) -> None:
        self._processes.clear()

    def _claim(self, key: _Key) -> None:
        """A rank may have been counted as another's child until now, as Lightning's are."""
        pid = key[1]
        with contextlib.suppress(*_GONE):
            known = self._processes.get(pid)
            if known is None or known.started != _read_stat(pid).started:
                self._processes[pid] = _Process(pid, key)
            former, family = self._processes[pid].owner, {pid}
            for each, process in self._processes.items():
                if each == pid or (process.parent in family and process.owner == former):
                    process.owner = key
                    family.add(each)

    def _adopt(self, parents: dict[int, int]) -> None:
        ours = os.getpid(), os.getppid()  # the helper, and a parent that was made for it
        while children := [pid for pid, parent in parents.items() if parent in self._processes]:
            for pid in children:
                parent = self._processes[parents.pop(pid)]
                with contextlib.suppress(*_GONE):
                    child = _Process(pid, None if pid in ours else parent.owner)
                    # A fork seems to hold all that its parent does, but shares it.
                    if _command(pid) == _command(parent.pid):
                        _, child.inherited = _read_memory(parent.pid)
                    self._processes[pid] = child

    def _refresh(self) -> dict[int, _Process]:
        """Brings all up to date, and gives those that have gone."""
        gone: dict[int, _Process] = {}
        # Again after each loss, so that a parent is seen with what it took over from the child.
        while lost := [pid for pid, process in self._processes.items() if not process.refresh()]:
            gone.update((pid, self._processes.pop(pid)) for pid in lost)
        return gone

    def _accumulate(self, gone: dict[int, _Process]) -> None:
        for child in gone.values():
            reaper = child.parent
            for _ in gone:
                reaper = gone[reaper].parent if reaper in gone else reaper
            if parent := self._processes.get(reaper):  # or the child's whole life would count again
                had, more = parent.counted, child.counted
                counts = tuple(map(add, had.counts, more.counts))
                parent.counted = _Totals(had.own_cpu_s, had.cpu_s + more.cpu_s, counts)
        for process in self._processes.values():
            before, now = process.counted, process.used
            process.counted = now
            if process.owner in self._usage:
                usage = self._usage[process.owner]
                # A child that nobody waited for left its parent nothing, hence the floors.
                usage.cpu_s += max(now.cpu_s - before.cpu_s, now.own_cpu_s - before.own_cpu_s)
                if now.counts != before.counts:
                    rises = map(sub, map(max, now.counts, before.counts), before.counts)
                    usage.counts = tuple(map(add, usage.counts, rises))

    def _reading(self, key: _Key, now: float) -> Reading | None:
        rank, pid = key
        usage, root = self._usage[key], self._processes.get(pid)
        if root is None or root.owner != key or not root.resident:
            return None
        children = (each for each in self._processes.values() if each.owner == key)
        added = sum(each.private - each.inherited for each in children if each is not root)
        values = {"rank_memory_used": (root.resident + added) / 1e9}
        if usage.since is not None and now > usage.since:
            values["rank_cpu_utilization"] = 100 * usage.cpu_s / (now - usage.since)
        values.update(zip(_COUNTS if root.has_io else _COUNTS[:1], usage.counts, strict=False))
        usage.since, usage.cpu_s = now, 0
        return Reading(rank_device(rank), values)
