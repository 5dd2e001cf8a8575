"""What the host gives each rank: a CPU for its training thread, and room in its cgroups."""

import contextlib
import os
import time
from collections.abc import Callable

from stepring.devices._cgroups import Group, Hierarchies, Place
from stepring.devices._kernel_files import read_number, read_start, stat_fields
from stepring.devices._source import Rank, Reading, Source, rank_device

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_YOUNG_S = 60.0  # a rank is read often for this long, so that a short job has enough samples
_OFTEN_S = 0.25
_THREADS_A_SECOND = 8  # with more ranks it is read less often, so that the cost stays the same
_SURVEY_S = 10.0
_MOURNED_S = 5.0  # a rank's cgroup is read for this long after it, to show what killed it


class _Thread:
    """Its files are kept open, so they are never a stranger's that has taken over its id."""

    def __init__(self, path: str, *, delays: bool) -> None:
        self._delays = delays
        self._files = {"stat": os.open(f"{path}/stat", os.O_RDONLY)}
        with contextlib.suppress(OSError):
            self._files["schedstat"] = os.open(f"{path}/schedstat", os.O_RDONLY)
        self._before: dict[str, float] = {}

    def rises(self, seconds: float) -> dict[str, float] | None:
        """None once it has ended."""
        try:
            stat = stat_fields(os.pread(self._files["stat"], 1024, 0))
            totals = {"rank_io_wait": int(stat[42]) / _TICKS_A_SECOND} if self._delays else {}
            if "schedstat" in self._files:
                run, wait, _ = os.pread(self._files["schedstat"], 128, 0).split()
                if run != b"0":  # as it stays in a kernel that does not count
                    totals["rank_cpu_run"] = int(run) / 1e9
                    totals["rank_cpu_wait"] = int(wait) / 1e9
            if stat[3] in b"ZX":
                return None
        except (OSError, ValueError, IndexError):
            return None
        before, self._before = self._before, totals
        rises = {name: total - before.get(name, total) for name, total in totals.items()}
        # One look stands for the whole interval, but for the part known to be otherwise spent.
        asleep_s = seconds - rises.get("rank_cpu_run", 0) - rises.get("rank_cpu_wait", 0)
        rises["rank_storage_wait"] = max(asleep_s, 0) if stat[3] == b"D" else 0
        return rises

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])


class _Watched:
    def __init__(self, rank: Rank, now: float, totals: dict[str, float]) -> None:
        self.pid = rank.pid
        self.device = rank_device(rank.rank)
        self.since = self.seen = now
        self.totals = totals
        self.threads: list[tuple[int, _Thread]] = []  # the first that lives is the one that trains
        self.place: Place | None = None
        self.cores = 0

    def thread_rises(self, now: float) -> dict[str, float]:
        while self.threads:
            if (rises := self.threads[0][1].rises(now - self.seen)) is not None:
                self.seen = now
                return rises
            self.threads.pop(0)[1].close()
        return {}

    def close(self) -> None:
        while self.threads:
            self.threads.pop()[1].close()


class Host(Source):
    """Its counters go on across a rank's restarts, so that a kill just before one is not lost."""

    outlives_ranks = True

    def __init__(
        self, ranks: Callable[[], list[Rank]], interval: float, proc: str = "/proc"
    ) -> None:
        self._ranks = ranks
        self._interval = interval
        self._proc = proc
        self._hierarchies = Hierarchies(proc)
        self._watched: dict[int, _Watched] = {}
        self._groups: dict[Place, Group] = {}
        self._survey_due = self._all_due = 0.0

    def read(self) -> list[Reading]:
        now = time.monotonic()
        self._welcome(now)
        if now >= self._survey_due:
            self._survey(now)
        own = {rank: each.thread_rises(now) for rank, each in self._watched.items()}
        shared = {place: group.throttling() for place, group in self._groups.items()}
        levels: dict[Place, dict[str, float]] = {}
        if now >= self._all_due or not all(own.values()):
            self._all_due = now + self._interval - min(_OFTEN_S, self._interval) / 2
            for place, group in self._groups.items():
                shared[place] |= group.rises()
                levels[place] = group.levels()
        readings = []
        for rank, each in self._watched.items():
            if each.place is None or now - each.seen > _MOURNED_S + 2 * self._interval:
                continue
            values, totals = {}, each.totals
            for name, rise in (own[rank] | shared[each.place]).items():
                values[name] = totals[name] = totals.get(name, 0) + rise
            if levels:
                values |= levels[each.place]
                if each.cores:
                    values["rank_cpu_cores"] = each.cores
            readings.append(Reading(each.device, values))
        young = any(now - each.since < _YOUNG_S for each in self._watched.values())
        often_s = max(_OFTEN_S, self._interval / 4, len(self._watched) / _THREADS_A_SECOND)
        self.sooner = often_s if young else None
        return readings

    def read_all(self) -> list[Reading]:
        self._all_due = 0.0
        return self.read()

    def close(self) -> None:
        for each in self._watched.values():
            each.close()

    def _welcome(self, now: float) -> None:
        ranks = self._ranks()
        for rank in ranks:
            former = self._watched.get(rank.rank)
            if former is not None:
                if former.pid == rank.pid:
                    continue
                former.close()
            each = self._watched[rank.rank] = _Watched(rank, now, former.totals if former else {})
            delays = read_number(f"{self._proc}/sys/kernel/task_delayacct") == 1
            named = rank.about.get("process.thread.id", "")
            for thread in [int(named), rank.pid] if named.isdecimal() else [rank.pid]:
                with contextlib.suppress(OSError):
                    path = f"{self._proc}/{rank.pid}/task/{thread}"
                    each.threads.append((thread, _Thread(path, delays=delays)))
            self._survey_due = self._all_due = 0.0
        if len(ranks) < len(self._watched):
            for number in self._watched.keys() - {rank.rank for rank in ranks}:
                self._watched[number].close()  # it may live on, and record no more
                if now - self._watched[number].seen > _MOURNED_S + 2 * self._interval:
                    del self._watched[number]

    def _survey(self, now: float) -> None:
        self._survey_due = now + _SURVEY_S
        for each in self._watched.values():
            with contextlib.suppress(OSError, IndexError):
                each.cores = len(os.sched_getaffinity(each.threads[0][0]))
                # A dying process is already shown in the root of each version 1 hierarchy.
                place = self._hierarchies.place_of(each.pid)
                each.place = place if place and _has_memory(self._proc, each.pid) else each.place
        places = {each.place for each in self._watched.values() if each.place is not None}
        for place in places & self._groups.keys():
            self._groups[place].survey()
        self._groups = {each: self._groups.get(each) or Group(each, self._proc) for each in places}


def _has_memory(proc: str, pid: int) -> bool:
    return not read_start(f"{proc}/{pid}/statm").startswith(b"0 ")
