"""The faults, the ranks and the spans."""

from collections import defaultdict
from statistics import median, mode
from xml.etree.ElementTree import Element

from stepring._words import duration
from stepring.model.report import Fault, Rank, SpanTotal
from stepring.views import (
    checkpoint_interval,
    fault_lines,
    fault_stacks,
    not_ok,
    rank_cells,
    spans_by_name,
)
from stepring.views.html._data import PageData
from stepring.views.html._markup import Child, cut, note, section, sentence, sortable, table, tag
from stepring.views.html._stacks import stacks

_MOST_FAULTS = 20
_MOST_RANKS_NAMED = 64  # by one finding
_RANKS_IN_VIEW, _RANKS_PRINTED = 10, 32
_MOST_NAMES = 200
_TRACEBACK_LINES = 40
_LONGEST_TRACEBACK_LINE = 160
_FAULTS_UNFOLDED = 5


def faults(page: PageData) -> Element | None:
    every = page.report.faults
    if not every:
        return None
    shown = [_fault(page, fault) for fault in reversed(every[-_MOST_FAULTS:])]
    latest, earlier = shown[:_FAULTS_UNFOLDED], shown[_FAULTS_UNFOLDED:]
    return section(
        "faults",
        "Faults",
        latest,
        tag("details", tag("summary", f"{len(earlier)} earlier"), earlier) if earlier else None,
        _left_out("latest", len(shown), len(every)),
        note(checkpoint_interval(page.report)),
    )


def _fault(page: PageData, fault: Fault) -> Element:
    fatal = page.report.state == "failed" and fault is page.report.faults[-1]
    lines = fault_lines(fault, page.report)
    when = f"at {duration(max(page.elapsed(fault.time_ns), 0))}"
    return tag(
        "article.fault-entry",
        tag("h3", f"Attempt {fault.attempt}", tag("span", when)),
        tag(
            "div",
            tag("p", sentence(lines.what)),
            tag("p.exception", sentence(lines.exception)) if lines.exception else None,
            tag("p.advice", lines.cost) if lines.cost else None,
            tag("p.advice", sentence(fault.advice)) if fault.advice else None,
            stacks(fault_stacks(fault), brief=fault is not page.report.faults[-1]),
            _traceback(fault.exception and fault.exception.stacktrace, unfolded=fatal),
        ),
    )


def _traceback(text: object, *, unfolded: bool) -> Element | None:
    if not text:
        return None
    lines = str(text).rstrip().split("\n")
    shown = [cut(line, _LONGEST_TRACEBACK_LINE) for line in lines[-_TRACEBACK_LINES:]]
    title = "Traceback" if len(shown) == len(lines) else f"Traceback, last {len(shown)} lines"
    state = {"open": ""} if unfolded else {}
    return tag("details", tag("summary", title), tag("pre", "\n".join(shown)), **state)


def ranks(page: PageData) -> Element | None:
    report = page.report
    if not (rows := list(report.per_rank)):
        return None
    named: dict[int, dict[str, None]] = defaultdict(dict)
    for finding in report.findings:
        few = len(finding.ranks) < min(len(rows), _MOST_RANKS_NAMED + 1)
        for rank in {finding.rank, *finding.ranks * few}:
            if rank is not None:
                named[rank][finding.type.replace("_", " ")] = None
    for fault in report.faults:
        if fault.rank is not None:
            named[fault.rank]["fault"] = None
    remarks = [
        note(
            "Own input wait is that rank's time in DATA, with start-up and redone steps, whether"
            " or not it held the job up. Click a heading to sort."
        )
    ]
    if len(rows) > _RANKS_IN_VIEW:
        kept, usual = set(page.charts.notable), mode(row.state for row in rows)
        rows = [row for row in rows if row.rank in kept]
        rows.sort(key=lambda row: (row.rank not in named, row.state == usual))
        how = "Any that are named, or in an unusual state, come first."
        if len(rows) < len(report.per_rank):
            how += f" The page holds {len(rows):,}, and sorts only them: those, and the latest."
        remarks.append(note(f"{len(report.per_rank):,} ranks. {how}"))
    if len(rows) > _RANKS_PRINTED:
        remarks.append(tag("p.note.printed", f"The first {_RANKS_PRINTED} are printed."))
    headings = ("Rank", "Host", "State", "Named in")
    figures = ("Last step", "Batches", "Batch p50", "Own input wait")
    lines = [_rank(row, ", ".join(named.get(row.rank, ()))) for row in rows]
    return section("ranks", "Ranks", table((*headings, *figures), lines, words=4), remarks)


def _rank(row: Rank, named_in: str) -> list[Child]:
    state = row.state
    if row.phase is not None:
        state += f", {duration(row.phase_age_s)} in {cut(row.phase, 40)}"
    values = row.step, row.batches, row.batch_p50_s, row.input_s
    return [
        str(row.rank),
        cut(row.host or "-", 64),
        state,
        tag("b.bad", cut(named_in, 40)) if named_in else "-",
        *map(sortable, rank_cells(row), values),
    ]


def spans(page: PageData) -> Element | None:
    if not (names := spans_by_name(page.report)):
        return None
    longest = sorted(names.values(), key=lambda rows: -max(row.all_s for row in rows))
    lines = [_span(rows) for rows in longest[:_MOST_NAMES]]
    headings = ("Span", "Ranks", "Count", "Total", "p50", "p99", "Longest total", "Not ok")
    return section(
        "spans",
        "Spans",
        table(headings, lines),
        note(
            "Count, total, p50 and p99 are medians over the ranks that have the span. Only the"
            " totals include the spans that were not ok."
        ),
        _left_out("longest", len(lines), len(names)),
    )


def _span(rows: list[SpanTotal]) -> list[Child]:
    def middle(key: str) -> float | None:
        known = [getattr(row, key) for row in rows if row.count or key == "all_s"]
        return median(known) if known else None

    most = max(rows, key=lambda row: row.all_s)
    longest = f"{duration(most.all_s)} on rank {most.rank}" if most.all_s else "-"
    return [
        tag("code", cut(most.name)),
        sortable(f"{len(rows):,}", len(rows)),
        sortable(f"{middle('count') or 0:,.0f}", middle("count")),
        *(sortable(duration(middle(key)), middle(key)) for key in ("all_s", "p50_s", "p99_s")),
        sortable(longest, most.all_s),
        not_ok(rows) or "-",
    ]


def _left_out(which: str, shown: int, total: int) -> Element | None:
    if shown == total:
        return None
    return note(f"The {which} {shown:,} of {total:,}.")
