"""What a report comes to: the verdict, why, and what to do next."""

from collections.abc import Iterator
from typing import NamedTuple

from stepring._words import counted, duration, percent
from stepring.goodput import NOTABLE_SHARE
from stepring.model.report import HANG, Finding, Fix, Report, unattributed
from stepring.views._sentences import fault_lines

_MOST_REASONS, _MOST_REMEDIES = 4, 2


class Verdict(NamedTuple):
    headline: str
    why: list[str]
    next: list[str]
    error: str | None = None  # that ended a failed run


def judge(report: Report) -> Verdict:
    hang = next((f for f in report.findings if f.type == HANG and _is_latest(f, report)), None)
    error = _error(report)
    if not report.batches or report.net_goodput is None or not report.wall_s:
        if hang := hang or next((each for each in report.findings if each.type == HANG), None):
            return Verdict("The job hung.", [hang.summary.rstrip(".")], [hang.advice], error)
        steps = list(_about_the_end(report))
        if report.state == "finished":
            steps.append('Put each training step in `with recorder.span("BATCH")` to get goodput.')
        return Verdict("No training batch has been completed.", [], steps, error)

    fixes = [each for each in report.fixes if each.share >= NOTABLE_SHARE]
    # What ended the job, or is about to, comes before what only slowed it.
    urgent = [f for f in report.findings if f is hang or "left_s" in f.evidence]
    costs = {each.finding: each for each in report.fixes}
    reasons = [(_why(costs[f.id]) if f.id in costs else f.summary, f.advice) for f in urgent]
    reasons += [(_why(x), x.advice) for x in fixes if all(x.finding != f.id for f in urgent)]
    why = [reason.rstrip(".") for reason, _ in reasons[:_MOST_REASONS]]
    steps = [] if hang else list(_about_the_end(report))  # after a hang, it is only the timeout
    steps += list(dict.fromkeys(advice for _, advice in reasons if advice))[:_MOST_REMEDIES]
    if report.lost_steps is None:
        steps.append(
            "Set recorder.step when resuming. Without it the steps that a restart redoes are"
            " unknown, and count as productive."
        )
    bound = "at most " * bool(report.folded)  # folded events have no findings
    headline = (
        f"Net goodput is {bound}{percent(report.net_goodput)}: {duration(report.net_s)} of"
        f" {duration(report.wall_s)} became training"
    )
    doubtful = {each.id for each in unattributed(report.findings)}
    if unknown_s := sum(each.saving_s for each in fixes if each.finding in doubtful):
        headline += f", and {duration(unknown_s)} more could not be attributed"
    if hang and hang.ongoing:
        headline = f"The job is hung. {headline}"
    elif report.state == "failed":
        headline = f"The job failed. {headline}"
    why = why or ["No one cause took as much as 3% of the time"]
    return Verdict(f"{headline}.", why, steps, error)


def _is_latest(finding: Finding, report: Report) -> bool:
    return finding.attempt == report.attempts


def _why(fix: Fix) -> str:
    opening = f"{duration(fix.saving_s)} ({percent(fix.share)})"
    if fix.finding is None:
        return f"{opening} {fix.summary[:1].lower()}{fix.summary[1:]}"
    return f"{opening}: {fix.summary}"


def _error(report: Report) -> str | None:
    if report.state != "failed" or not report.faults:
        return None
    if (fault := report.faults[-1]).attempt != report.attempts:
        return None
    lines = fault_lines(fault, report)
    return f"{lines.what} {lines.exception}" if lines.exception else lines.what


def _about_the_end(report: Report) -> Iterator[str]:
    if report.state == "failed":
        if not report.faults or (fault := report.faults[-1]).attempt != report.attempts:
            yield "No rank recorded the failure: look in the output of the command that ran them."
            return
        where = f"rank {fault.rank}" + (f" on {fault.host}" if fault.host else "")
        if fault.advice:
            yield fault.advice
        elif fault.kind == "exception":
            yield f"Start with the exception on {where}."
        elif fault.kind != "aborted":
            yield (
                f"Find what ended {where}: look in the kernel's log for the OOM killer or a"
                " segfault, and in the scheduler's for a pre-emption."
            )
    elif report.state == "unknown" and report.attempts:
        yield "The job fell silent. Run this on its node, which may still hold its last events."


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
