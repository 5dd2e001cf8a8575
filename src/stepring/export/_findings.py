"""Diagnoses a run as it grows, and turns what is found into news and metrics."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from stepring._words import clause
from stepring.analysis._attempts import Use
from stepring.analysis._catalog import SHORTEST_HANG_S
from stepring.analysis._follower import RunError
from stepring.analysis._processes import SECOND
from stepring.export._finding_log import FindingLog, Origin
from stepring.export._finding_series import FindingSeries
from stepring.export._news import Finding, News, Newsdesk
from stepring.export._series import Point, RunSeries

if TYPE_CHECKING:  # these load NumPy
    from stepring.analysis._diagnosis import Diagnosed, Diagnosis
    from stepring.analysis._facts import Fact
    from stepring.analysis._measures import Measured
    from stepring.analysis._rules import RuleSet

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


class Update(NamedTuple):
    news: list[News]
    cost_s: float = 0.0
    any_found: bool = False
    over: bool = False  # nothing will change unless more is written
    calm_s: float = 0.0  # every rank is moving, so no hang can be due sooner

    @property
    def urgent(self) -> bool:
        return any(each.finding["ongoing"] or each.change == "ended" for each in self.news)


class LiveFindings:
    """`update` is for one thread, and `close` for any.

    What was over by `since_ns` is neither news nor passed to `on_window`. With no `rules`, the
    built-in ones apply.
    """

    def __init__(
        self,
        series: RunSeries,
        rules: RuleSet | None,
        *,
        whole_job: bool,
        since_ns: int,
        log: FindingLog | None,
        complain: Callable[[str], None],
        on_window: Callable[[Measured | None, list[Fact]], None] | None = None,
    ) -> None:
        self.origin: Origin | None = None
        self._series = series
        self._rules = rules
        self._whole_job = whole_job
        self._log = log
        self._complain = complain
        self._on_window = on_window
        self._started_ns = since_ns  # by this host's clock
        self._since_ns = 0  # the same, on the run's timeline
        self._passed = (0, 0)  # the attempt and index of the latest window that was passed on
        self._desk = Newsdesk()
        self._board = FindingSeries()
        self._points: list[Point] = []
        self._diagnosis: Diagnosis | None = None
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
        """Let a round that is under way end: see `Pump.close`."""
        self._closed = True
        if self._lock.acquire(timeout=timeout):
            self._diagnosis = None
            self._lock.release()

    def _update(self) -> Update:
        use = self._series.own_use()
        if not use.attempts:
            return Update([], over=True)
        self.origin = origin = self._origin(use)
        latest = use.attempts[-1]
        self._since_ns = self._started_ns + latest.lead.shift_ns - latest.lead.lag_ns
        # To a server, a job that hangs is only silent.
        recent = time.time_ns() - latest.last_ns < _ABANDONED_NS
        over = not (latest.running or (latest.state == "unknown" and recent))

        news = []
        if self._anchor and all(each.stream != self._anchor for each in use.processes):
            news += self._desk.sift([], 0)  # the name is another job's now, and ids may come again
            self._diagnosis, self._anchor, self._window, self._passed = None, "", (0, 0), (0, 0)
        self._anchor = self._anchor or use.attempts[0].lead.stream
        findings, _, activity = self._diagnose(use)
        if over:
            findings = [finding | {"ongoing": False} for finding in findings]
        news += self._desk.sift(findings, self._since_ns)

        current = {each["id"] for each in findings if not over and self._holds(each, use)}
        self._points = list(self._board.points(findings, current))
        if news and self._log is not None:
            self._log.add(origin, news)
        ages = [rank["phase_age_s"] for rank in activity.values()]
        calm_s = SHORTEST_HANG_S - max(ages) if ages and None not in ages else 0.0
        return Update(news, any_found=bool(findings), over=over, calm_s=calm_s)

    def _origin(self, use: Use) -> Origin:
        ranks = use.attempts[-1].ranks
        resource = self._series.resource(use.processes)
        if self._whole_job:
            for key in ("host.name", "slurm.node"):  # which name only one of the job's nodes
                resource.pop(key, None)
            return Origin(resource, "serve", False)
        size = ranks[min(ranks)].facts["about"].get("stepring.world_size", "")
        known = int(size) if size.isascii() and size.isdigit() else max(ranks) + 1
        return Origin(resource, str(min(ranks)), len(ranks) < known)

    def _diagnose(self, use: Use) -> Diagnosed:
        if self._diagnosis is None:
            began = time.thread_time()
            from stepring.analysis._diagnosis import Diagnosis
            from stepring.analysis._rules import load_rules

            self._rules = self._rules or load_rules()
            self._began += time.thread_time() - began  # loading is no reason to back off
            self._diagnosis = Diagnosis(
                self._series.path, self._rules, whole_job=self._whole_job, on_window=self._hear
            )
        return self._diagnosis.update(use, live=True)

    def _hear(self, window: Measured | None, facts: list[Fact]) -> None:
        if window is not None:
            self._window = window.grid.attempt, int(window.grid.steps[0])
            place = window.grid.attempt, window.grid.index
            if place <= self._passed or window.grid.end_ns[-1] <= self._since_ns:
                return
            self._passed = place
        elif all(fact.subject.end_ns < self._since_ns - _HANG_LAG_NS for fact in facts):
            return  # an earlier attempt's
        if self._on_window is not None:
            self._on_window(window, facts)

    def _holds(self, finding: Finding, use: Use) -> bool:
        """A hang while it lasts; any other if it showed in the present attempt's latest window."""
        if finding["ongoing"] or finding["type"] == "hang":
            return bool(finding["ongoing"])
        last = finding["attempt"], max((high for _, high in finding["steps"]), default=-1)
        return finding["attempt"] == len(use.attempts) and last >= self._window

    def _fail(self, error: Exception) -> None:
        rest = _REST_AFTER_FAILURE_S * 2 ** min(self._failures_in_a_row, _MOST_DOUBLINGS)
        self._resume_at = time.monotonic() + rest
        self._failures += 1
        self._failures_in_a_row += 1
        cause = str(error)
        if not isinstance(error, RunError):
            # It may have stopped half-way through a window. Its successor begins at the start.
            self._diagnosis = None
            cause = f"{type(error).__name__}: {cause}"
        self._complain(f"the live diagnosis failed ({clause(cause)}), and will be tried again.")

    def _publish(self) -> None:
        if (origin := self.origin) is None:
            return
        points = [*self._points, Point("stepring_diagnosis_failures_total", {}, self._failures)]
        if self._log is not None:
            points.append(Point("stepring_unsent_findings_total", {}, self._log.unsent[origin.run]))
        whose = {"observer": origin.observer, "job_name": origin.run}
        self._series.finding_points = [p._replace(labels=p.labels | whose) for p in points]
