"""What to fix first, by the time that it would win back."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from stepring._words import counted, duration
from stepring.goodput._losses import Losses
from stepring.model import SECOND
from stepring.model.report import HANG, RECOVERY, CheckpointAdvice, Fault, Finding, Fix, loss_words

LEAST_SHARE = 0.01
NOTABLE_SHARE = 0.03

_LONG_S = 30.0  # a launcher, Python and a framework take up to about this long to start again
_ADVICE = {
    "input": "Speed up the loader: more workers, prefetching, or less work for each item. On a GPU"
    " this figure is an upper bound, since the wait may hide queued device work.",
    "checkpoint": "Save in the background, or less often.",
    "validation": "Validate less often, or on fewer samples.",
    "startup": "Start-up is paid once, so it matters less in a longer run. Spans around its parts"
    " will show what takes the time.",
    "other": "Look under Spans for what runs between batches or after the last one.",
}
_AFTER_FAULTS = {
    "detection": "Ranks waited {} on a fault. Shorten the collective timeout or the health check.",
    "downtime": "The job was down for {} at a time. Have the launcher restart it, and keep a spare"
    " node.",
    "restart": "Getting back to the first batch took {} at a time. Cache compilation, and load in"
    " parallel.",
}
_Part = tuple[str, float, str, str, str | None]  # a Fix, without its share


def rank_fixes(
    losses: Losses,
    findings: Sequence[Finding],
    faults: Sequence[Fault],
    checkpoints: CheckpointAdvice,
    *,
    device_time: bool,
) -> tuple[Fix, ...]:
    """A hang that lasts, or ended the job, comes first: it costs all the time that was to come."""
    wall_s, left = losses.ledger.wall_ns / SECOND, defaultdict(float, losses.loss_s)
    last = len(losses.attempts)
    lasting = {f.id for f in findings if f.ongoing or (f.type == HANG and f.attempt == last)}
    parts = [*_of_findings(losses, findings, lasting)]
    left["startup"] += left["warmup"]
    if device_time:  # the host's wait takes in the device's work, so the finding is the truer word
        costs = (each.cost_s for each in findings if each.bucket == "input")
        left["input"] = min(left["input"], max(costs, default=0))
    parts += _buckets(left, findings)
    if seconds := sum(left[bucket] for bucket in RECOVERY):
        advice = _after_faults(left, faults, checkpoints, last)
        parts.append(("recovery", seconds, _recovery(losses, faults), advice, None))
    return tuple(
        Fix(kind, seconds, seconds / wall_s, summary, advice, finding)
        for kind, seconds, summary, advice, finding in sorted(
            parts, key=lambda part: (part[4] not in lasting, -part[1])
        )
        if seconds >= LEAST_SHARE * wall_s or finding in lasting
    )


def _of_findings(losses: Losses, findings: Sequence[Finding], lasting: set[str]) -> Iterator[_Part]:
    """Small ones of a type make one fix, or a pause on each of many ranks would make none."""
    listed: dict[object, Finding] = {(f.type, f.id): f for f in findings if f.bucket is None}
    small = defaultdict(list)
    for key, ns in losses.findings.most_common():
        each = listed.get(key)
        if ns and each and (each.id in lasting or ns >= NOTABLE_SHARE * losses.ledger.wall_ns):
            yield each.type, ns / SECOND, each.summary, each.advice, each.id
        elif ns and key[1] is not None:
            small[key[0]].append((ns, each))  # which is None past the report's limit on findings
    for kind, alike in small.items():
        if first := next((each for _, each in alike if each), None):
            opening = f"{len(alike):,} small {kind.replace('_', ' ')} findings, such as: "
            summary = opening * (len(alike) > 1) + first.summary
            yield kind, sum(ns for ns, _ in alike) / SECOND, summary, first.advice, first.id


def _buckets(left: dict[str, float], findings: Sequence[Finding]) -> Iterator[_Part]:
    """A finding that explains most of a bucket has the better advice."""
    for bucket, advice in _ADVICE.items():
        if not left[bucket]:
            continue
        summary = f"{loss_words(bucket).capitalize()}."
        about = [f for f in findings if bucket in (f.bucket, (f.phase or "").lower())]
        about = [f for f in about if f.bucket or bucket in ("checkpoint", "validation")]
        telling = [f for f in about if f.cost_s >= left[bucket] / 2 and not f.ongoing]
        if best := min(telling, key=lambda each: each.cost_s, default=None):  # the most specific
            yield bucket, left[bucket], best.summary, best.advice or advice, best.id
        else:
            yield bucket, left[bucket], summary, advice, None


def _recovery(losses: Losses, faults: Sequence[Fault]) -> str:
    lost = losses.ledger.lost_steps
    cause = counted(len(faults), "fault") if faults else "stopping and resuming"
    return f"Lost to {cause}" + (f", with {counted(lost, 'step')} done again." if lost else ".")


def _after_faults(
    left: dict[str, float], faults: Sequence[Fault], checkpoints: CheckpointAdvice, attempts: int
) -> str:
    worst = max(RECOVERY, key=left.__getitem__)
    each_s = left[worst] / max(len(faults) if worst == "detection" else attempts - 1, 1)
    if worst != "reprocessing" and each_s >= _LONG_S:
        return _AFTER_FAULTS[worst].format(duration(each_s))
    if worst == "reprocessing" and not checkpoints.checkpoints:
        return "Save checkpoints inside `with recorder.checkpoint()` to get advice on how often."
    best_s, current_s = checkpoints.interval_s, checkpoints.current_interval_s
    if worst == "reprocessing" and (best_s is None or best_s < (current_s or 0)):
        return "Redoing steps cost the most of that. Checkpoint more often."
    if not faults:
        return "Each resumption was quick, so only fewer stops would win this back."
    mean = duration(fmean(each.cost_s for each in faults))
    return f"A fault cost {mean} in all, so fix what failed before tuning the recovery."
