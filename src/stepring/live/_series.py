"""A run's metrics as they stand."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator

from stepring import _core
from stepring.goodput import Ledger, job_metrics, job_throughput
from stepring.live._follower import Follower
from stepring.live._job_ledger import JobLedger
from stepring.live._loss_series import LossSeries, Seen, losses_of
from stepring.model import BOUNDS_S, RAY_METRICS, SECOND, Collection, Histogram, Metric, Point
from stepring.model.report import BUCKETS
from stepring.run import Process

MAX_RANKS = 1024
MAX_SPAN_NAMES = 32

_STANDARD_SPANS = ("BATCH", "DATA", "VALIDATION", "CHECKPOINT")
_BOUNDS_NS = [round(bound * SECOND) for bound in BOUNDS_S]
_LOSSES = ("dropped", "damaged", "missing", "trimmed")
_RAY_TAGS = (
    *("ray_train_run_name", "ray_train_run_id"),
    *("ray_train_worker_world_rank", "ray_train_worker_actor_id"),
)
# These parts of a process's description would start new series at each restart.
_NOT_OF_THE_JOB = (".", "process.", "service.instance.", "stepring.", "ray_train_")

Sampled = tuple[str, Metric, dict[str, str], float]  # a name, what it is, labels, and a value


class RunSeries:
    """For any thread. Of one flusher's streams, the job's figures come only with its lead rank."""

    def __init__(self, follower: Follower) -> None:
        self.metric_failures: int | None = None  # set by whoever sends these over OTLP
        self.finding_points: list[Point] = []  # replaced by whoever diagnoses the run
        self.seen = Seen()  # likewise
        self.samples: Callable[[], list[Sampled]] = list  # set by whoever samples the devices
        self.follower = follower
        self._job = JobLedger(follower.path, follower.prefix) if follower.prefix else None
        self._losses = LossSeries()
        self._collecting = threading.Lock()
        self._closed = False
        self._exported: dict[str, tuple[int, int]] = {}
        self._span_names = set(_STANDARD_SPANS)  # once in, always in, so that no series vanishes

    def note_export(self, stream: str, cursor: int, rejected: int) -> None:
        self._exported[stream] = cursor, rejected

    def collect(self) -> Collection:
        """Read what is new. Raises RunError if the run cannot be read."""
        with self._collecting:
            return Collection([], 0, {}) if self._closed else self._collect()

    def resource(self, own: list[Process]) -> dict[str, str]:
        """The attributes that the job's processes have in common, across restarts."""
        latest = max(reversed(own), key=lambda each: (each.is_rank, each.first_ns), default=None)
        about = latest.facts["about"] if latest else {}
        lasting = {k: v for k, v in about.items() if not k.startswith(_NOT_OF_THE_JOB)}
        name = about.get("stepring.run") or os.path.basename(self.follower.path)
        return lasting | {"stepring.run": name}

    def close(self, timeout: float) -> None:
        """Read no more, and let a read that is under way end: see `SignalExporter.close`."""
        self._closed = True
        # The readers go now, since a host's thread holds on to this a while longer.
        if self._collecting.acquire(timeout=timeout):
            self._job = None
            self._collecting.release()
        self.follower.close(timeout)

    def _collect(self) -> Collection:
        use = self.follower.read().use
        ledger = self._job.read(use) if self._job else self.follower.ledger(use)
        own = sorted(use.processes, key=lambda process: (process.is_rank, process.first_ns))
        about = self.resource(own)
        by_rank: dict[int, list[Process]] = defaultdict(list)
        for process in own:
            by_rank[process.rank].append(process)
        ranks = sorted(by_rank)

        points: list[Point] = []
        if ledger is not None:
            seen = self.seen
            losses = losses_of(ledger, seen)
            points += self._losses.points(losses, partial=seen.partial)
            points += _job_points(losses.ledger)
            points.append(Point("stepring_omitted_ranks", {}, len(ranks[MAX_RANKS:])))
        for rank in ranks[:MAX_RANKS]:
            for point in self._rank_points(by_rank[rank]):
                point.labels["rank"] = str(rank)
                points.append(point)
        if ranks and self.metric_failures is not None:
            first = {"rank": str(ranks[0])}  # which tells one flusher's count from another's
            points.append(
                Point("stepring_export_metric_failures_total", first, self.metric_failures)
            )
        if own:
            points += (_device_point(*each) for each in self.samples())
        for point in points:
            point.labels["job_name"] = about["stepring.run"]
        start_ns = min((process.first_ns for process in own), default=0)
        return Collection(points + self.finding_points, start_ns, about)

    def _rank_points(self, processes: list[Process]) -> Iterator[Point]:
        """`processes` are a rank's children, and then its lives in order."""
        latest = processes[-1]
        if latest.is_rank:
            yield Point("stepring_running", {}, int(latest.running))
            if (step := latest.facts["latest_step"]) is not None:
                yield Point("stepring_step", {}, step)
            yield from _ray_points(latest)
        yield from self._span_points(processes)

        yield Point("stepring_events_total", {}, sum(each.facts["events"] for each in processes))
        for reason in _LOSSES:
            lost = sum([each.facts["losses"][reason] for each in processes])
            yield Point("stepring_events_lost_total", {"reason": reason}, lost)

        followed = [each for each in processes if each.stream in self._exported]
        if followed:
            lag = (each.facts["cursor"] - self._exported[each.stream][0] for each in followed)
            rejected = sum(self._exported[each.stream][1] for each in followed)
            yield Point("stepring_export_lag_events", {}, sum(max(each, 0) for each in lag))
            yield Point("stepring_export_rejected_total", {}, rejected)

    def _span_points(self, processes: list[Process]) -> Iterator[Point]:
        spans: dict[str, list[_core.Durations]] = {name: [] for name in _STANDARD_SPANS}
        for process in processes:
            for name, (_, ok) in process.facts["spans"].items():
                spans.setdefault(name, []).append(ok)
        for name in sorted(spans):
            if len(self._span_names) < MAX_SPAN_NAMES:
                self._span_names.add(name)
            if name in self._span_names:
                count = total_ns = 0
                for ok in spans[name]:
                    count, total_ns = count + ok.count, total_ns + ok.total
                yield Point("stepring_spans_total", {"span": name}, count)
                yield Point("stepring_span_seconds_total", {"span": name}, total_ns / SECOND)
        yield Point("stepring_omitted_span_names", {}, len(spans.keys() - self._span_names))
        batches = _core.Durations()
        for ok in spans["BATCH"]:
            batches.merge(ok)
        up_to = batches.counts_up_to(_BOUNDS_NS)
        histogram = Histogram([*up_to, batches.count], batches.total / SECOND)
        yield Point("stepring_batch_duration_seconds", {}, histogram)


def _device_point(name: str, metric: Metric, labels: dict[str, str], value: float) -> Point:
    remarks = [metric.unit] * bool(metric.unit) + ["a running total"] * (metric.kind == "counter")
    return Point(name, labels, value, metric.help + f" ({', '.join(remarks)})" * bool(remarks))


def _job_points(ledger: Ledger) -> Iterator[Point]:
    # All gauges: time moves between buckets as later events show what it was.
    for name, value in job_metrics(ledger).items():
        if value is not None and name not in RAY_METRICS.values():
            yield Point(name, {}, value)
    if ledger.goodput is not None:
        yield Point("stepring_goodput_ratio", {}, ledger.goodput)
    for bucket in BUCKETS:
        yield Point("stepring_time_seconds", {"bucket": bucket}, ledger.total(bucket) / SECOND)
    work = job_throughput(ledger)
    for name, figure in (
        ("stepring_samples_per_second", work.samples_per_s),
        ("stepring_tokens_per_second", work.tokens_per_s),
        ("stepring_mfu_ratio", work.mfu),
        ("stepring_trained_samples", work.samples),
        ("stepring_trained_tokens", work.tokens),
    ):
        if figure is not None:
            yield Point(name, {}, figure)
    yield Point("stepring_attempts", {}, len(ledger.entries))


def _ray_points(worker: Process) -> Iterator[Point]:
    """Of the latest worker alone, as in Ray: its tags are not those of the one before."""
    about, spans = worker.facts["about"], worker.facts["spans"]
    tags = {tag: about[tag] for tag in _RAY_TAGS if tag in about}
    if tags or spans.keys() & RAY_METRICS.keys():
        for name, metric in RAY_METRICS.items():
            yield Point(metric, dict(tags), spans[name][1].total / SECOND if name in spans else 0.0)
