"""What every view says of a fault, and of the state of the record."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stepring._words import counted, duration, percent, plain, ranges
from stepring.model.report import (
    HANG,
    RECOVERY,
    Fault,
    Finding,
    Parallelism,
    Rank,
    Report,
    SpanTotal,
    StackGroup,
    cause_words,
)

_MOST_AXES = 8
_ENDINGS = {"killed": "was killed", "aborted": "hung", "unknown": "died unseen"}
_LOSSES = {
    "dropped": "dropped at a full ring",
    "damaged": "damaged stretches of a ring",
    "missing": "missing from the journal, or waiting in a ring",
    "trimmed": "removed to stay under max_journal_mb, with no totals kept",
    "skipped_bytes": "unreadable bytes skipped",
    "bad_records": "bad lines left out of the import",
    "cut_off": "cut off among the ranks' traces",
    "doubled": "doubled, and counted once",
    "bad_names": "bad names",
    "bad_steps": "bad steps",
    "bad_attributes": "attributes cut or left out",
    "excess_names": "past the limit on names",
    "unpaired": "ends with no start",
    "out_of_order": "out of order",
    "rejected": "records rejected in export",
}


class FaultLines(NamedTuple):
    what: str
    exception: str | None
    cost: str | None


def fault_lines(fault: Fault, report: Report) -> FaultLines:
    # The error is then that of a rank which gave up waiting for this one.
    absent = fault.kind == "exception" and any(
        each.attempt == fault.attempt and fault.rank in each.ranks
        for each in report.findings
        if each.type == HANG and each.evidence.get("absent_ranks")
    )
    what = "hung" if absent else _ENDINGS.get(fault.kind, "failed")
    line = "The job" if fault.rank is None else f"Rank {fault.rank}"
    line += f" on {fault.host} {what}" if fault.host else f" {what}"
    if fault.step is not None:
        line += f" at step {fault.step}"
    if fault.open_spans:
        line += ", in " + " > ".join(fault.open_spans)
    if fault.kind == "aborted":
        line += ', so stepring ended the attempt (on_hang="abort")'
    elif victims := fault.victims:
        line += f", and took rank{'s' * (len(victims) > 1)} {ranges(victims)} with it"
    if fault.cause:
        line += f". Cause: {cause_words(fault.cause)}"
    error = fault.exception
    exception = f"{error.type}: {error.message}"[:400] if error and error.type else None
    if absent and exception:
        exception = f"The wait for it ended in {exception}"
    bill = fault.detection_s, fault.downtime_s, fault.restart_s, fault.reprocessing_s
    parts = [f"{part} {duration(s)}" for part, s in zip(RECOVERY, bill, strict=True) if s]
    if fault.lost_steps:
        parts.append(f"{counted(fault.lost_steps, 'step')} lost")
        if (updates := fault.lost_optimizer_steps) not in (None, fault.lost_steps):
            parts[-1] += f" ({counted(updates or 0, 'optimizer step')})"
    so_far = " so far" if fault.downtime_s is None else ""
    cost = f"It cost {duration(fault.cost_s)}{so_far}: {', '.join(parts)}." if parts else None
    return FaultLines(line + ".", exception, cost)


def fault_stacks(fault: Fault) -> list[StackGroup]:
    ranks = () if fault.rank is None else (fault.rank,)
    return [StackGroup(ranks, False, fault.stack)] if fault.stack else []


def finding_place(finding: Finding, attempts: int, most_ranges: int) -> str:
    steps = [each for each in finding.steps if each[0] >= 0]  # a hang may precede all steps
    shown = [f"{a:,}" if a == b else f"{a:,} to {b:,}" for a, b in steps[:most_ranges]]
    parts = []
    if steps:
        several = len(steps) > 1 or steps[0][0] != steps[0][1]
        more = f" and {len(steps) - len(shown):,} more" if len(steps) > len(shown) else ""
        parts.append(f"step{'s' * several} {', '.join(shown)}{more}")
    if attempts > 1 or not steps:
        parts.append(f"attempt {finding.attempt}")
    return " of ".join(parts)


def finding_details(finding: Finding, attempts: int) -> str:
    """Its cost, where it was, and how sure it is."""
    where = finding_place(finding, attempts, most_ranges=4)
    cost = f"Cost {'at most ' * finding.upper_bound}{duration(finding.cost_s)}"
    cost += " so far" * finding.ongoing
    opening = f"{cost}, in {where}" if finding.cost_s else f"In {where}"
    if finding.cause:
        opening += f". Cause: {cause_words(finding.cause)}"
    return f"{opening}. Confidence {percent(finding.confidence)}."


def record_details(report: Report) -> str:
    events = report.events
    losses = [f"{events[kind]:,} {words}" for kind, words in _LOSSES.items() if events[kind]]
    details = ", ".join([counted(events["recorded"], "event"), *(losses or ["none dropped"])])
    if (folded := report.folded) is None:
        return details
    step = f" (step {folded.until_step:,})" if folded.until_step is not None else ""
    details += (
        f". To stay under max_journal_mb, {folded.events:,} were folded into totals: there is"
        f" detail, and so findings, for the first {duration(folded.from_s)} and from"
        f" {duration(folded.until_s)}{step} on"
    )
    return details + ("" if folded.exact else ". Where recovery ended among them is an estimate")


def not_ok(rows: Sequence[SpanTotal]) -> str:
    counts = {"failed": sum(r.failed for r in rows), "aborted": sum(r.aborted for r in rows)}
    return ", ".join(f"{count:,} {status}" for status, count in counts.items() if count)


def rank_cells(row: Rank) -> list[str]:
    """Its last step, batches, median batch and wait for input."""
    step = "-" if row.step is None else f"{row.step:,}"
    return [step, f"{row.batches:,}", duration(row.batch_p50_s), duration(row.input_s)]


def spans_by_name(report: Report) -> dict[str, list[SpanTotal]]:
    by_name = defaultdict(list)
    for row in report.spans:
        by_name[row.name].append(row)
    return by_name


def layout_words(parallelism: Parallelism) -> str:
    axes = list(parallelism.layout.items())[:_MOST_AXES]
    return " x ".join(f"{plain(axis[:20])} {size:,}" for axis, size in axes)


def parallelism_sentences(parallelism: Parallelism) -> Iterator[str]:
    if parallelism.layout:
        yield f"The layout is {layout_words(parallelism)}."
    if parallelism.slowdown is None:
        yield "No steps could be replayed, so the cost of communication is unknown."
        return
    yield f"Steps took {parallelism.slowdown:.2f} times as long as with all at the usual pace."
    yield f"Communication that computing did not hide took {duration(parallelism.communication_s)}."
    if parallelism.bubble_s:
        yield f"The pipeline's bubble took {duration(parallelism.bubble_s)}."
