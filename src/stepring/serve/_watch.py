"""Diagnoses each run in the server's directory, for as long as it is being written."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from stepring import _core
from stepring._periodic import PeriodicTask
from stepring._warn import warn_once
from stepring.live import INTERVAL_S, LiveFindings, RunSeries, Update, rest_after
from stepring.model import SECOND
from stepring.run import written_ns
from stepring.serve._printer import FindingPrinter
from stepring.serve._scrape import Scrape

if TYPE_CHECKING:
    from stepring.diagnosis import Fact, RuleSet
    from stepring.serve._forward import Forwarder
    from stepring.steps import Window

_RECENT_NS = 3600 * SECOND  # a run that was written this lately may be in a hang
_SWEEP_S = 0.01  # of each pass, for looking at runs that rest
_STOP_GRACE_S = 2.0


@dataclass(eq=False)
class _Run:
    series: RunSeries
    findings: LiveFindings
    awake: bool
    listed_ns: int  # when a process last began in it
    written_ns: int
    due: float = 0.0


class Watch:
    """Each listener gets a run's name, a window (None for a hang) and its facts.

    They are called on the watch's thread, so they must not block.
    """

    def __init__(self, directory: str, rules: RuleSet | None) -> None:
        self.listeners: list[Callable[[str, Window | None, list[Fact]], None]] = []
        self.scrape = Scrape(directory, rules)
        self._forwarder: Forwarder | None = None
        self._printer: FindingPrinter | None = None
        self._runs: dict[str, _Run] = {}
        self._turns: deque[str] = deque()
        self._lock = threading.Lock()
        self._stopping = False
        self._started_ns = time.time_ns()
        self._found_at_start: set[str] = set()
        with contextlib.suppress(OSError):  # the server makes the directory, or says why not
            self._found_at_start = set(self.scrape.runs())

    @contextlib.contextmanager
    def watching(
        self, printer: FindingPrinter | None, forwarder: Forwarder | None
    ) -> Iterator[None]:
        """Diagnose, on another thread, until the block ends."""
        self._printer, self._forwarder = printer, forwarder
        task = PeriodicTask("watch", self.look, INTERVAL_S)
        try:
            yield
        finally:
            self._stopping = True
            task.stop()
            if self._lock.acquire(timeout=_STOP_GRACE_S):  # see `SignalExporter.close`
                self._lock.release()

    def look(self) -> None:
        """One pass: diagnose each run that is awake and has had its rest."""
        with self._lock:
            try:
                self._list()
                self._sweep()
                awake = [run for run in self._runs.values() if run.awake]
                for run in awake:
                    if time.monotonic() >= run.due and not self._stopping:
                        # They share one allowance, and a large job does not slow a small one.
                        rest = rest_after(self._diagnose(run).cost_s * len(awake))
                        run.due = time.monotonic() + rest - INTERVAL_S
            except Exception as error:
                warn_once("serve: watch", f"cannot look for findings, and will try again: {error}")

    def _list(self) -> None:
        present = self.scrape.runs()
        self._found_at_start &= present.keys()
        runs = {}
        for path, series in present.items():
            run = self._runs.get(path)
            if run is None or run.series is not series:
                run = self._admit(series)
            if not run.awake and (listed_ns := _listed_ns(path)) != run.listed_ns:
                run.awake, run.listed_ns = True, listed_ns
            runs[path] = run
        self._runs = runs

    def _admit(self, series: RunSeries) -> _Run:
        path, old = series.follower.path, series.follower.path in self._found_at_start

        def pass_on(window: Window | None, facts: list[Fact]) -> None:
            self._tell_listeners(findings.origin.run if findings.origin else path, window, facts)

        findings = LiveFindings(
            series,
            since_ns=self._started_ns if old else 0,
            log=self._forwarder.log if self._forwarder else None,
            warn=partial(_warn, path),
            on_window=pass_on,
        )
        recently_ns = self._started_ns - _RECENT_NS
        listed_ns = _listed_ns(path)
        return _Run(series, findings, not old or listed_ns > recently_ns, listed_ns, recently_ns)

    def _sweep(self) -> None:
        """Wake those that have been written to. Each takes a look at every process's files."""
        if not self._turns:
            self._turns += sorted(self._runs, key=lambda path: -self._runs[path].listed_ns)
        deadline = time.monotonic() + _SWEEP_S
        while self._turns and time.monotonic() < deadline:
            run = self._runs.get(self._turns.popleft())
            if run is not None and not run.awake:
                run.awake = _written_ns(run.series.follower.path) > run.written_ns

    def _diagnose(self, run: _Run) -> Update:
        update = run.findings.update()
        if (origin := run.findings.origin) is not None:
            if self._forwarder is not None:
                self._forwarder.add(origin, run.series.finding_points, urgent=update.urgent)
            if self._printer is not None:
                self._printer.show(origin, update.changes)
        if update.over:
            # It rests once a whole pass has come after the last write.
            before, run.written_ns = run.written_ns, _written_ns(run.series.follower.path)
            run.awake, run.listed_ns = (
                run.written_ns != before,
                _listed_ns(run.series.follower.path),
            )
        return update

    def _tell_listeners(self, name: str, window: Window | None, facts: list[Fact]) -> None:
        for listener in self.listeners:
            try:
                listener(name, window, facts)
            except Exception as error:
                warn_once("serve: listener", f"cannot pass on the facts of {name}: {error!r}")


def _warn(path: str, problem: str) -> None:
    warn_once(f"serve: diagnosis of {path}", f"{path}: {problem}")


def _listed_ns(path: str) -> int:
    try:
        return os.stat(f"{path}/journal").st_mtime_ns
    except OSError:  # it has just been deleted
        return 0


def _written_ns(path: str) -> int:
    with contextlib.suppress(OSError):
        return max([_listed_ns(path), *(written_ns(path, s) for s in _core.list_streams(path))])
    return 0
