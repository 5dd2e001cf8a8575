"""Builds the report: the dict that `stepring report --json` prints."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from stepring import _core
from stepring.analysis._advice import checkpoint_advice
from stepring.analysis._attempts import Attempt, Use
from stepring.analysis._clocks import host_offsets
from stepring.analysis._endings import ending_of
from stepring.analysis._ledger import BUCKETS, RECOVERY, Entry, Ledger
from stepring.analysis._metrics import job_metrics
from stepring.analysis._processes import SECOND, Process
from stepring.recording._status import ABORTED, FAILED, SKIPPED

if TYPE_CHECKING:
    from stepring.analysis._diagnosis import Diagnosed

SCHEMA = "stepring.report/1"

# If any of these is not 0, events are absent from the record.
_GAPS = ("dropped", "damaged", "missing", "trimmed", "skipped_bytes", "bad_records")
_FLAWS = ("bad_names", "bad_steps", "bad_attributes", "excess_names", "unpaired", "out_of_order")
_IDLE = dict.fromkeys(("phase", "phase_age_s", "heard_age_s", "steps_per_s"))


class Reading(NamedTuple):
    """One use of a run, as it stood when it was read."""

    name: str
    number: int  # of the use, from 1
    uses: int
    use: Use
    ledger: Ledger
    unreadable_bytes: int  # of streams with no event left
    rejected: Mapping[str, int]  # by stream
    import_notes: Mapping[str, int]


def build_report(
    reading: Reading, diagnosed: "Diagnosed", devices: dict[str, Any]
) -> dict[str, Any]:
    use, ledger = reading.use, reading.ledger
    attempts, entries = use.attempts, ledger.entries
    events = _event_counts(use.processes, reading.unreadable_bytes)
    events["rejected"] = sum(reading.rejected.get(each.stream, 0) for each in use.processes)
    for kind in ("doubled", "out_of_order", "bad_records"):
        events[kind] = events.get(kind, 0) + reading.import_notes.get(kind, 0)
    spans = _span_totals(use.processes)
    return {
        "schema": SCHEMA,
        "run": reading.name,
        "use": reading.number,
        "uses": reading.uses,
        "state": attempts[-1].state if attempts else "unknown",
        "ranks": sorted({rank for attempt in attempts for rank in attempt.ranks}),
        "attempts": len(attempts),
        "wall_s": _seconds(ledger.wall_ns) if attempts else None,
        "goodput": ledger.goodput,
        "time_s": {bucket: _seconds(ledger.total(bucket)) for bucket in BUCKETS},
        "metrics": job_metrics(ledger),
        "per_rank": [
            row | diagnosed.activity.get(row["rank"], _IDLE) for row in _per_rank(attempts, spans)
        ],
        "spans": spans,
        "faults": [_fault(entries, i) for i, attempt in enumerate(attempts) if attempt.fault],
        "findings": diagnosed.findings,
        "diagnosis": diagnosed.summary,
        "checkpoint_advice": checkpoint_advice(ledger),
        **devices,
        "clock_offsets_s": host_offsets(use),
        "folded": _folded(use.processes, ledger),
        "events": events,
        "complete": not any(events[kind] for kind in _GAPS),
    }


def _seconds(nanoseconds: int | None) -> float | None:
    return None if nanoseconds is None else nanoseconds / SECOND


def _event_counts(processes: list[Process], unreadable_bytes: int) -> dict[str, int]:
    counts = Counter(dict.fromkeys(("recorded", *_GAPS, *_FLAWS), 0))
    counts["skipped_bytes"] = unreadable_bytes
    for process in processes:
        counts.update(process.facts["losses"], recorded=process.facts["events"])
        if not process.running:  # or it is a write under way
            counts["skipped_bytes"] += process.facts["trailing_bytes"]
    return dict(counts)


def _folded(processes: list[Process], ledger: Ledger) -> dict[str, Any] | None:
    """The period of which some process has kept only totals."""
    found = [(each, each.facts["folded"]) for each in processes if each.facts["folded"]]
    if not found or not ledger.entries:
        return None
    start_ns = ledger.entries[0].start_ns
    from_ns, first = min(((f["from_ns"] + p.shift_ns, f) for p, f in found), key=itemgetter(0))
    until_ns, last = max(((f["until_ns"] + p.shift_ns, f) for p, f in found), key=itemgetter(0))
    return {
        "events": sum(folded["events"] for _, folded in found),
        "from_s": _seconds(from_ns - start_ns),
        "until_s": _seconds(until_ns - start_ns),
        "from_step": first["from_step"],
        "until_step": last["until_step"],
        "exact": all(each.exact for entry in ledger.entries for each in entry.timelines),
    }


def _span_totals(processes: list[Process]) -> list[dict[str, Any]]:
    parts = defaultdict(list)
    for process in processes:
        for name, part in process.facts["spans"].items():
            parts[process.rank, name].append(part)
    rows = []
    for rank, name in sorted(parts):
        (by_status, ok), *others = parts[rank, name]
        if others:  # a rank that was restarted, or has children
            statuses, durations = zip(*parts[rank, name], strict=True)
            by_status, ok = [sum(each) for each in zip(*statuses, strict=True)], _core.Durations()
            for each in durations:
                ok.merge(each)
        rows.append(
            {
                "rank": rank,
                "name": name,
                "count": ok.count,
                "total_s": _seconds(ok.total),
                "p50_s": _seconds(ok.quantile(0.5)),
                "p99_s": _seconds(ok.quantile(0.99)),
                "failed": by_status[FAILED],
                "skipped": by_status[SKIPPED],
                "aborted": by_status[ABORTED],
            }
        )
    return rows


def _per_rank(attempts: list[Attempt], spans: list[dict[str, Any]]) -> list[dict[str, Any]]:
    totals = {(row["rank"], row["name"]): row for row in spans}
    latest = {rank: attempt for attempt in attempts for rank in attempt.ranks}
    rows = []
    for rank, attempt in sorted(latest.items()):
        process = attempt.ranks[rank]
        running = process.running and not attempt.superseded
        batches = totals.get((rank, "BATCH"), {})
        rows.append(
            {
                "rank": rank,
                "host": process.host,
                "state": "running" if running else ending_of(process).how,
                "step": process.facts["latest_step"],
                "batches": batches.get("count", 0),
                "batch_p50_s": batches.get("p50_s"),
                "device_time": _device_time([a.ranks[rank] for a in attempts if rank in a.ranks]),
                "input_s": totals.get((rank, "DATA"), {}).get("total_s", 0.0),
            }
        )
    return rows


def _device_time(processes: list[Process]) -> dict[str, float] | None:
    if not any(process.facts["device_time"] for process in processes):
        return None
    totals: Counter[str] = Counter()
    for process in processes:
        totals.update(process.facts["device_time"])
    seconds = {key.replace("_ns", "_s"): ns / SECOND for key, ns in totals.items()}
    return {"steps": sum(p.facts["device_steps"] for p in processes), **seconds}


def _fault(entries: list[Entry], index: int) -> dict[str, Any]:
    entry = entries[index]
    first, *victims = entry.attempt.endings
    bill: dict[str, int | None] = dict.fromkeys(RECOVERY)
    bill["detection"] = entry.time["detection"]
    for later in entries[index + 1 : index + 2]:
        bill["downtime"] = entry.time["downtime"]
        bill["restart"], bill["reprocessing"] = later.time["restart"], later.time["reprocessing"]
    return {
        "kind": first.how,
        "attempt": index + 1,
        "rank": first.process.rank,
        "host": first.process.host,
        "time_ns": first.time_ns,
        "step": first.moment["step"],
        "open_spans": first.moment["open_spans"],
        "exception": first.exception,
        "victims": sorted(victim.process.rank for victim in victims),
        "lost_steps": entry.lost_steps,
        **{f"{bucket}_s": _seconds(ns) for bucket, ns in bill.items()},
        "cost_s": _seconds(sum(filter(None, bill.values()))),
    }
