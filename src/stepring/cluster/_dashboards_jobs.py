"""The two dashboards of one job: its performance and its health."""

from stepring.cluster._dashboards_panels import (
    ANY_IS_BAD,
    ANY_IS_ODD,
    Dashboard,
    Thresholds,
    bars,
    graph,
    stat,
    table,
)
from stepring.cluster._dashboards_queries import HOST, JOB, extremes, mean, rate, spread

_RANKS = f"{JOB}, {HOST}"
_RANK = "rank {{rank}}"
_VARIABLES = {
    "job": "label_values(stepring_events_total, job_name)",
    "host": f"label_values(stepring_events_total{{{JOB}}}, instance)",
}
_GOODPUT: Thresholds = {None: "red", 0.7: "orange", 0.9: "green"}
_BUCKETS = {  # as in the HTML report
    "productive": "#3886c9",
    "startup": "#86c3ea",
    "warmup": "#d3e6f7",
    "input": "#e9a820",
    "validation": "#009e73",
    "checkpoint": "#cc79a7",
    "detection": "#a23c10",
    "downtime": "#652c18",
    "restart": "#dc6424",
    "reprocessing": "#f7bfa0",
    "other": "#7c8696",
}
_TIME = f"stepring_time_seconds{{{JOB}}}"


def _latest(query: str, by: str = "") -> str:
    """The job's figures, from the source that has seen the most of its wall time.

    They may arrive by several routes, and a node that rank 0 has left keeps its textfile.
    """
    source = f"topk(1, sum by (job, instance) ({_TIME}))"
    return f"max by ({by}) ({query} and on (job, instance) {source})"


def _figure(name: str) -> str:
    return _latest(f"{name}{{{JOB}}}")


def _diagnosed(name: str, by: str = "") -> str:
    """The same, but a source that has compared all ranks counts as twice as good."""
    partial = f"max by (job, instance) (stepring_net_goodput_partial{{{JOB}}})"
    source = f"topk(1, sum by (job, instance) ({_TIME}) * (2 - {partial}))"
    return f"max by ({by}) ({name}{{{JOB}}} and on (job, instance) {source})"


def _each(time_ms: str, count: str) -> str:
    return f"{_figure(time_ms)} / ({_figure(count)} > 0)"


def _span_rate(name: str, span: str) -> str:
    """The rate comes first, so that a counter that starts again, or on a new node, is no spike."""
    series = f'{name}{{{_RANKS}, span="{span}"}}'
    return f"max by (rank) ({rate(series)})"


def _batch_quantile(share: float) -> str:
    buckets = rate(f"stepring_batch_duration_seconds_bucket{{{_RANKS}}}")
    return f"histogram_quantile({share}, sum by (le) ({buckets}))"


def _of_ranks(query: str) -> dict[str, str]:
    return {_RANK: extremes(f"max by (rank) ({query})", "rank")}


def _total(name: str) -> str:
    """Of a rank's counter. A restart on another node does not hide what the old one counted."""
    most = f"max_over_time({name}{{{_RANKS}}}[$__range])"
    return f"sum(max by (instance, rank, reason) ({most}))"


def _rise(name: str) -> str:
    return f"max by (rank, observer, reason) ({rate(f'{name}{{{_RANKS}}}')})"


_RUNNING = f"stepring_running{{{_RANKS}}}"
_STEP = f"max by (rank) (stepring_step{{{_RANKS}}} and {_RUNNING} == 1)"
_BATCHES = _span_rate("stepring_spans_total", "BATCH")
_BATCH_RATE = f"({_BATCHES} and on (rank) {_RUNNING} == 1)"
_BATCH_TIME = f"{_span_rate('stepring_span_seconds_total', 'BATCH')} / ({_BATCHES} > 0)"
_INPUT = _span_rate("stepring_span_seconds_total", "DATA")
# A span counts when it ends, so one that lasts for hours would be a spike.
_SHORT_SPANS = f'stepring_span_seconds_total{{{_RANKS}, span!~"TRAINING|EPOCH"}}'
_PHASES = f"max by (rank, span) ({rate(_SHORT_SPANS)})"
_NET = _diagnosed("stepring_net_goodput_ratio")
_NET_GOODPUT = stat(
    "Net goodput", "percentunit",
    "The share of wall time that became training. For a job on several nodes it is an upper bound,"
    " unless it comes from `stepring serve`.",
    _NET, _GOODPUT,
)  # fmt: skip
_RUNNING_RANKS = stat(
    "Ranks running", "none", "Ranks that are running at the end of the time range.",
    f"sum(max by (rank) ({_RUNNING}))", now=True,
)  # fmt: skip

# fmt: off
PERFORMANCE = Dashboard(
    "performance", "Training performance",
    "How fast one job trains, and which ranks and phases hold it back.", _VARIABLES,
    {
        "Now": [[
            _NET_GOODPUT,
            stat("Step", "none", "The highest step of a running rank, when one last ran.",
                 f"max({_STEP})"),
            stat("Batches a second", "short", "Of the median running rank.",
                 f"quantile(0.5, {_BATCH_RATE})", now=True),
            stat("Batch time", "s", "The recent mean, of the median rank.",
                 f"quantile(0.5, {_BATCH_TIME})", now=True),
            stat("Waiting for data", "percentunit", "The share of time in DATA, of the worst rank.",
                 f"max({_INPUT})", {None: "green", 0.1: "orange", 0.3: "red"}, now=True),
            _RUNNING_RANKS,
        ]],
        "Speed": [[
            graph("Step", "none",
                  "Of the running ranks. A flat line is a stall; a drop is a return to a"
                  " checkpoint.",
                  {"leading rank": f"max({_STEP})", "last rank": f"min({_STEP})"}),
            graph("Batches a second", "short", "Across the running ranks.", spread(_BATCH_RATE)),
        ], [
            graph("Mean batch time", "s", "Each rank's mean, across the ranks.",
                  spread(_BATCH_TIME)),
            graph("Batch time quantiles", "s",
                  "Of all ranks' batches. Estimated from a histogram whose bounds are up to 5"
                  " times apart: read it for the tail, and the mean for the level.",
                  {f"p{each}": _batch_quantile(each / 100) for each in (50, 90, 99)}),
        ]],
        "Phases and ranks": [[
            graph("Time in each span", "percentunit",
                  "The share of time, for the mean rank. Spans nest, so the lines do not add up,"
                  " and a span counts when it ends.",
                  {"{{span}}": f"avg by (span) ({_PHASES})"}),
            graph("Gap between ranks in each span", "percentunit",
                  "The highest rank's share of time less the lowest's. A straggler opens two gaps:"
                  " where it is slow, and where the others wait for it.",
                  {"{{span}}": f"max by (span) ({_PHASES}) - min by (span) ({_PHASES})"}),
        ], [
            graph("Ranks with the longest batches", "s",
                  "The top five. If ranks meet inside the batch, these are the ones that wait:"
                  " the findings name the one they wait for.",
                  {_RANK: extremes(_BATCH_TIME, "rank")}),
            graph("Ranks that wait most for data", "percentunit",
                  "The top five, by share of time in DATA.", {_RANK: extremes(_INPUT, "rank")}),
        ], [
            graph("Busiest ranks: CPU", "percent",
                  "The top five, with their children. 100% is one core.",
                  _of_ranks(mean(f"rank_cpu_utilization{{{_RANKS}}}"))),
            graph("Largest ranks: memory", "decgbytes", "The top five, by host memory.",
                  _of_ranks(mean(f"rank_memory_used{{{_RANKS}}}"))),
            graph("Busiest ranks: reading", "Bps", "The top five.",
                  _of_ranks(rate(f"rank_read_bytes{{{_RANKS}}}"))),
        ]],
        "Checkpoints and validation": [[
            stat("Checkpoints", "none", "Timed checkpoints, in all attempts.",
                 _figure("training_checkpoint_count")),
            stat("Checkpoint: blocking", "ms", "The mean time for which one stops training.",
                 _each("training_checkpoint_sync_time_ms", "training_checkpoint_count")),
            stat("Checkpoint: background", "ms", "The mean time for which one goes on after that.",
                 _each("training_checkpoint_async_time_ms", "training_checkpoint_count")),
            stat("Validations", "none", "Completed validations, in all attempts.",
                 _figure("training_validation_count")),
            stat("Validation time", "ms", "The mean time of one.",
                 _each("training_validation_time_ms", "training_validation_count")),
        ]],
    },
)
# fmt: on

_BY_BUCKET = _latest(_TIME, "bucket")
_LOSSES = _diagnosed("stepring_loss_seconds", "kind")
_WALL = f"sum({_BY_BUCKET})"
_GAINED = _latest(f"delta({_TIME}[15m])", "bucket")
_PRODUCTIVE = _latest(f'delta(stepring_time_seconds{{{JOB}, bucket="productive"}}[15m])')
_RECOVERY = _latest(
    f'stepring_time_seconds{{{JOB}, bucket=~"detection|downtime|restart|reprocessing"}}', "bucket"
)
_KIND = "type, rank, phase"
_SEVERITY = f"stepring_finding_severity{{{JOB}}}"
_ACTIVE = f"stepring_finding_active{{{JOB}}}"
_INFO = f"stepring_finding_info{{{JOB}}}"
_COST = f"last_over_time(stepring_finding_cost_seconds{{{JOB}}}[$__range])"
_HANG = f"max(stepring_hang_seconds{{{JOB}}})"

# fmt: off
HEALTH = Dashboard(
    "health", "Training health",
    "Where one job's wall time went, what went wrong, and whether its record is whole.", _VARIABLES,
    {
        "The job so far": [[
            _NET_GOODPUT,
            stat("Wall time", "s", "From the job's first record to its last.", _WALL),
            stat("Faults", "none", "Attempts that ended in a fault.",
                 _figure("training_fault_count"), ANY_IS_ODD),
            stat("Lost steps", "none", "Steps that had to be done again.",
                 _figure("training_lost_step_count"), ANY_IS_ODD),
            stat("Lost to restarts", "s", "Detection, downtime, restart and reprocessing.",
                 f"sum({_RECOVERY})"),
            stat("Hung for", "s", "How long the present hang has lasted, or 0.",
                 _HANG, ANY_IS_BAD, now=True),
            stat("Events lost", "none", "Events absent from the journal. If any, figures are low.",
                 _total("stepring_events_lost_total"), ANY_IS_BAD, now=True),
            _RUNNING_RANKS,
        ]],
        "What to fix first": [[
            table("Time lost", "s", "What fixing each would win back. Each second counts once.",
                  f"{_LOSSES} > 0", "lost", "none has been"),
            graph("Share of wall time lost so far", "percentunit",
                  "What is left above the stack is net goodput.",
                  {"{{kind}}": f"({_LOSSES} > 0) / scalar({_WALL} > 0)"},
                  stacked=True, colours=_BUCKETS),
        ]],
        "Where the time went": [[
            bars("Wall time by bucket", "s", "Each instant of the job is in one bucket.",
                 _BY_BUCKET, "bucket", _BUCKETS),
            graph("Share of wall time so far", "percentunit",
                  "Time moves between buckets once later events show what it was: a restart turns"
                  " a silence into detection and downtime.",
                  {"{{bucket}}": f"{_BY_BUCKET} / scalar({_WALL} > 0)"},
                  stacked=True, colours=_BUCKETS),
        ], [
            graph("Goodput", "percentunit",
                  "Since the job began, and of late. Only the net figure leaves out stragglers,"
                  " stalls and slowdowns.",
                  {"net": _NET, "whole job": _figure("stepring_goodput_ratio"),
                   "last 15 minutes": f"clamp({_PRODUCTIVE} / (sum({_GAINED}) > 0), 0, 1)"},
                  _GOODPUT),
            graph("Attempts and faults", "none", "An attempt with no fault follows a clean stop.",
                  {"attempts": _figure("stepring_attempts"),
                   "faults": _figure("training_fault_count")}),
            graph("Cost of restarts", "s", "Wall time so far, by stage of recovery.",
                  {"{{bucket}}": _RECOVERY}, stacked=True, colours=_BUCKETS),
        ]],
        "Findings": [[
            table("Current findings", "percentunit",
                  "The 20 most severe. `stepring report` gives the evidence and the remedy.",
                  f"topk(20, max by ({_KIND}) ({_SEVERITY} and {_ACTIVE} == 1))",
                  "severity", "nothing is wrong now"),
            table("Costliest findings", "s", "The 20 that have cost most wall time, past ones too.",
                  f"topk(20, max by ({_KIND}) ({_COST}) > 0)", "cost", "none has cost any"),
        ], [
            table("Causes and frames", "percentunit",
                  "Of current findings, where known. A frame is where the culprit's code stood.",
                  f"topk(20, max by ({_KIND}, cause, frame) ({_INFO} == 1)"
                  f" * on ({_KIND}) group_left max by ({_KIND}) ({_SEVERITY}))",
                  "severity", "none is known"),
        ], [
            graph("Severity of current findings", "percentunit", "The worst of each type.",
                  {"{{type}}": f"max by (type) ({_SEVERITY} * {_ACTIVE})"},
                  {None: "green", 0.5: "red"}),
            graph("Hangs", "s", "How long the hang of that moment had lasted.", {"hang": _HANG}),
        ]],
        "The record itself": [[
            graph("Events lost a second", "short",
                  "Absent from the journal, by reason. `stepring report` gives the remedy.",
                  {"{{reason}}": f"sum by (reason) ({_rise('stepring_events_lost_total')})"}),
            graph("Export lag", "short",
                  "Events that OTLP has yet to send, across the ranks. They wait in the journal."
                  " Empty unless it sends logs or traces.",
                  spread(f"max by (rank) (stepring_export_lag_events{{{_RANKS}}})")),
            graph("Failures a second", "short", "Of the exporters and the live diagnosis.",
                  {legend: f"sum({_rise(name)})" for legend, name in {
                      "records given up": "stepring_export_rejected_total",
                      "rounds of metrics": "stepring_export_metric_failures_total",
                      "findings given up": "stepring_unsent_findings_total",
                      "rounds of diagnosis": "stepring_diagnosis_failures_total",
                  }.items()}),
        ]],
    },
)
# fmt: on
