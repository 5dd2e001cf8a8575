"""Divides each attempt's time into training and losses, so that every second counts once."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from stepring.goodput._ledger import Entry, Ledger
from stepring.goodput._one_rank import BUCKET_OF
from stepring.model import SECOND
from stepring.model.report import HANG, AttemptTime, Claim, Finding


@dataclass(frozen=True)
class Losses:
    """In nanoseconds, so that they add up exactly."""

    ledger: Ledger
    attempts: list[Counter[str]]  # by key of `loss_s`, and under "productive" what is left of that
    findings: Counter[tuple[str, str | None]]  # by key and id: what they took from the buckets

    @property
    def net_goodput(self) -> float | None:
        wall_ns = self.ledger.wall_ns
        return sum(each["productive"] for each in self.attempts) / wall_ns if wall_ns else None

    @property
    def loss_s(self) -> dict[str, float]:
        return _lost_s(sum(self.attempts, Counter()))

    def timeline(self) -> Iterator[AttemptTime]:
        for entry, time in zip(self.ledger.entries, self.attempts, strict=True):
            net_s = time["productive"] / SECOND
            yield AttemptTime(entry.start_ns, entry.work_end_ns, entry.time, net_s, _lost_s(time))


def count_losses(ledger: Ledger, findings: Sequence[Finding], claims: Iterable[Claim]) -> Losses:
    """Its `ledger` runs on to the end of a hang that came after the last record."""
    hangs = [each for each in findings if each.type == HANG]
    ledger = ledger.until(max((each.end_ns for each in hangs), default=0))
    by_attempt = defaultdict(list)
    for claim in claims:
        by_attempt[claim.attempt].append(claim)
    losses = Losses(ledger, [], Counter())
    for number, entry in enumerate(ledger.entries, 1):
        left, lost = Counter(entry.time), Counter[str]()
        hung = [part for hang in hangs if hang.attempt == number for part in _hung(entry, hang)]
        for claim in [*hung, *_new_work(entry, by_attempt[number])]:
            wanted = round(claim.seconds * SECOND)
            # A gap that the diagnosis takes for other time may have been too short to be that.
            for bucket in (claim.bucket, *["productive"] * (claim not in hung)):
                taken = max(min(wanted, left[bucket]), 0)
                wanted -= taken
                left[bucket] -= taken
                lost["other" if claim.kind == "productive" else claim.kind] += taken
                losses.findings[claim.kind, claim.finding] += taken
        for each in findings:
            if each.type == "diverged" and each.attempt == number:
                taken = round(left["productive"] * _spoilt_share(entry, each))
                left["productive"] -= taken
                lost[each.type] += taken
                losses.findings[each.type, each.id] += taken
        losses.attempts.append(left + lost)
    return losses


def _new_work(entry: Entry, claims: list[Claim]) -> Iterator[Claim]:
    """Whatever befell steps that were being redone is `reprocessing` already."""
    redone_ns = entry.start_ns + entry.time["restart"] + entry.time["reprocessing"]
    taken_over = {BUCKET_OF[span] for span in entry.doers}
    for claim in claims:
        share = (claim.end_ns - redone_ns) / max(claim.end_ns - claim.start_ns, 1)
        if not entry.time["reprocessing"] or share >= 1:
            share = 1
        if share > 0 and claim.kind not in taken_over:
            yield claim._replace(seconds=claim.seconds * share)


def _spoilt_share(entry: Entry, diverged: Finding) -> float:
    """Of the attempt's training. Steps that a later one redid are `reprocessing` already."""
    first, last = diverged.steps[0][0], diverged.steps[-1][1]
    kept = max(1 - (entry.lost_steps or 0) / (last - first + 1), 0)
    training_ns = sum(each.completed.time_ns - each.redone.time_ns for each in entry.timelines)
    return min(kept * diverged.cost_s * SECOND / max(training_ns, 1), 1)


def _hung(entry: Entry, hang: Finding) -> Iterator[Claim]:
    """From the attempt's last bucket back to the one in which the lead rank stopped."""
    attempt, time = entry.attempt, entry.time
    left_ns = round(hang.cost_s * SECOND)
    after_ns = hang.end_ns - (entry.start_ns + sum(time.values()) - time["downtime"])
    stopped_in = {"DATA": "input", **BUCKET_OF}.get(hang.phase or "", "other")
    inside_ns = attempt.lead.last_ns - hang.start_ns if attempt.lead.rank in hang.ranks else 0
    limits = [("downtime", after_ns), ("detection", left_ns), (stopped_in, inside_ns)]
    limits.append(("other", left_ns))
    if not entry.batches.count:
        limits += [("startup", left_ns), ("restart", left_ns)]
    for bucket, limit_ns in limits:
        if (ns := min(left_ns, limit_ns, time[bucket])) > 0:
            left_ns -= ns
            yield Claim(HANG, bucket, hang.start_ns, hang.end_ns, ns / SECOND, finding=hang.id)


def _lost_s(time: Counter[str]) -> dict[str, float]:
    return {key: ns / SECOND for key, ns in time.most_common() if key != "productive"}
