"""The live metrics, in a form that suits both OTLP and Prometheus.

docs/metrics.md lists them. Names and labels are frozen once released.
"""

from typing import Literal, NamedTuple

BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
RAY_METRICS = {
    "RAY_REPORT": "train_report_total_blocked_time_s",
    "RAY_CHECKPOINT_SYNC": "train_checkpoint_sync_total_time_s",
    "RAY_CHECKPOINT_TRANSFER": "train_checkpoint_transfer_total_time_s",
}

Kind = Literal["gauge", "counter", "histogram"]

_OURS: dict[str, tuple[Kind, str]] = {
    "stepring_net_goodput_ratio": ("gauge", "The share of wall time that became training."),
    "stepring_net_goodput_partial": ("gauge", "1 if some ranks' losses may be uncounted."),
    "stepring_loss_seconds": ("gauge", "The rest of the wall time, by what it was lost to."),
    "stepring_goodput_ratio": ("gauge", "Productive time over wall time."),
    "stepring_time_seconds": ("gauge", "The job's wall time, by where it went."),
    "stepring_samples_per_second": ("gauge", "The job's samples, over the time of its steps."),
    "stepring_tokens_per_second": ("gauge", "The job's tokens, over the time of its steps."),
    "stepring_mfu_ratio": ("gauge", "The model's FLOP/s, over the devices' peak."),
    "stepring_trained_samples": ("gauge", "The job's samples, with no step counted twice."),
    "stepring_trained_tokens": ("gauge", "The job's tokens, with no step counted twice."),
    "stepring_attempts": ("gauge", "How many times the job has started."),
    "stepring_omitted_ranks": ("gauge", "Ranks past the limit, which have no series."),
    "stepring_running": ("gauge", "1 while the rank is running."),
    "stepring_step": ("gauge", "The rank's latest step."),
    "stepring_spans_total": ("counter", "Spans that ended ok."),
    "stepring_span_seconds_total": ("counter", "The time of spans that ended ok."),
    "stepring_omitted_span_names": ("gauge", "Span names past the limit, which have no series."),
    "stepring_batch_duration_seconds": ("histogram", "The times of batches that ended ok."),
    "stepring_events_total": ("counter", "Events in the journal."),
    "stepring_events_lost_total": ("counter", "Events that are absent from the journal."),
    "stepring_export_lag_events": ("gauge", "Events in the journal that OTLP has yet to send."),
    "stepring_export_rejected_total": ("counter", "Log records and spans that were given up."),
    "stepring_export_metric_failures_total": ("counter", "Rounds of OTLP metrics that failed."),
    "stepring_finding_active": ("gauge", "1 while a finding of this kind is current."),
    "stepring_finding_severity": ("gauge", "The worst finding of this kind, from 0 to 1."),
    "stepring_finding_cost_seconds": ("gauge", "The wall time that findings of this kind cost."),
    "stepring_finding_info": ("gauge", "1 while a current finding has this cause and frame."),
    "stepring_hang_seconds": ("gauge", "How long the present hang has lasted, or 0."),
    "stepring_layout_size": ("gauge", "The ranks along an axis of the job's layout."),
    "stepring_slowdown_ratio": ("gauge", "The steps' time over that at the usual pace."),
    "stepring_communication_seconds": ("gauge", "Transfers that computing did not hide."),
    "stepring_bubble_seconds": ("gauge", "The time that the pipeline's schedule leaves idle."),
    "stepring_omitted_findings": ("gauge", "Findings past the limit, which have no series."),
    "stepring_unsent_findings_total": ("counter", "Log records of findings that were given up."),
    "stepring_diagnosis_failures_total": ("counter", "Rounds of the diagnosis that failed."),
}
_HYPERPODS: tuple[Kind, str] = ("gauge", "The job's total, as SageMaker HyperPod names it.")
_RAYS: tuple[Kind, str] = ("gauge", "The worker's total, as Ray Train names it.")


class Histogram(NamedTuple):
    up_to: list[int]  # how many are at most each of BOUNDS_S, and then how many there are
    total_s: float


class Point(NamedTuple):
    name: str
    labels: dict[str, str]
    value: float | Histogram
    help: str | None = None  # of a device's reading

    @property
    def kind_and_help(self) -> tuple[Kind, str]:
        if self.help is not None:  # never a counter, whose name Prometheus would give a suffix
            return "gauge", self.help
        return _OURS.get(self.name) or (_RAYS if self.name in RAY_METRICS.values() else _HYPERPODS)


class Collection(NamedTuple):
    points: list[Point]
    start_ns: int  # when the counters began
    resource: dict[str, str]
