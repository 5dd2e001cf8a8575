"""The quotas, limits and pressure that a process is under: its cgroups', or else its host's.

Either version of cgroups may have a controller. Any file may be absent, and is then left out.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from stepring.devices._kernel_files import read_number, read_text

_ESCAPE = re.compile(r"\\([0-7]{3})")


class Place(NamedTuple):
    """Each is a cgroup's directory and then its ancestors', as far as they are mounted."""

    cpu: tuple[str, ...]
    memory: tuple[str, ...]
    unified: tuple[str, ...]


class _Mount(NamedTuple):
    root: str
    point: str


class Hierarchies:
    def __init__(self, proc: str) -> None:
        self._proc = proc
        self._mounts: dict[str, list[_Mount]] = {}  # by controller, and version 2's by ""
        for line in read_text(f"{proc}/self/mountinfo").splitlines():
            before, _, after = line.partition(" - ")
            if after.startswith(("cgroup ", "cgroup2 ")):
                mount = _Mount(*(_unescape(each) for each in before.split(" ")[3:5]))
                for name in [""] if after.startswith("cgroup2") else after.split()[-1].split(","):
                    self._mounts.setdefault(name, []).append(mount)

    def place_of(self, pid: int) -> Place | None:
        """None once it has ended."""
        if not (lines := read_text(f"{self._proc}/{pid}/cgroup").splitlines()):
            return Place((), (), ()) if os.path.exists(f"{self._proc}/{pid}") else None
        paths = {}
        for line in lines:
            names, _, path = line.partition(":")[2].partition(":")
            paths.update(dict.fromkeys(names.split(","), path))
        names_here = (name if name in paths else "" for name in ("cpu", "memory", ""))
        return Place(*(self._lineage(name, paths.get(name, "")) for name in names_here))

    def _lineage(self, controller: str, path: str) -> tuple[str, ...]:
        parts = [each for each in path.split("/") if each]
        for root, point in self._mounts.get(controller, ()) if path and ".." not in parts else ():
            above = [each for each in root.split("/") if each]
            if parts[: len(above)] == above:
                depths = range(len(parts), len(above) - 1, -1)
                return tuple("/".join([point, *parts[len(above) : depth]]) for depth in depths)
        return ()


class _Quota(NamedTuple):
    cores: float
    period_s: float


class Group:
    """What the processes in one place share. A rise is since the call before."""

    def __init__(self, place: Place, proc: str) -> None:
        self._place = place
        self._proc = proc
        self._totals: dict[object, float] = {}
        self._quotas: dict[str, _Quota] = {}
        self._limits: dict[str, float] = {}
        self._pressure: dict[str, str] = {}
        self._kills = ""
        self.survey()

    def survey(self) -> None:
        """Looks for what seldom changes."""
        place, proc = self._place, self._proc
        self._quotas = {each: quota for each in place.cpu if (quota := _quota(each))}
        limits = {
            each: read_number(f"{each}/memory.max") or read_number(f"{each}/memory.limit_in_bytes")
            for each in place.memory
        }
        self._limits = {each: limit for each, limit in limits.items() if limit and limit < 2**62}
        for kind in ("cpu", "memory", "io"):
            paths = [f"{each}/{kind}.pressure" for each in place.unified[:1]]
            if path := next(filter(read_text, [*paths, f"{proc}/pressure/{kind}"]), ""):
                self._pressure[f"rank_{kind}_pressure"] = path
        # The nearest that counts them: a cgroup may have no memory controller of its own.
        names = ("memory.events", "memory.oom_control")
        paths = [f"{each}/{name}" for each in place.memory for name in names] + [f"{proc}/vmstat"]
        self._kills = next((each for each in paths if "oom_kill " in read_text(each)), "")

    def throttling(self) -> dict[str, float]:
        """A cgroup counts only what its own quota did, so this is the most of any."""
        rises = []
        for path, quota in self._quotas.items():
            text = read_text(f"{path}/cpu.stat")
            periods = _field(text, "nr_throttled ")
            held_s = _field(text, "throttled_usec ", 1e-6) or _field(text, "throttled_time ", 1e-9)
            if periods is not None:
                # The kernel adds up the time of all CPUs, which can be many times the wall time.
                most_s = self._rise((path, "periods"), periods) * quota.period_s
                if most_s:  # perhaps because it has just been lowered
                    self._quotas[path] = _quota(path) or quota
                rises.append(min(self._rise(path, held_s or 0), most_s))
        return {"rank_cpu_throttled": max(rises)} if rises else {}

    def rises(self) -> dict[str, float]:
        totals = {
            name: (path, _field(read_text(path), "total=", 1e-6))
            for name, path in self._pressure.items()
        }
        totals["rank_oom_kills"] = self._kills, _field(read_text(self._kills), "oom_kill ")
        return {
            name: self._rise(path, total)
            for name, (path, total) in totals.items()
            if total is not None
        }

    def levels(self) -> dict[str, float]:
        levels = {}
        if self._quotas:
            levels["rank_cpu_quota"] = min(each.cores for each in self._quotas.values())
        if rooms := list(self._rooms()):
            free, limit = min(rooms)
            levels |= {"rank_memory_free": max(free, 0) / 1e9, "rank_memory_limit": limit / 1e9}
        return levels

    def _rooms(self) -> Iterator[tuple[float, float]]:
        """The bytes free under each limit, and the limit. Cached files give way, so are free."""
        text = read_text(f"{self._proc}/meminfo")
        free, total = _field(text, "MemAvailable:", 1024), _field(text, "MemTotal:", 1024)
        if free is not None and total:
            yield free, total
        for path, limit in self._limits.items():
            used, prefix = read_number(f"{path}/memory.current"), "\n"
            if used is None:
                used, prefix = read_number(f"{path}/memory.usage_in_bytes"), "\ntotal_"
            if used is not None:
                text = read_text(f"{path}/memory.stat")
                cached = (_field(text, f"{prefix}{age}_file ") for age in ("active", "inactive"))
                yield limit - used + sum(filter(None, cached)), limit

    def _rise(self, key: object, total: float) -> float:
        before, self._totals[key] = self._totals.get(key, total), total
        return max(total - before, 0)


def _quota(path: str) -> _Quota | None:
    words = read_text(f"{path}/cpu.max").split() or [
        read_text(f"{path}/cpu.cfs_{name}_us").strip() for name in ("quota", "period")
    ]
    if len(words) != 2 or not all(each.isdecimal() and int(each) for each in words):
        return None
    return _Quota(int(words[0]) / int(words[1]), int(words[1]) / 1e6)


def _field(text: str, label: str, scale: float = 1) -> float | None:
    words = text.partition(label)[2].split(None, 1)
    return int(words[0]) * scale if words and words[0].isdecimal() else None


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 8)), text)
