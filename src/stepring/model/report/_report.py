"""The report's parts. docs/reports.md and docs/findings.md say what each field means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from stepring.model.report._json import NOT_IN_JSON, UNLESS_NONE
from stepring.model.report._losses import Fix
from stepring.model.report._work import Logged, Throughput

RECOVERY = ("detection", "downtime", "restart", "reprocessing")
BUCKETS = (
    *("productive", "startup", "warmup", "input", "validation", "checkpoint"),
    *(*RECOVERY, "other"),
)
HANG = "hang"  # the type of a finding that is a state of the job, and not of some steps

State = Literal["running", "finished", "stopped", "failed", "unknown"]


@dataclass(frozen=True, slots=True)
class StackGroup:
    """The ranks, or their loader workers, that stood at one place."""

    ranks: tuple[int, ...]
    workers: bool
    stack: tuple[str, ...]  # each frame like "train.py:88 main", with the innermost last


@dataclass(frozen=True, slots=True)
class Finding:
    id: str
    type: str
    rule: str
    rank: int | None
    ranks: tuple[int, ...]
    host: str | None
    phase: str | None
    pattern: str | None
    attempt: int
    step: int | None
    steps: tuple[tuple[int, int], ...]
    count: int
    start_ns: int
    end_ns: int
    severity: float
    confidence: float
    cost_s: float
    ongoing: bool
    upper_bound: bool
    evidence: Mapping[str, float]
    symptoms: tuple[str, ...]
    tags: tuple[str, ...]
    summary: str
    advice: str
    cause: str | None = None
    stack: tuple[str, ...] | None = None  # the culprit's
    stacks: tuple[StackGroup, ...] = ()  # all that were taken, the odd ones first
    bucket: str | None = field(default=None, metadata=NOT_IN_JSON)  # that already has its cost
    place: str | None = field(default=None, metadata=NOT_IN_JSON)  # the frame that samples name


def unattributed(findings: Sequence[Finding]) -> list[Finding]:
    """Those whose time is in no span and has no known cause."""
    return [
        each
        for each in findings
        if each.type == "unattributed"
        or (
            each.type == "stall"
            and not each.cause
            and (each.place or (each.phase == "BETWEEN" and each.stack))
        )
    ]


@dataclass(frozen=True, slots=True)
class Coverage:
    """What the diagnosis looked at, and what it could not tell."""

    windows: int
    steps: int
    late_ranks: tuple[int, ...]
    dead_ranks: tuple[int, ...]
    unseen_ranks: tuple[int, ...]
    device_time: bool
    notes: tuple[str, ...]
    gaps_productive: bool = True  # False if long times in no span count as `other`


@dataclass(frozen=True, slots=True)
class Parallelism:
    """The figures are None where the steps could not be replayed."""

    layout: Mapping[str, int]
    slowdown: float | None
    communication_s: float | None
    bubble_s: float | None


@dataclass(frozen=True, slots=True)
class Raised:
    type: object
    message: object
    stacktrace: object


@dataclass(frozen=True, slots=True)
class Fault:
    kind: str
    attempt: int
    rank: int | None  # None for an abort of a hang that names no rank
    host: str | None
    time_ns: int
    step: int | None
    open_spans: tuple[str, ...]
    exception: Raised | None
    victims: tuple[int, ...]
    lost_steps: int | None
    detection_s: float
    downtime_s: float | None
    restart_s: float | None
    reprocessing_s: float | None
    cost_s: float
    cause: str | None = None
    advice: str | None = None  # for that cause, with its figures
    stack: tuple[str, ...] | None = None
    lost_optimizer_steps: int | None = None


@dataclass(frozen=True, slots=True)
class AttemptTime:
    """One attempt's share of the wall time, with the downtime that follows it."""

    start_ns: int
    work_end_ns: int  # its fault, or else the end of its last batch, validation or checkpoint
    buckets_ns: Mapping[str, int]
    net_s: float
    loss_s: Mapping[str, float]


@dataclass(frozen=True, slots=True)
class CheckpointAdvice:
    enough_evidence: bool
    faults: int
    checkpoints: int
    cost_s: float | None
    between_faults_s: float | None
    current_interval_s: float | None
    interval_s: float | None = None
    interval_steps: int | None = None
    saving_s: float | None = None


@dataclass(frozen=True, slots=True)
class Rank:
    rank: int
    host: str | None
    state: str
    step: int | None = None
    batches: int = 0
    batch_p50_s: float | None = None
    device_time: Mapping[str, float] | None = None
    input_s: float = 0.0
    # While it runs:
    phase: str | None = None
    phase_age_s: float | None = None
    heard_age_s: float | None = None
    steps_per_s: float | None = None


@dataclass(frozen=True, slots=True)
class SpanTotal:
    rank: int
    name: str
    count: int
    total_s: float
    p50_s: float | None
    p99_s: float | None
    failed: int
    skipped: int
    aborted: int
    not_ok_s: float = 0.0

    @property
    def all_s(self) -> float:
        return self.total_s + self.not_ok_s


@dataclass(frozen=True, slots=True)
class Reading:
    """One metric of one device, over the job."""

    unit: str
    avg: float | None
    min: float
    max: float
    last: float | None = field(default=None, metadata=UNLESS_NONE)  # of a code
    total: float | None = field(default=None, metadata=UNLESS_NONE)  # of a counter


@dataclass(frozen=True, slots=True)
class Gpu:
    platform: str | None
    gpu_index: int | None
    gpu_uuid: str | None
    gpu_model_name: str | None
    hostname: str | None
    ranks: tuple[int, ...]
    metrics: Mapping[str, Reading]


@dataclass(frozen=True, slots=True)
class Link:
    platform: str | None
    device: str | None
    port: str | None
    hostname: str | None
    metrics: Mapping[str, Reading]


@dataclass(frozen=True, slots=True)
class RankUsage:
    rank: int | None
    hostname: str | None
    metrics: Mapping[str, Reading]


@dataclass(frozen=True, slots=True)
class Energy:
    gpus: int
    used_j: float
    sampled: float | None
    lost_j: float | None
    lost_sampled: float | None


@dataclass(frozen=True, slots=True)
class FoldedPeriod:
    """The period of which some process has kept only totals."""

    events: int
    from_s: float
    until_s: float
    from_step: int | None
    until_step: int | None
    exact: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    schema: str = "stepring.report/1"
    run: str
    use: int
    uses: int
    state: State
    ranks: tuple[int, ...]
    attempts: int
    wall_s: float | None
    net_goodput: float | None
    loss_s: Mapping[str, float]
    fixes: tuple[Fix, ...]
    goodput: float | None
    time_s: Mapping[str, float]
    metrics: Mapping[str, float | None]
    per_rank: tuple[Rank, ...]
    spans: tuple[SpanTotal, ...]
    faults: tuple[Fault, ...]
    findings: tuple[Finding, ...]
    diagnosis: Coverage
    parallelism: Parallelism | None
    throughput: Throughput = field(default_factory=Throughput)
    readings: Mapping[str, Logged] = field(default_factory=dict)
    checkpoint_advice: CheckpointAdvice
    devices: tuple[Gpu, ...]
    links: tuple[Link, ...]
    rank_usage: tuple[RankUsage, ...]
    energy: Energy | None
    clock_offsets_s: Mapping[str, float]
    folded: FoldedPeriod | None
    events: Mapping[str, int]
    complete: bool
    timeline: tuple[AttemptTime, ...] = field(metadata=NOT_IN_JSON)

    @property
    def net_s(self) -> float:
        return (self.net_goodput or 0) * (self.wall_s or 0)

    @property
    def batches(self) -> int:
        return int(self.metrics["training_batch_count"] or 0)

    @property
    def lost_steps(self) -> int | None:
        lost = self.metrics["training_lost_step_count"]
        return None if lost is None else int(lost)
