"""What a report comes to: the verdict, why, and what to do next."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from stepring._words import counted, duration, percent
from stepring.analysis._ledger import RECOVERY

Report = dict[str, Any]

_NOTABLE_SHARE = 0.03
_IN_BUCKETS = ("input_bound", "checkpoint_pressure")  # findings that a bucket already tells of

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


def judge(report: Report) -> Verdict:
    if not report["metrics"]["training_batch_count"] or report["goodput"] is None:
        steps = list(_about_the_end(report))
        if report["state"] == "finished":
            steps.append('Put each training step in `with recorder.span("BATCH")` to get goodput.')
        return Verdict("No training batch has been completed.", [], steps)

    time, wall = report["time_s"], report["wall_s"]
    costs = {cause: sum(time[bucket] for bucket in each[0]) for cause, each in _CAUSES.items()}
    notable = [
        cause
        for cause in sorted(costs, key=costs.__getitem__, reverse=True)[:3]
        if costs[cause] >= _NOTABLE_SHARE * wall
    ]
    telling = [
        finding
        for finding in report["findings"]
        if finding["type"] == "hang"
        or (finding["cost_s"] >= _NOTABLE_SHARE * wall and finding["type"] not in _IN_BUCKETS)
    ][:3]
    reasons = [
        (
            cost := costs[cause],
            f"{duration(cost)} ({percent(cost / wall)}) "
            + (_recovery(report) if cause == "recovery" else _CAUSES[cause][1]),
        )
        for cause in notable
    ]
    reasons += [
        (math.inf if f["type"] == "hang" else f["cost_s"], _blame(f, wall)) for f in telling
    ]
    why = [line for _, line in sorted(reasons, key=lambda reason: -reason[0])]
    steps = list(_about_the_end(report))
    for finding in telling[:2]:
        steps.append(finding["advice"])
    for cause in notable[: 2 - len(telling[:1])]:
        steps += _after_restarts(report) if cause == "recovery" else [_CAUSES[cause][2]]
    if report["metrics"]["training_lost_step_count"] is None:
        steps.append(
            "Set recorder.step when resuming. Without it the steps that a restart redoes are"
            " unknown, and count as productive."
        )
    headline = (
        f"Goodput is {percent(report['goodput'])}: {duration(time['productive'])} of"
        f" {duration(wall)} moved training forward."
    )
    if telling and telling[0]["ongoing"]:
        headline = f"The job is hung. {headline}"
    steps = list(dict.fromkeys(filter(None, steps)))
    return Verdict(headline, why or ["No one cause took as much as 3% of the time"], steps)


def _blame(finding: dict[str, Any], wall: float) -> str:
    summary, cost = finding["summary"].rstrip("."), finding["cost_s"]
    if finding["type"] == "hang":
        return str(summary)
    return f"{duration(cost)} ({percent(min(cost / wall, 1))}): {summary}"


def _recovery(report: Report) -> str:
    faults, lost = len(report["faults"]), report["metrics"]["training_lost_step_count"]
    cause = counted(faults, "fault") if faults else "stopping and resuming"
    return f"lost to {cause}" + (f", with {counted(lost, 'step')} done again" if lost else "")


def _about_the_end(report: Report) -> Iterator[str]:
    hung = any(
        f["type"] == "hang" and f["attempt"] == report["attempts"] for f in report["findings"]
    )
    if report["state"] == "failed" and not hung:  # after a hang, the fault is only the timeout
        fault = report["faults"][-1]
        where = f"rank {fault['rank']}" + (f" on {fault['host']}" if fault["host"] else "")
        if fault["kind"] == "exception":
            yield f"Start with the exception on {where}; --json has its traceback."
        else:
            yield (
                f"Find what ended {where}: look in the kernel's log for the OOM killer or a"
                " segfault, and in the scheduler's for a pre-emption."
            )
    elif report["state"] == "unknown" and report["attempts"]:
        yield "The job fell silent. Run this on its node, which may still hold its last events."


def _after_restarts(report: Report) -> Iterator[str]:
    time, advice = report["time_s"], report["checkpoint_advice"]
    worst = max(RECOVERY, key=time.__getitem__)
    if worst == "detection":
        yield "Ranks waited long on a fault. Shorten the collective timeout or the health check."
    elif worst == "downtime":
        yield "The job was down for long. Have the launcher restart it, and keep a spare node."
    elif worst == "restart":
        yield "Getting back to the first batch is slow. Cache compilation, and load in parallel."
    elif not advice["checkpoints"]:
        yield "Save checkpoints inside `with recorder.checkpoint()` to get advice on how often."
    elif not advice["enough_evidence"] or advice["interval_s"] < advice["current_interval_s"]:
        yield "Redoing steps cost the most of that. Checkpoint more often."


def checkpoint_interval(report: Report) -> str:
    advice = report["checkpoint_advice"]
    evidence = counted(advice["faults"], "fault")
    evidence += " and " + counted(advice["checkpoints"], "timed checkpoint")
    if not advice["enough_evidence"]:
        return f"With {evidence}, there is too little evidence to advise a checkpoint interval."
    return (
        f"Checkpoint every {duration(advice['interval_s'])}"
        f" ({counted(advice['interval_steps'], 'step')}), not every"
        f" {duration(advice['current_interval_s'])}, to save about {duration(advice['saving_s'])}"
        f" in a run like this. That rests on {evidence} of {duration(advice['cost_s'])} each."
    )
