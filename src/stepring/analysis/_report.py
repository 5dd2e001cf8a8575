"""Builds the report: the dict that `stepring report --json` prints."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from stepring import _core
from stepring.analysis._attempts import Attempt, Use
from stepring.analysis._processes import SECOND, Process
from stepring.recording._status import ABORTED, FAILED, SKIPPED

SCHEMA = "stepring.report/1"

# If any of these is not 0, events are absent from the record.
_GAPS = ("dropped", "damaged", "missing", "trimmed", "skipped_bytes")
_FLAWS = ("bad_names", "bad_steps", "bad_attributes", "excess_names", "unpaired", "out_of_order")


def build_report(
    name: str, uses: list[Use], number: int, unreadable_bytes: int, rejected: Mapping[str, int]
) -> dict[str, Any]:
    """The report of use `number`, counted from 1. `rejected` is by stream."""
    use = uses[number - 1]
    attempts = use.attempts
    events = _event_counts(use.processes, unreadable_bytes)
    events["rejected"] = sum(rejected.get(process.stream, 0) for process in use.processes)
    return {
        "schema": SCHEMA,
        "run": name,
        "use": number,
        "uses": len(uses),
        "state": attempts[-1].state if attempts else "unknown",
        "ranks": sorted({rank for attempt in attempts for rank in attempt.ranks}),
        "attempts": len(attempts),
        "wall_s": _wall_seconds(attempts),
        "spans": _span_totals(use.processes),
        "faults": [
            _fault(index, attempt) for index, attempt in enumerate(attempts) if attempt.fault
        ],
        "events": events,
        "complete": not any(events[kind] for kind in _GAPS),
    }


def _seconds(nanoseconds: int | None) -> float | None:
    return None if nanoseconds is None else nanoseconds / SECOND


def _wall_seconds(attempts: list[Attempt]) -> float | None:
    if not attempts:
        return None
    return _seconds(max(attempt.last_ns for attempt in attempts) - attempts[0].first_ns)


def _event_counts(processes: list[Process], unreadable_bytes: int) -> dict[str, int]:
    counts = Counter(dict.fromkeys(("recorded", *_GAPS, *_FLAWS), 0))
    counts["skipped_bytes"] = unreadable_bytes
    for process in processes:
        counts.update(process.facts["losses"], recorded=process.facts["events"])
        if not process.running:  # or it is a write under way
            counts["skipped_bytes"] += process.facts["trailing_bytes"]
    return dict(counts)


def _span_totals(processes: list[Process]) -> list[dict[str, Any]]:
    durations: dict[tuple[int, str], _core.Durations] = defaultdict(_core.Durations)
    statuses: dict[tuple[int, str], Counter[int]] = defaultdict(Counter)
    for process in processes:
        for name, (by_status, ok) in process.facts["spans"].items():
            durations[process.rank, name].merge(ok)
            statuses[process.rank, name].update(dict(enumerate(by_status)))
    return [
        {
            "rank": rank,
            "name": name,
            "count": ok.count,
            "total_s": _seconds(ok.total),
            "p50_s": _seconds(ok.quantile(0.5)),
            "p99_s": _seconds(ok.quantile(0.99)),
            "failed": statuses[rank, name][FAILED],
            "skipped": statuses[rank, name][SKIPPED],
            "aborted": statuses[rank, name][ABORTED],
        }
        for (rank, name), ok in sorted(durations.items(), key=lambda item: item[0])
    ]


def _fault(index: int, attempt: Attempt) -> dict[str, Any]:
    first, *victims = attempt.endings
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
    }
