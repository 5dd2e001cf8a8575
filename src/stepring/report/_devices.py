"""The report's figures of GPUs, links and hosts, and the energy that the job used and lost."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from stepring.goodput import Entry, Ledger
from stepring.model import ENERGY, POWER, SECOND, Metric
from stepring.model.report import Energy, Gpu, Link, RankUsage, Reading
from stepring.run import Folded, Labels, Process, Samples, Tally, device_order

_JOULES_IN_MJ = 1e6
_SETTLES_NS = 120 * SECOND  # for a shared file system to show a sample
_INTERVALS_TO_SETTLE = 15  # and for the next one, which ends the time that it stands for


class _Device(NamedTuple):
    kind: str
    labels: Labels
    tallies: dict[str, Tally]


_Devices = dict[object, _Device]


class _Stretch(NamedTuple):
    start_ns: int
    end_ns: int
    gpus: set[str]  # that the job held


class DeviceReport(NamedTuple):
    devices: tuple[Gpu, ...] = ()
    links: tuple[Link, ...] = ()
    rank_usage: tuple[RankUsage, ...] = ()
    energy: Energy | None = None


class DeviceFigures:
    """Follows a run: what has settled is not read again. For one thread at a time."""

    def __init__(self, samples: Samples) -> None:
        self.samples = samples
        self._settled: dict[tuple[int, Sequence[str]], tuple[int, _Devices]] = {}

    def report(self, ledger: Ledger, processes: list[Process]) -> DeviceReport:
        if not (entries := ledger.entries) or not self.samples.update():
            return DeviceReport()
        start_ns = entries[0].start_ns
        whole = self._between(processes, start_ns, start_ns + ledger.wall_ns)

        ranks: dict[str, set[int]] = defaultdict(set)
        held: list[set[str]] = []
        for entry in entries:
            held.append(set())
            for rank, process in entry.attempt.ranks.items():
                for key in self.samples.gpus_of(process):
                    ranks[key].add(rank)
                    held[-1].add(key)

        gpus, links, usage = [], [], []
        for kind, labels, tallies in sorted(whole.values(), key=lambda d: device_order(d.labels)):
            summed = {name: _sum_up(self.samples.metrics[name], t) for name, t in tallies.items()}
            if not (metrics := {name: each for name, each in sorted(summed.items()) if each}):
                continue
            platform, host, uuid = map(labels.get, ("platform", "hostname", "gpu_uuid"))
            if kind == "gpu":
                index, model = _number(labels, "gpu_index"), labels.get("gpu_model_name")
                own = tuple(sorted(ranks.get(uuid or "", ())))
                gpus.append(Gpu(platform, index, uuid, model, host, own, metrics))
            elif kind == "link":
                links.append(
                    Link(platform, labels.get("device"), labels.get("port"), host, metrics)
                )
            elif kind == "rank":
                usage.append(RankUsage(_number(labels, "rank"), host, metrics))
        usage.sort(key=lambda row: row.rank or 0)
        energy = self._energy(processes, entries, held, whole)
        return DeviceReport(tuple(gpus), tuple(links), tuple(usage), energy)

    def _energy(
        self, processes: list[Process], entries: list[Entry], held: list[set[str]], whole: _Devices
    ) -> Energy | None:
        gpus = set[str]().union(*held)
        used_j, covered_s = _joules(whole, gpus)
        if not covered_s:
            return None
        lives = (
            _Stretch(each.start_ns, each.start_ns + sum(each.time.values()), own)
            for each, own in zip(entries, held, strict=True)
        )
        recoveries = [each for each in _recoveries(entries, held) if each.end_ns > each.start_ns]
        losses = [
            _joules(self._between(processes, start_ns, end_ns, ENERGY + POWER), own)
            for start_ns, end_ns, own in recoveries
        ]
        lost_s = sum(seconds for _, seconds in losses)
        return Energy(
            gpus=len(gpus),
            used_j=used_j,
            sampled=_share(covered_s, lives),
            lost_j=sum(joules for joules, _ in losses) if lost_s or not recoveries else None,
            lost_sampled=_share(lost_s, recoveries),
        )

    def _between(
        self, processes: list[Process], start_ns: int, end_ns: int, only: Sequence[str] = ()
    ) -> _Devices:
        until_ns, devices = self._settled.get((start_ns, only), (start_ns, {}))
        if until_ns > end_ns:  # later events have shown that the stretch was shorter
            until_ns, devices = start_ns, {}
        settled_ns = end_ns - _SETTLES_NS - _INTERVALS_TO_SETTLE * self.samples.interval_ns
        if settled_ns > until_ns + _SETTLES_NS:
            more = self.samples.fold(processes, [until_ns, settled_ns], only)
            until_ns, devices = settled_ns, _joined(devices, more)
            self._settled[start_ns, only] = until_ns, devices
        return _joined(devices, self.samples.fold(processes, [until_ns, end_ns], only))


def _joined(earlier: _Devices, later: list[Folded]) -> _Devices:
    devices = dict(earlier)
    for each in later:
        tallies = dict(earlier[each.key].tallies) if each.key in earlier else {}
        for name in each.packed:
            (tally,) = each.tallies(name)
            tallies[name] = tallies[name].then(tally) if name in tallies else tally
        devices[each.key] = _Device(each.kind, each.labels, tallies)
    return devices


def _number(labels: Labels, key: str) -> int | None:
    text = labels.get(key, "")
    return int(text) if text.isdecimal() and len(text) < 19 else None


def _sum_up(metric: Metric, tally: Tally) -> Reading | None:
    level = tally.level(metric.kind)
    if level is None or tally.least > tally.most:
        return None
    if metric.kind == "code":
        return Reading(metric.unit, None, tally.least, tally.most, last=level)
    total = tally.amount if metric.kind == "counter" else None
    return Reading(metric.unit, level, tally.least, tally.most, total=total)


def _recoveries(entries: list[Entry], held: list[set[str]]) -> Iterator[_Stretch]:
    """The time on the faults' bills."""
    for index, entry in enumerate(entries):
        if (fault := entry.attempt.fault) is None:
            continue
        time = entry.time
        at_ns = min(max(fault.time_ns, entry.start_ns), entry.start_ns + sum(time.values()))
        yield _Stretch(at_ns - time["detection"], at_ns + time["downtime"], held[index])
        for later in entries[index + 1 : index + 2]:
            end_ns = later.start_ns + later.time["restart"] + later.time["reprocessing"]
            yield _Stretch(later.start_ns, end_ns, held[index + 1])


def _joules(devices: _Devices, gpus: set[str]) -> tuple[float, float]:
    """The energy of these GPUs, and the GPU-seconds that it is of."""
    joules = seconds = 0.0
    for uuid in sorted(gpus & devices.keys()):
        tallies = devices[uuid].tallies
        ways = [(tallies[name], _JOULES_IN_MJ) for name in ENERGY if name in tallies]
        ways += [(tallies[name], 1.0) for name in POWER if name in tallies]
        # The counter is the more exact, unless it was there for much less of the time.
        longest_s = max((tally.covered_s for tally, _ in ways), default=0.0)
        for tally, scale in ways:
            if tally.covered_s >= 0.9 * longest_s:
                joules += tally.amount * scale
                seconds += tally.covered_s
                break
    return joules, seconds


def _share(covered_s: float, stretches: Iterable[_Stretch]) -> float | None:
    whole_s = sum((end - start) / SECOND * len(gpus) for start, end, gpus in stretches)
    return min(round(covered_s / whole_s, 6), 1.0) if whole_s else None
