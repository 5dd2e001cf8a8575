"""A flusher's live metrics and findings: over OTLP, on a port, and in a file.

Each has its own thread and reads the journal, so none can hold up another, or the drain.
"""

import os
import sys
import threading
import time
from functools import partial
from typing import TYPE_CHECKING

from stepring._atomic import replace_file
from stepring._ids import stream_prefix
from stepring._periodic import PeriodicTask
from stepring._words import clause
from stepring.config import FlusherConfig, MetricsConfig
from stepring.flusher._warning_file import WarningFile
from stepring.live import INTERVAL_S, Follower, LiveFindings, RunSeries, format_points, rest_after
from stepring.otlp import FindingLog, SingleTrySender, encode_metrics

if TYPE_CHECKING:
    from stepring.flusher._metrics_port import MetricsPort

_TEXTFILE_INTERVAL_S = 5.0
_RETRY_S = 5.0
_SOON_S = 0.5
_STOP_GRACE_S = 0.25


class Publisher:
    def __init__(
        self, config: FlusherConfig, metrics: MetricsConfig, warnings: WarningFile, *, inline: bool
    ) -> None:
        prefix = stream_prefix(config.key)
        self.series = RunSeries(Follower(config.run_path, prefix=prefix, live=True))
        self._metrics = metrics
        self._pid = os.getpid()
        self._warnings = warnings
        self._lock = threading.RLock()
        self._stopped = False
        self._server: MetricsPort | None = None
        self._inline = inline
        self._sender: SingleTrySender | None = None
        self._log: FindingLog | None = None
        self._rounds: list[PeriodicTask] = []
        self._diagnosed = self._ending = False

        self._listen()
        if (textfile := metrics.textfile) is not None:
            self._try_directory(textfile)
        if self._may_load_numpy():
            self._load_rules()
        if metrics.port or textfile or metrics.rules:
            self._warnings.write()
        if metrics.port is not None and self._server is None:
            # The flusher of the attempt before may still have it.
            self._rounds.append(PeriodicTask("port", self._listen, 1.0))
        if textfile is not None:
            write = partial(self._write_textfile, textfile)
            self._rounds.append(PeriodicTask("textfile", write, _TEXTFILE_INTERVAL_S))
        if (destination := config.destinations.get("metrics")) is not None:
            self.series.metric_failures = 0
            self._sender = SingleTrySender("metrics", destination)
            send = partial(self._send, self._sender)
            self._rounds.append(PeriodicTask("metrics", send, metrics.interval))
        if metrics.announce:
            self._log = FindingLog(config.destinations["logs"])
        # What was over by now was for the flusher before this one to announce.
        self._findings = LiveFindings(
            self.series,
            since_ns=time.time_ns(),
            log=self._log,
            warn=partial(self._warnings.warn, "diagnosis"),
        )
        self._diagnosis = PeriodicTask("diagnosis", self._diagnose, INTERVAL_S)

    def wake(self, *, at_once: bool = False) -> None:
        for rounds in self._rounds:
            rounds.wake(at_once=at_once)

    def begin_last_round(self) -> None:
        if self._diagnosed:  # a job of under a second is not kept waiting for NumPy
            self._ending = True
            self._diagnosis.wake(at_once=True)
        self.wake(at_once=True)

    def wait(self, timeout: float) -> bool:
        """Whether each output has had its turn since it was last woken."""
        deadline = time.monotonic() + timeout
        # The diagnosis first, since it wakes the others.
        turns = [self._diagnosis, *self._rounds, *([self._log.rounds] if self._log else [])]
        return all(each.wait(max(deadline - time.monotonic(), 0)) for each in turns)

    def finish(self, timeout: float) -> None:
        """Publish once more, within `timeout`, and stop."""
        if os.getpid() == self._pid:  # a forked child has no threads, and shares the sockets
            self.begin_last_round()
            self.wait(timeout)
            self.stop()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
        for rounds in (self._diagnosis, *self._rounds):
            rounds.stop()
        if self._server is not None:
            self._server.stop()
        if self._sender is not None:
            self._sender.close()
        if self._log is not None:
            self._log.stop()
        self._findings.close(_STOP_GRACE_S)
        self.series.close(_STOP_GRACE_S)
        self._warnings.remove()

    def _load_rules(self) -> None:
        try:
            if self._metrics.rules is not None:
                from stepring.diagnosis import load_rules

                self.series.follower.rules = load_rules(self._metrics.rules)
        except Exception as error:
            self._warnings.warn(
                "rules", f"{clause(error)}. Live findings use the built-in rules alone."
            )

    def _may_load_numpy(self) -> bool:
        """Behind a trainer's back, that would fix its thread pools before it has set them."""
        return not self._inline or sys.modules.get("numpy") is not None

    def _diagnose(self) -> float | None:
        if not self._may_load_numpy():
            return None
        if not self._diagnosed and self.series.follower.rules is None:
            self._load_rules()
        self._diagnosed = True
        ending, self._ending = self._ending, False
        update = self._findings.update()
        if update.urgent or (ending and update.any_found):
            self.wake(at_once=True)
        return max(rest_after(update.cost_s), update.calm_s)

    def _listen(self) -> None:
        host, port = self._metrics.host, self._metrics.port
        with self._lock:
            if self._server is not None or self._stopped or port is None:
                return
            from stepring.flusher._metrics_port import MetricsPort  # http.server is slow to import

            try:
                self._server = MetricsPort(host, port, self.series)
            except (OSError, RuntimeError) as error:
                self._warnings.add(
                    "port",
                    f"cannot serve metrics on port {port} of {host} ({error}), and will keep"
                    " trying. Check metrics_host, and give each run on a node its own"
                    " metrics_port.",
                )

    def _try_directory(self, path: str) -> None:
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            replace_file(f"{path}.try", b"")
            os.unlink(f"{path}.try")
        except OSError as error:
            self._warnings.add("textfile", _cannot_write(path, error))

    def _write_textfile(self, path: str) -> float | None:
        try:
            if not (points := self.series.collect().points):
                return _SOON_S
            # The node exporter is another user.
            replace_file(path, format_points(points), mode=0o644)
        except Exception as error:
            self._warnings.warn("textfile", _cannot_write(path, error))
        return None

    def _send(self, sender: SingleTrySender) -> float | None:
        if remaining := sender.throttled_for():
            return remaining
        again = None
        try:
            collection = self.series.collect()
            if not collection.points:
                return _SOON_S
            if not sender.send(*encode_metrics(collection, time.time_ns())).rejected:
                return None
        except Exception:  # counted below; a collector's troubles are told by the other signals
            again = min(self._metrics.interval, _RETRY_S)
        self.series.metric_failures = (self.series.metric_failures or 0) + 1
        return again


def _cannot_write(path: str, error: Exception) -> str:
    what = f"cannot write metrics in {os.path.dirname(path)!r}"
    if isinstance(error, OSError):
        return f"{what} ({error.strerror}). Check that this user can write in metrics_textfile_dir."
    return f"{what}: {clause(error)}."
