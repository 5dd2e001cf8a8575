"""Diagnoses a run as it grows, and turns what is found into changes and metrics."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

from stepring._words import clause
from stepring.live._changes import ChangeFilter
from stepring.live._finding_series import FindingSeries, parallelism_points
from stepring.live._loss_series import Seen
from stepring.live._series import RunSeries
from stepring.model import SECOND, Point
from stepring.model.report import HANG, Finding, FindingChange, Origin
from stepring.run import RunError, Use

if TYPE_CHECKING:  # these load NumPy
    from stepring.diagnosis import Fact, Observer
    from stepring.steps import Window

INTERVAL_S = 1.0

_SHARE_OF_A_CORE = 0.05
_LONGEST_REST_S = 30.0  # resting longer would not make the new events any fewer
_REST_AFTER_FAILURE_S = 5.0  # and twice as long after each further one
_MOST_DOUBLINGS = 6
_HANG_LAG_NS = 15 * SECOND  # the end of a hang that lasts is dated less than this ago
_ABANDONED_NS = 24 * 3600 * SECOND


def rest_after(cost_s: float) -> float:
    """How long to leave the core alone after a round that took this much of it."""
    return min(max(cost_s / _SHARE_OF_A_CORE - cost_s, INTERVAL_S), _LONGEST_REST_S)


class Log(Protocol):
    @property
    def unsent(self) -> Mapping[str, int]: ...  # by run
    def add(self, origin: Origin, changes: list[FindingChange]) -> None: ...


class Update(NamedTuple):
    changes: list[FindingChange]
    cost_s: float = 0.0
    any_found: bool = False
    over: bool = False  # nothing will change unless more is written
    calm_s: float = 0.0  # every rank is moving, so no hang can be due sooner

    @property
    def urgent(self) -> bool:
        return any(each.finding.ongoing or each.change == "ended" for each in self.changes)


class LiveFindings:
    """`update` is for one thread, and `close` for any.

    What was over by `since_ns` is neither told nor passed to `on_window`.
    """

    def __init__(
        self,
        series: RunSeries,
        *,
        since_ns: int,
        log: Log | None,
        warn: Callable[[str], None],
        on_window: Observer | None = None,
    ) -> None:
        self.origin: Origin | None = None
        self._series = series
        self._follower = series.follower
        self._log = log
        self._warn = warn
        self._on_window = on_window
        self._started_ns = since_ns  # by this host's clock
        self._since_ns = 0  # the same, on the run's timeline
        self._passed = (0, 0)  # the attempt and index of the latest window that was passed on
        self._filter = ChangeFilter()
        self._kinds = FindingSeries()
        self._points: list[Point] = []
        self._anchor = ""  # a stream of the use that is being diagnosed
        self._window = (0, 0)  # the latest one's attempt and first step
        self._failures = self._failures_in_a_row = 0
        self._resume_at = self._began = 0.0
        self._lock = threading.Lock()
        self._closed = False

    def update(self) -> Update:
        """Never raises."""
        with self._lock:
            if self._closed or time.monotonic() < self._resume_at:
                return Update([])
            self._began = time.thread_time()
            try:
                update = self._update()
                self._failures_in_a_row = 0
            except Exception as error:
                self._fail(error)
                update = Update([])
            self._publish()
            return update._replace(cost_s=time.thread_time() - self._began)

    def close(self, timeout: float) -> None:
        """Let a round that is under way end: see `SignalExporter.close`."""
        self._closed = True
        if self._lock.acquire(timeout=timeout):
            self._lock.release()

    def _update(self) -> Update:
        use = self._follower.read().use
        if not use.attempts:
            return Update([], over=True)
        self.origin = origin = self._origin(use)
        latest = use.attempts[-1]
        self._since_ns = self._started_ns + latest.lead.shift_ns - latest.lead.lag_ns
        # To a server, a job that hangs is only silent.
        recent = time.time_ns() - latest.last_ns < _ABANDONED_NS
        over = not (latest.running or (latest.state == "unknown" and recent))

        changes = []
        if self._anchor and all(each.stream != self._anchor for each in use.processes):
            # The name is another job's now, and ids may come again.
            changes += self._filter.changes([], 0)
            self._anchor, self._window, self._passed = "", (0, 0), (0, 0)
        self._anchor = self._anchor or use.attempts[0].lead.stream
        began = time.thread_time()
        self._follower.prepare()
        self._began += time.thread_time() - began  # loading is no reason to back off
        diagnosed = self._follower.diagnose(use, self._hear)
        findings = [replace(f, ongoing=False) if over else f for f in diagnosed.findings]
        changes += self._filter.changes(findings, self._since_ns)

        self._series.seen = Seen(use.attempts, findings, diagnosed.claims, origin.partial)
        current = {each.id for each in findings if not over and self._holds(each, use)}
        self._points = list(self._kinds.points(findings, current))
        # A node's own ranks are no layout of the job's.
        self._points += parallelism_points(None if origin.partial else diagnosed.parallelism)
        if changes and self._log is not None:
            self._log.add(origin, changes)
        found = bool(findings or diagnosed.claims)
        return Update(changes, any_found=found, over=over, calm_s=diagnosed.calm_s)

    def _origin(self, use: Use) -> Origin:
        ranks = use.attempts[-1].ranks
        resource = self._series.resource(use.processes)
        if not self._follower.prefix:
            for key in ("host.name", "slurm.node"):  # which name only one of the job's nodes
                resource.pop(key, None)
            return Origin(resource, "serve", False)
        known = use.attempts[-1].lead.world_size or max(ranks) + 1
        return Origin(resource, str(min(ranks)), len(ranks) < known)

    def _hear(self, window: Window | None, facts: list[Fact]) -> None:
        if window is not None:
            self._window = window.table.attempt, int(window.table.steps[0])
            place = window.table.attempt, window.table.index
            if place <= self._passed or window.table.end_ns[-1] <= self._since_ns:
                return
            self._passed = place
        elif all(fact.subject.end_ns < self._since_ns - _HANG_LAG_NS for fact in facts):
            return  # an earlier attempt's
        if self._on_window is not None:
            self._on_window(window, facts)

    def _holds(self, finding: Finding, use: Use) -> bool:
        """A hang while it lasts; any other if it showed in the present attempt's latest window."""
        if finding.ongoing or finding.type == HANG:
            return finding.ongoing
        last = finding.attempt, max((high for _, high in finding.steps), default=-1)
        return finding.attempt == len(use.attempts) and last >= self._window

    def _fail(self, error: Exception) -> None:
        rest = _REST_AFTER_FAILURE_S * 2 ** min(self._failures_in_a_row, _MOST_DOUBLINGS)
        self._resume_at = time.monotonic() + rest
        self._failures += 1
        self._failures_in_a_row += 1
        cause = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"
        self._warn(f"the live diagnosis failed ({clause(cause)}), and will be tried again.")

    def _publish(self) -> None:
        if (origin := self.origin) is None:
            return
        points = [*self._points, Point("stepring_diagnosis_failures_total", {}, self._failures)]
        if self._log is not None:
            points.append(Point("stepring_unsent_findings_total", {}, self._log.unsent[origin.run]))
        whose = {"observer": origin.observer, "job_name": origin.run}
        self._series.finding_points = [p._replace(labels=p.labels | whose) for p in points]
