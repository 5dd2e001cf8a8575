"""What changed from one run to another. docs/reports.md says what each field means."""

from collections.abc import Mapping
from dataclasses import dataclass

from stepring.model.report._losses import Fix
from stepring.model.report._report import Finding, State
from stepring.model.report._work import Throughput


@dataclass(frozen=True, slots=True)
class ComparedRun:
    path: str
    run: str
    state: State
    complete: bool
    attempts: int
    wall_s: float
    ranks: int
    batches: int
    steps: int
    step_mean_s: float
    step_median_s: float
    steps_per_s: float
    throughput: Throughput
    net_goodput: float
    loss_s: Mapping[str, float]
    fixes: tuple[Fix, ...]
    goodput: float
    time_s: Mapping[str, float]
    phase_s: Mapping[str, float]
    findings: tuple[Finding, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Comparison:
    schema: str = "stepring.compare/1"
    verdict: str
    change: float
    phase: str | None
    fail_over: float | None
    passed: bool | None
    warnings: tuple[str, ...]
    findings_came: tuple[Finding, ...]
    findings_went: tuple[Finding, ...]
    a: ComparedRun
    b: ComparedRun
