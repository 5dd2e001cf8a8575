"""Reads the samples of a run's devices, for any stretch of its timeline."""

from __future__ import annotations

import os
import struct
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from stepring import _core
from stepring._ids import stream_prefix
from stepring.model import SECOND, Metric, gpus_of, is_link_error
from stepring.run._processes import Process, clock_of
from stepring.run._reader import reading_journal

Labels = dict[str, str]

_COARSEST_TIME_S = 1.1  # of a file system
_KINDS: dict[str, Literal["counter", "code"]] = {"counter": "counter", "code": "code"}


class Tally(NamedTuple):
    """One metric of one device over a stretch. See csrc/samples/fold.h."""

    samples: float
    sum: float
    last: float
    least: float
    most: float
    amount: float
    covered_s: float

    def then(self, later: Tally) -> Tally:
        return Tally(
            self.samples + later.samples,
            self.sum + later.sum,
            later.last if later.samples else self.last,
            min(self.least, later.least),
            max(self.most, later.most),
            self.amount + later.amount,
            self.covered_s + later.covered_s,
        )

    def level(self, kind: str) -> float | None:
        """A gauge's mean, a counter's rise a second, or a code's last value. None in a gap."""
        if kind == "code":
            return self.last if self.samples else None
        if kind != "counter" and self.samples:
            return self.sum / self.samples
        return self.amount / self.covered_s if self.covered_s else None


_TALLY = struct.Struct(f"{len(Tally._fields)}d")


class Folded(NamedTuple):
    kind: str  # gpu, link or rank
    labels: Labels
    hosts: set[str]  # whose flushers sampled it
    packed: dict[str, bytes]

    @property
    def key(self) -> object:
        return self.labels.get("gpu_uuid") or (self.kind, *self.labels.items())

    def tallies(self, name: str) -> list[Tally]:
        """One for each stretch, or none if the device does not have the metric."""
        return list(map(Tally._make, _TALLY.iter_unpack(self.packed.get(name, b""))))


class _Stream(NamedTuple):
    name: str
    native: _core.SampleStream
    about: dict[str, str]
    number: int  # in the order in which they were found


class _Listing:
    """Says when thousands of streams need not be listed again, as they would be for each host."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._stamp: tuple[int, int] | None = None
        self._since = self._asked = 0.0
        self._confirmed = False

    def is_current(self) -> bool:
        try:
            status = os.stat(self._path)
            stamp = status.st_ino, status.st_mtime_ns
        except OSError:
            stamp = None
        self._asked = time.monotonic()
        if stamp is None or stamp != self._stamp:
            self._stamp, self._since, self._confirmed = stamp, self._asked, False
        return self._confirmed

    def confirm(self) -> None:
        """All were found since the last question. Just after a change, another may not show."""
        self._confirmed = self._asked - self._since > _COARSEST_TIME_S


class Samples:
    """Of the flushers whose streams begin with `prefix`. For one thread at a time."""

    def __init__(self, run_path: str, prefix: str = "") -> None:
        self.metrics: dict[str, Metric] = {}
        self._path = os.path.join(run_path, "samples")
        self._prefix = prefix
        self._streams: dict[str, _Stream] = {}
        self._listed = _Listing(os.path.join(self._path, "journal"))
        self._by_host: dict[str, list[_Stream]] = defaultdict(list)
        self._by_flusher: dict[str, list[_Stream]] = defaultdict(list)
        self._intervals_ns: set[int] = set()
        self._gpus: dict[str, dict[object, Labels]] = defaultdict(dict)  # by host, as met so far
        self._window: tuple[object, list[Folded]] = (None, [])
        self._stretches: tuple[object, list[Folded], set[int]] = (None, [], set())

    def update(self) -> bool:
        """Take in what has been written since. False if the run has no samples."""
        self._find_streams()
        self._update(self._streams.values())
        return bool(self.metrics)

    @property
    def interval_ns(self) -> int:
        """Between the samples of the flusher that took them least often."""
        if not self._streams:
            self._find_streams()
        return max(self._intervals_ns, default=SECOND)

    def during(self, process: Process, start_ns: int, end_ns: int) -> dict[str, float]:
        """What a rank's GPUs, its host's links and its own process showed.

        A gauge's mean, a counter's rise, and a code's last value; `link_errors` sums the rises of
        the links' errors. Over several devices, gauges are averaged and rises are summed.
        """
        self._find_streams()
        if not (streams := self._beside(process)):
            return {}
        terms = [each.name for each in streams], process.shift_ns, start_ns, end_ns
        if self._window[0] != terms:  # a host's ranks are asked about one after another
            self._update(streams)
            self._window = terms, self._fold(streams, [process], [start_ns, end_ns], ())
        gpus = self.gpus_of(process)
        found: dict[str, list[float]] = defaultdict(list)
        for device in self._window[1]:
            if device.kind == "gpu" and device.labels.get("gpu_uuid") not in gpus:
                continue
            if device.kind == "rank" and device.labels.get("rank") != str(process.rank):
                continue
            for name in device.packed:
                (tally,), kind = device.tallies(name), self.metrics[name].kind
                if (level := tally.level(kind)) is not None:
                    found[name].append(tally.amount if kind == "counter" else level)
        figures = {name: _combine(self.metrics[name].kind, each) for name, each in found.items()}
        if errors := [rise for name, rise in figures.items() if is_link_error(name)]:
            figures["link_errors"] = sum(errors)
        return figures

    def of_rank(
        self, process: Process, edges: Sequence[int], names: Sequence[str]
    ) -> dict[str, list[Tally]]:
        """A rank's own readings, from each edge to the next. Those never sampled are left out."""
        device = self.of_host(process, edges, names).get(process.rank)
        return {name: device.tallies(name) for name in device.packed} if device else {}

    def of_host(
        self, process: Process, edges: Sequence[int], names: Sequence[str]
    ) -> dict[int, Folded]:
        """The same for each rank on its host."""
        self._find_streams()
        streams = self._beside(process)
        terms = [each.name for each in streams], process.shift_ns, [*edges], [*names]
        # A host's ranks are asked about one after another, but a running one has more to come.
        if self._stretches[0] != terms or process.rank in self._stretches[2]:
            self._update(streams)
            self._stretches = terms, self._fold(streams, [process], edges, names), set()
        self._stretches[2].add(process.rank)
        ranks = ((each.labels.get("rank", ""), each) for each in self._stretches[1])
        return {int(rank): each for rank, each in ranks if rank.isdecimal() and len(rank) < 19}

    def fold(
        self, processes: Sequence[Process], edges: Sequence[int], only: Sequence[str] = ()
    ) -> list[Folded]:
        """Each device's tallies from each edge to the next, on the timeline of `processes`."""
        return self._fold(list(self._streams.values()), processes, edges, only)

    def gpus_of(self, process: Process) -> list[str]:
        """The uuids of a rank's GPUs, among those that have been folded so far."""
        hosts = {each.about.get("host.name", "") for each in self._beside(process)}
        gpus = {key: labels for host in sorted(hosts) for key, labels in self._gpus[host].items()}
        return gpus_of(process.facts["about"], sorted(gpus.values(), key=device_order))

    def _beside(self, process: Process) -> list[_Stream]:
        # Its own flusher's, too, since OTEL_RESOURCE_ATTRIBUTES can rename a process's host.
        found = [
            *self._by_flusher.get(stream_prefix(process.stream), ()),
            *(() if process.host is None else self._by_host.get(process.host, ())),
        ]
        return [each for _, each in sorted({each.number: each for each in found}.items())]

    def _find_streams(self) -> None:
        if self._listed.is_current():
            return
        complete = True
        with reading_journal():
            for name in _core.list_streams(self._path):
                if name.startswith(self._prefix) and name not in self._streams:
                    complete &= self._add_stream(name)
        if complete:
            self._listed.confirm()

    def _add_stream(self, name: str) -> bool:
        """False if it is only just being made."""
        stream = _Stream(name, _core.SampleStream(self._path, name), {}, len(self._streams))
        self._update([stream])
        if not stream.about:
            return False
        self._streams[name] = stream
        self._by_flusher[stream_prefix(name)].append(stream)
        self._by_host[stream.about.get("host.name", "")].append(stream)
        if interval_ns := _nanoseconds(stream.about, ".interval_ns"):
            self._intervals_ns.add(interval_ns)
        return True

    def _update(self, streams: Iterable[_Stream]) -> None:
        for stream in streams:
            with reading_journal():
                stream.native.update()
            stream.about.update(stream.native.about())
            for name, (unit, kind) in stream.native.metrics().items():
                self.metrics.setdefault(name, Metric(unit, "", _KINDS.get(kind, "gauge")))

    def _fold(
        self,
        streams: list[_Stream],
        processes: Sequence[Process],
        edges: Sequence[int],
        only: Sequence[str],
    ) -> list[Folded]:
        by_clock = {process.clock: process for process in processes}
        placed = [(each.native, _shift(each.about, by_clock)) for each in streams]
        with reading_journal():
            devices = list(map(Folded._make, _core.fold_samples(placed, [*edges], [*only])))
        for device in devices:
            if device.kind == "gpu" and "gpu_uuid" in device.labels:
                for host in device.hosts:
                    self._gpus[host][device.key] = device.labels
        return sorted(devices, key=lambda device: device_order(device.labels))


def device_order(labels: Labels) -> list[str]:
    keys = ("hostname", "platform", "gpu_index", "device", "port", "rank")
    return [labels.get(key, "").rjust(64) for key in keys]  # so that 10 follows 9


def _shift(about: dict[str, str], by_clock: dict[str, Process]) -> int:
    """What puts a stream of samples on the timeline of the processes beside it."""
    if (process := by_clock.get(clock_of(about))) is None:
        return 0
    own, theirs = _clock_offset(about), _clock_offset(process.facts["about"])
    return process.shift_ns + (0 if own is None or theirs is None else theirs - own)


def _clock_offset(about: dict[str, str]) -> int | None:
    return _nanoseconds(about, "stepring.clock_offset_ns")


def _nanoseconds(about: dict[str, str], key: str) -> int | None:
    text = about.get(key, "")
    return int(text) if text.isdecimal() and len(text) < 20 and int(text) < 1 << 62 else None


def _combine(kind: str, values: list[float]) -> float:
    if kind == "code":
        return max(values)
    return sum(values) if kind == "counter" else sum(values) / len(values)
