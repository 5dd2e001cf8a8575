"""What changed from one run to another."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from stepring._words import counted, duration, percent
from stepring.model.report import ComparedRun, Comparison, Finding, Report
from stepring.run import RunError
from stepring.steps import Seconds, Window

_LEAST_CHANGE = 0.01
_FEW_STEPS = 20
_OTHER_WORK = 0.05
_DIGITS = 6  # steps are float32, whose error must not put exactly 10% over 10%
_PHASE_WORDS = {"BETWEEN": "The time between batches", "BATCH": "The batch"}


class _Run(Protocol):
    path: str

    def report(self, on_window: Callable[[Window], None]) -> Report: ...


class _Steps:
    """Gathers a run's steps. `add` is an `on_window`."""

    def __init__(self) -> None:
        self.times: list[Seconds] = []
        self.phase_s: dict[str, float] = defaultdict(float)

    def add(self, window: Window) -> None:
        self.times.append(window.step_s)
        # Most ranks show a straggler's delay as time in the phase where they wait for it. The
        # rank that came last shows it where it was spent.
        last = window.late_s.argmax(axis=1)
        own = window.seconds[:, np.arange(len(last)), last]
        for phase, seconds in zip(window.phases, own, strict=True):
            self.phase_s[phase.name] += float(seconds.sum(dtype=np.float64))


def compare_runs(run_a: _Run, run_b: _Run, fail_over: float | None = None) -> Comparison:
    """`fail_over` is in percent. Raises ValueError if the runs cannot be judged."""
    if fail_over is not None and not math.isfinite(fail_over):
        raise ValueError(f"--fail-over takes a number of percent, not {fail_over}")
    a, b = _measure(run_a), _measure(run_b)
    change = round(b.step_mean_s / a.step_mean_s - 1, _DIGITS)
    names = {**a.phase_s, **b.phase_s}
    growth = {name: b.phase_s.get(name, 0) - a.phase_s.get(name, 0) for name in names}
    phase = None
    if abs(change) >= _LEAST_CHANGE:
        along = {name: each * change for name, each in growth.items() if each * change > 0}
        phase = max(along, key=along.__getitem__, default=None)
    return Comparison(
        verdict=_verdict(a, b, change, phase, growth),
        change=change,
        phase=phase,
        fail_over=fail_over,
        passed=None if fail_over is None else change <= round(fail_over / 100, _DIGITS),
        warnings=tuple(_warnings(a, b)),
        findings_came=_only_in(b, a),
        findings_went=_only_in(a, b),
        a=a,
        b=b,
    )


def _measure(run: _Run) -> ComparedRun:
    steps = _Steps()
    report = run.report(steps.add)
    batches, wall_s = report.batches, report.wall_s
    times = np.concatenate([np.empty(0), *steps.times])
    if not times.sum() > 0 or not wall_s:
        has = f"only {counted(batches, 'batch')}, and no time after warm-up"
        raise RunError(
            f"{run.path} cannot be judged: it has {has if batches else 'no batches'}."
            " Record more steps, each as a BATCH span."
        )
    return ComparedRun(
        path=run.path,
        run=report.run,
        state=report.state,
        complete=report.complete,
        attempts=report.attempts,
        wall_s=wall_s,
        ranks=len(report.ranks),
        batches=batches,
        steps=len(times),
        step_mean_s=float(times.mean()),
        step_median_s=float(np.median(times)),
        steps_per_s=(batches - (report.lost_steps or 0)) / wall_s,
        throughput=report.throughput,
        net_goodput=report.net_goodput or 0.0,
        loss_s=report.loss_s,
        fixes=report.fixes,
        goodput=report.goodput or 0.0,
        time_s=report.time_s,
        phase_s={name: total / len(times) for name, total in steps.phase_s.items() if total},
        findings=report.findings,
    )


def _only_in(side: ComparedRun, other: ComparedRun) -> tuple[Finding, ...]:
    """A finding is the same one if its rule and phase are: ranks move from run to run."""
    known = {(each.rule, each.phase) for each in other.findings}
    return tuple(each for each in side.findings if (each.rule, each.phase) not in known)


def _verdict(
    a: ComparedRun, b: ComparedRun, change: float, phase: str | None, growth: dict[str, float]
) -> str:
    times = f"{duration(b.step_mean_s)} against {duration(a.step_mean_s)}"
    if abs(change) < _LEAST_CHANGE:
        return f"B's steps are within {percent(_LEAST_CHANGE)} of A's: {times}."
    line = (
        f"B's steps take {percent(abs(change))} {'more' if change > 0 else 'less'} time: {times}."
    )
    if phase is None:
        return line
    how = "grew" if change > 0 else "shrank"
    return f"{line} {_PHASE_WORDS.get(phase, phase)} {how} by {duration(abs(growth[phase]))}."


def _warnings(a: ComparedRun, b: ComparedRun) -> Iterator[str]:
    if a.path == b.path:
        yield "A and B are the same run."
    if a.ranks != b.ranks:
        yield (
            f"A has {counted(a.ranks, 'rank')} and B has {b.ranks:,},"
            " so a step may not be the same amount of work."
        )
    for unit in ("tokens", "samples"):
        x, y = (getattr(side.throughput, unit) for side in (a, b))
        if x and y:
            x, y = (n / max(side.steps_per_s * side.wall_s, 1) for n, side in ((x, a), (y, b)))
            if abs(y / x - 1) > _OTHER_WORK:
                yield f"A's steps hold {x:,.0f} {unit} and B's {y:,.0f}: compare {unit} a second."
            break
    for name, side in ("A", a), ("B", b):
        if not side.complete:
            yield f"{name}'s record is incomplete, so its figures cover only what was kept."
        if side.state != "finished":
            yield f"{name} has not finished: its state is {side.state}."
        if side.steps < _FEW_STEPS:
            yield f"{name} has only {counted(side.steps, 'step')} after warm-up."
