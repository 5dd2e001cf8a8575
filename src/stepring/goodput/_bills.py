"""What each fault cost."""

from collections.abc import Iterator

from stepring.goodput._ledger import Ledger
from stepring.model import SECOND
from stepring.model.report import Fault


def bill_faults(ledger: Ledger) -> Iterator[Fault]:
    entries = ledger.entries
    for number, entry in enumerate(entries, 1):
        if not entry.attempt.fault:
            continue
        first, *victims = entry.attempt.endings
        own, resumed = entry.time, number < len(entries)
        later = entries[number].time if resumed else {"restart": 0, "reprocessing": 0}
        bill = own["detection"], own["downtime"] * resumed, later["restart"], later["reprocessing"]
        downtime_s, restart_s, reprocessing_s = (
            ns / SECOND if resumed else None for ns in bill[1:]
        )
        yield Fault(
            kind=first.how,
            attempt=number,
            rank=first.process.rank,
            host=first.process.host,
            time_ns=first.time_ns,
            step=first.moment["step"],
            open_spans=tuple(first.moment["open_spans"]),
            exception=first.exception,
            victims=tuple(sorted(victim.process.rank for victim in victims)),
            lost_steps=entry.lost_steps,
            detection_s=own["detection"] / SECOND,
            downtime_s=downtime_s,
            restart_s=restart_s,
            reprocessing_s=reprocessing_s,
            cost_s=sum(bill) / SECOND,
        )
