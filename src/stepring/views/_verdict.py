"""What a report comes to: the verdict, why, and what to do next."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from stepring._words import counted, duration, percent
from stepring.model.report import HANG, RECOVERY, Report, unattributed

_NOTABLE_SHARE = 0.03

# For each cause of lost time: its buckets, what it is, and its remedy.
_CAUSES = {
    "recovery": (RECOVERY, "", ""),
    "input": (
        ("input",),
        "waiting for input",
        "Speed up the loader: more workers, prefetching, or less work for each item. On a GPU this"
        " figure is an upper bound, since the wait may hide queued device work.",
    ),
    "checkpoint": (
        ("checkpoint",),
        "blocked on checkpoints",
        "Save in the background, or less often.",
    ),
    "validation": (("validation",), "in validation", "Validate less often, or on fewer samples."),
    "startup": (
        ("startup", "warmup"),
        "starting up",
        "Start-up is paid once, so it matters less in a longer run. Spans around its parts will"
        " show what takes the time.",
    ),
    "other": (
        ("other",),
        "outside completed batches",
        "Look under Spans for what runs between batches or after the last one.",
    ),
}


class Verdict(NamedTuple):
    headline: str
    why: list[str]
    next: list[str]


class _Reason(NamedTuple):
    weight: float
    why: str
    next: list[str]


def judge(report: Report) -> Verdict:
    if not report.batches or report.goodput is None or not report.wall_s:
        if hang := next((each for each in report.findings if each.type == HANG), None):
            return Verdict("The job hung.", [hang.summary.rstrip(".")], [hang.advice])
        steps = list(_about_the_end(report))
        if report.state == "finished":
            steps.append('Put each training step in `with recorder.span("BATCH")` to get goodput.')
        return Verdict("No training batch has been completed.", [], steps)

    time, wall = report.time_s, report.wall_s
    reasons = [*_buckets(report, wall), *_findings(report, wall)]
    reasons = sorted(reasons, key=lambda each: -each.weight)[:4]
    why = [reason.why for reason in reasons]
    steps = [*_about_the_end(report), *(step for each in reasons[:2] for step in each.next)]
    if report.lost_steps is None:
        steps.append(
            "Set recorder.step when resuming. Without it the steps that a restart redoes are"
            " unknown, and count as productive."
        )
    headline = (
        f"Goodput is {percent(report.goodput)}: {duration(time['productive'])} of"
        f" {duration(wall)} moved training forward."
    )
    unknown_s = min(sum(each.cost_s for each in unattributed(report.findings)), time["productive"])
    if report.diagnosis.gaps_productive and unknown_s >= _NOTABLE_SHARE * wall:
        headline = (
            f"Goodput is at most {percent(report.goodput)}:"
            f" {duration(time['productive'] - unknown_s)} of {duration(wall)} moved training"
            f" forward, and {duration(unknown_s)} more could not be attributed."
        )
    if any(finding.ongoing and finding.type == HANG for finding in report.findings):
        headline = f"The job is hung. {headline}"
    steps = list(dict.fromkeys(filter(None, steps)))
    return Verdict(headline, why or ["No one cause took as much as 3% of the time"], steps)


def _buckets(report: Report, wall_s: float) -> Iterator[_Reason]:
    for cause, (buckets, what, remedy) in _CAUSES.items():
        if cause == "input" and report.diagnosis.device_time:
            continue  # the host's wait takes in the device's work, so the finding is the truer word
        cost = sum(report.time_s[bucket] for bucket in buckets)
        if (share := cost / wall_s) >= _NOTABLE_SHARE:
            opening = f"{duration(cost)} ({percent(share)})"
            if cause == "recovery":
                yield _Reason(cost, f"{opening} {_recovery(report)}", [*_after_restarts(report)])
            else:
                yield _Reason(cost, f"{opening} {what}", [remedy])


def _findings(report: Report, wall_s: float) -> Iterator[_Reason]:
    told = {"checkpoint", "" if report.diagnosis.device_time else "input"}  # by `_buckets`
    for finding in report.findings:
        summary, cost = finding.summary.rstrip("."), finding.cost_s
        share = min(cost / wall_s, 1)
        if finding.type == HANG:
            latest = finding.attempt == report.attempts
            yield _Reason(math.inf if latest else cost, summary, [finding.advice])
        elif "left_s" in finding.evidence:  # a warning, which has cost nothing yet
            yield _Reason(finding.severity * wall_s, summary, [finding.advice])
        elif share >= _NOTABLE_SHARE and finding.bucket not in told:
            opening = f"{duration(cost)} ({percent(share)})"
            yield _Reason(cost, f"{opening}: {summary}", [finding.advice])


def _recovery(report: Report) -> str:
    faults, lost = len(report.faults), report.lost_steps
    cause = counted(faults, "fault") if faults else "stopping and resuming"
    return f"lost to {cause}" + (f", with {counted(lost, 'step')} done again" if lost else "")


def _about_the_end(report: Report) -> Iterator[str]:
    hung = any(f.type == HANG and f.attempt == report.attempts for f in report.findings)
    if report.state == "failed" and not hung:  # after a hang, the fault is only the timeout
        if not report.faults or (fault := report.faults[-1]).attempt != report.attempts:
            yield "No rank recorded the failure: look in the output of the command that ran them."
            return
        where = f"rank {fault.rank}" + (f" on {fault.host}" if fault.host else "")
        if fault.advice:
            yield fault.advice
        elif fault.kind == "exception":
            yield f"Start with the exception on {where}; --json has its traceback."
        elif fault.kind != "aborted":
            yield (
                f"Find what ended {where}: look in the kernel's log for the OOM killer or a"
                " segfault, and in the scheduler's for a pre-emption."
            )
    elif report.state == "unknown" and report.attempts:
        yield "The job fell silent. Run this on its node, which may still hold its last events."


def _after_restarts(report: Report) -> Iterator[str]:
    time, advice = report.time_s, report.checkpoint_advice
    worst = max(RECOVERY, key=time.__getitem__)
    if worst == "detection" and all(fault.kind == "aborted" for fault in report.faults):
        yield "Most of that went to making sure of a hang. Fix what hung."
    elif worst == "detection":
        yield "Ranks waited long on a fault. Shorten the collective timeout or the health check."
    elif worst == "downtime":
        yield "The job was down for long. Have the launcher restart it, and keep a spare node."
    elif worst == "restart":
        yield "Getting back to the first batch is slow. Cache compilation, and load in parallel."
    elif not advice.checkpoints:
        yield "Save checkpoints inside `with recorder.checkpoint()` to get advice on how often."
    elif advice.interval_s is None or advice.interval_s < (advice.current_interval_s or 0):
        yield "Redoing steps cost the most of that. Checkpoint more often."


def checkpoint_interval(report: Report) -> str:
    advice = report.checkpoint_advice
    evidence = counted(advice.faults, "fault")
    evidence += " and " + counted(advice.checkpoints, "timed checkpoint")
    if advice.interval_steps is None:
        return f"With {evidence}, there is too little evidence to advise a checkpoint interval."
    return (
        f"Checkpoint every {duration(advice.interval_s)}"
        f" ({counted(advice.interval_steps, 'step')}), not every"
        f" {duration(advice.current_interval_s)}, to save about {duration(advice.saving_s)}"
        f" in a run like this. That rests on {evidence} of {duration(advice.cost_s)} each."
    )
