"""Writes a flusher's samples as csrc/samples/stream.h describes, and keeps the latest."""

import contextlib
import errno
import fcntl
import math
import os
import socket
import threading
import time
from collections.abc import Mapping

from stepring import _core
from stepring._ids import clock_attributes, digest, new_stream_name
from stepring.devices._source import Device, Reading
from stepring.model import DEFINITION, Metric, describe, samples_path

_VALUES_IN_AN_EVENT = 48  # with the labels, within an event's 64 attributes
_GAPS_OF_A_RANK = 6  # as kGapsOfARank
_MOST_SERIES = 16_384
_REDEFINE_NS = 600 * 10**9  # max_journal_mb may remove a metric's first definition
_RETRY_NS = 10 * 10**9


# A device, its metric, the value, its source and the monotonic time. Made too often to be named.
_Latest = tuple[Device, Metric, float, int, int]


class SampleStore:
    """For any thread."""

    def __init__(self, run_path: str, key: str, interval: float, max_bytes: int) -> None:
        self._run_path = run_path
        self._path = samples_path(run_path)
        self._stream = new_stream_name(key)
        self._max_bytes = max_bytes
        self._gap_ns = round((2 * interval + 3) * 1e9)
        self._about = clock_attributes()
        self._about["host.name"] = socket.gethostname()
        self._about[".interval_ns"] = str(round(interval * 1e9))
        self._about[".longest_gap_ns"] = str(self._gap_ns)
        self._offset_ns = int(self._about["stepring.clock_offset_ns"])
        self._lock = threading.Lock()
        self._appender: _core.Appender | None = None
        self._retry_ns = 0
        self._defined: dict[str, int] = {}
        self._latest: dict[tuple[str, str], _Latest] = {}
        self._keys: dict[Device, str] = {}
        self._claims: int | None = None  # a descriptor, open for the helper's life

    def add(
        self,
        source: int,
        readings: list[Reading],
        units: Mapping[str, Metric],
        pids: Mapping[str, int],
    ) -> None:
        """Of two sources that give one series, that with the lower number counts while it lasts.

        `pids` are by rank. Raises OSError if the samples could not be written.
        """
        now_ns = time.monotonic_ns()
        with self._lock:
            kept = [(each.device, self._keep(source, each, units, now_ns)) for each in readings]
            if not any(values for _, values in kept) or now_ns < self._retry_ns:
                return
            try:
                if (appender := self._open()) is None:
                    return
                for device, values in kept:
                    # A rank's counters start again with its process.
                    track = pids.get(dict(device.labels).get("rank", ""), 0) << 32 | source
                    self._write(appender, now_ns, device, values, units, track)
                appender.commit()
            except OSError:
                self._appender, self._retry_ns = None, now_ns + _RETRY_NS
                raise

    def fresh(self) -> list[tuple[str, Metric, dict[str, str], float]]:
        """The latest value of each series, unless it is stale or another flusher gives it."""
        now_ns = time.monotonic_ns()
        latest = [item for item in self._latest.copy().items() if self._is_fresh(item[1], now_ns)]
        own = set(filter(self._claim, {device for (device, _), _ in latest}))
        return [
            (name, metric, dict(device.labels), value)
            for (key, name), (device, metric, value, _, _) in latest
            if key in own
        ]

    def _is_fresh(self, latest: _Latest, now_ns: int) -> bool:
        device, *_, time_ns = latest
        gaps = _GAPS_OF_A_RANK if device.kind == "rank" else 1
        return now_ns - time_ns <= gaps * self._gap_ns

    def _keep(
        self, source: int, reading: Reading, units: Mapping[str, Metric], now_ns: int
    ) -> list[tuple[str, float]]:
        device = reading.device
        if (key := self._keys.get(device)) is None:
            key = dict(device.labels).get("gpu_uuid") or repr(device)
            if len(self._keys) < _MOST_SERIES:
                self._keys[device] = key
        kept = []
        for name, value in reading.values.items():
            before = self._latest.get((key, name))
            if before is None:
                if len(self._latest) >= _MOST_SERIES:
                    raise ValueError(f"there are over {_MOST_SERIES:,} series on this node")
            elif before[3] < source and self._is_fresh(before, now_ns):
                continue
            if math.isfinite(value):
                metric = before[1] if before else units.get(name) or describe(name)
                self._latest[key, name] = device, metric, value, source, now_ns
                # A whole number takes a few bytes, and a float eight.
                kept.append((name, int(value) if value % 1 == 0 and abs(value) < 2**53 else value))
        return kept

    def _open(self) -> _core.Appender | None:
        """None while the run is deleted, or may be in the middle of that."""
        if self._appender is not None:
            if not os.path.isdir(os.path.join(self._path, "journal", self._stream)):
                self._appender, self._retry_ns = None, time.monotonic_ns() + _RETRY_NS
        elif os.path.isdir(os.path.join(self._run_path, "journal")):
            self._defined.clear()
            self._appender = _core.Appender(self._path, self._stream, self._about, self._max_bytes)
        return self._appender

    def _write(
        self,
        appender: _core.Appender,
        now_ns: int,
        device: Device,
        values: list[tuple[str, float]],
        units: Mapping[str, Metric],
        track: int,
    ) -> None:
        time_ns = max(now_ns + self._offset_ns, appender.latest_ns)
        for name, _ in values:
            if now_ns >= self._defined.get(name, 0):
                self._defined[name] = now_ns + _REDEFINE_NS
                unit, _, kind = units.get(name) or describe(name)
                appender.add(time_ns, DEFINITION, None, {"name": name, "unit": unit, "kind": kind})
        for first in range(0, len(values), _VALUES_IN_AN_EVENT):
            fields = [*device.labels, *values[first : first + _VALUES_IN_AN_EVENT]]
            appender.add(time_ns, device.kind, None, dict(fields), track, sample=True)

    def _claim(self, device: str) -> bool:
        """A run's flushers on one node share out its devices by locks, which end with them."""
        try:
            if self._claims is None:
                name = digest(self._about["stepring.clock"])[:16]
                with contextlib.suppress(FileExistsError):
                    os.mkdir(self._path)
                path = os.path.join(self._path, f"{name}.lock")
                self._claims = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            fcntl.lockf(self._claims, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(digest(device)[:7], 16))
        except OSError as error:  # a file system with no locks must not hide every device
            return self._claims is None or error.errno not in (errno.EAGAIN, errno.EACCES)
        return True
