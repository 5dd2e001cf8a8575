"""What each fault cost."""

from collections.abc import Iterator, Sequence

from stepring.goodput._ledger import Ledger
from stepring.model import SECOND
from stepring.model.report import HANG, Fault, Finding
from stepring.run import ending_of


def bill_faults(ledger: Ledger, findings: Sequence[Finding]) -> Iterator[Fault]:
    """A collective that timed out is the fault of the rank that was absent from it.

    So is an abort, which is no one rank's if the hang names none.
    """
    hangs = {each.attempt: each for each in findings if each.type == HANG}
    stacks = {
        (each.attempt, rank): group.stack
        for each in findings
        if each.type == HANG
        for group in each.stacks
        if not group.workers
        for rank in group.ranks
    }
    entries = ledger.entries
    for number, entry in enumerate(entries, 1):
        if not entry.attempt.fault:
            continue
        endings, ranks = entry.attempt.endings, entry.attempt.ranks
        first = endings[0]
        culprits = [rank for rank in _held_up_by(hangs.get(number), first.how) if rank in ranks]
        unnamed = first.how == "aborted" and not culprits and len(ranks) > 1
        culprits = culprits or (list(ranks) if unnamed else [first.process.rank])
        cause = first if first.process.rank in culprits else ending_of(ranks[culprits[0]])
        own, resumed = entry.time, number < len(entries)
        later = entries[number].time if resumed else {"restart": 0, "reprocessing": 0}
        bill = own["detection"], own["downtime"] * resumed, later["restart"], later["reprocessing"]
        downtime_s, restart_s, reprocessing_s = (
            ns / SECOND if resumed else None for ns in bill[1:]
        )
        yield Fault(
            kind=first.how,
            attempt=number,
            rank=None if unnamed else cause.process.rank,
            host=None if unnamed else cause.process.host,
            time_ns=first.time_ns,
            step=cause.moment["step"],
            open_spans=tuple(cause.moment["open_spans"]),
            exception=first.exception,
            victims=tuple(sorted({each.process.rank for each in endings}.difference(culprits))),
            lost_steps=entry.lost_steps,
            lost_optimizer_steps=entry.lost_optimizer_steps,
            detection_s=own["detection"] / SECOND,
            downtime_s=downtime_s,
            restart_s=restart_s,
            reprocessing_s=reprocessing_s,
            cost_s=sum(bill) / SECOND,
            stack=None if unnamed else stacks.get((number, cause.process.rank)),
        )


def _held_up_by(hang: Finding | None, how: str) -> tuple[int, ...]:
    if hang is None:
        return ()
    named = hang.evidence.get("absent_ranks") or (how == "aborted" and hang.rank is not None)
    return hang.ranks if named else ()
