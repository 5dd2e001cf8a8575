"""The CPU, memory and I/O of each rank, with those of its children."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from stepring._ids import namespace
from stepring.devices._kernel_files import read_start
from stepring.devices._new_processes import NewProcesses
from stepring.devices._source import Rank, Reading, Source, Warn, local_device

PROCESSES_A_TURN = 24  # with more, turns are skipped, so that the cost stays the same

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_GONE = (psutil.Error, OSError, IndexError)

_Key = tuple[int, int]  # a rank and its pid


class _Totals(NamedTuple):
    """A process's totals. The kernel adds in those of each child that it has waited for."""

    own_cpu_s: float = 0
    cpu_s: float = 0
    read: int = 0
    written: int = 0


@dataclass
class _RankUsage:
    since: float | None = None
    cpu_s: float = 0  # since then
    read: int = 0
    written: int = 0


class _Stat(NamedTuple):
    parent: int
    started: int
    own_cpu_s: float
    cpu_s: float


def _read_stat(pid: int) -> _Stat:
    """psutil would read this file twice to give the same. The fields are numbered in proc(5)."""
    from_third = read_start(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    parent, user, system, children_user, children_system, started = (
        int(from_third[number - 3]) for number in (4, 14, 15, 16, 17, 22)
    )
    own, children = user + system, children_user + children_system
    return _Stat(parent, started, own / _TICKS_A_SECOND, (own + children) / _TICKS_A_SECOND)


class _Process:
    def __init__(self, pid: int, owner: _Key | None) -> None:
        self.handle = psutil.Process(pid)
        self._started = _read_stat(pid).started
        self.owner = owner
        self.parent = 0
        self.counted = self.used = _Totals()
        self.has_io = False
        self.resident = self.private = self.inherited = 0

    def refresh(self) -> bool:
        """Whether it is still there."""
        try:
            stat, memory = _read_stat(self.handle.pid), self.handle.memory_info()
        except _GONE:
            return False
        if stat.started != self._started:  # the pid is now another's
            return False
        self.parent = stat.parent
        try:
            io = self.handle.io_counters()
            read, written, self.has_io = io.read_bytes, io.write_bytes, True
        except (psutil.Error, OSError, AttributeError):  # a zombie, or a kernel that keeps none
            read, written, self.has_io = self.used.read, self.used.written, False
        self.used = _Totals(stat.own_cpu_s, stat.cpu_s, read, written)
        self.resident, self.private = memory.rss, memory.rss - memory.shared
        self.inherited = min(self.inherited, self.private)
        return True


class Ranks(Source):
    def __init__(self, ranks: Callable[[], list[Rank]], warn: Warn) -> None:
        self._ranks = ranks
        self._warn = warn
        self._namespace = namespace("pid")
        self._other_namespaces: set[int] = set()
        self._new = NewProcesses()
        self._processes: dict[int, _Process] = {}
        self._usage: dict[_Key, _RankUsage] = {}
        self._turns_to_skip = 0

    def read(self) -> list[Reading]:
        keys = [(rank.rank, rank.pid) for rank in self._ranks() if self._is_ours(rank)]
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

    def _is_ours(self, rank: Rank) -> bool:
        if rank.about.get("stepring.pid_namespace", self._namespace) == self._namespace:
            return rank.pid > 0
        if rank.rank not in self._other_namespaces:
            self._other_namespaces.add(rank.rank)
            self._warn(
                f"rank {rank.rank}'s CPU, memory and I/O are not sampled: it is in another PID"
                " namespace than the flusher. Give each container its own shm_dir"
            )
        return False

    def _claim(self, key: _Key) -> None:
        """A rank may have been counted as another's child until now, as Lightning's are."""
        pid = key[1]
        with contextlib.suppress(*_GONE):
            if pid not in self._processes or not self._processes[pid].handle.is_running():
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
                    if child.handle.cmdline() == parent.handle.cmdline():
                        memory = parent.handle.memory_info()
                        child.inherited = memory.rss - memory.shared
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
                parent.counted = _Totals(
                    had.own_cpu_s,
                    had.cpu_s + more.cpu_s,
                    had.read + more.read,
                    had.written + more.written,
                )
        for process in self._processes.values():
            before, now = process.counted, process.used
            process.counted = now
            if process.owner in self._usage:
                usage = self._usage[process.owner]
                # A child that nobody waited for left its parent nothing, hence the floors.
                usage.cpu_s += max(now.cpu_s - before.cpu_s, now.own_cpu_s - before.own_cpu_s)
                usage.read += max(now.read - before.read, 0)
                usage.written += max(now.written - before.written, 0)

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
        if root.has_io:
            values["rank_read_bytes"] = float(usage.read)
            values["rank_write_bytes"] = float(usage.written)
        usage.since, usage.cpu_s = now, 0
        return Reading(local_device("rank", platform="host", rank=str(rank)), values)
