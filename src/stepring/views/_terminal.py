"""The report, for a terminal."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from stepring._words import counted, duration, percent, plain
from stepring.model import STANDARD_SPANS
from stepring.model.report import (
    HANG,
    RECOVERY,
    Fault,
    Report,
    SpanTotal,
    StackGroup,
    group_title,
    stack_groups,
    stack_lines,
)
from stepring.views._devices import GPU_HEADINGS, device_sentences, gpu_cells, notable_gpus
from stepring.views._sentences import (
    fault_lines,
    fault_stacks,
    finding_details,
    not_ok,
    parallelism_sentences,
    rank_cells,
    record_details,
    spans_by_name,
)
from stepring.views._styles import NOTABLE, SEVERE, styled_state
from stepring.views._verdict import checkpoint_interval, judge
from stepring.views._work import work_sentences

_MOST_RANKS_APART = 4
_MOST_NAMES = 25
_MOST_RANKS = 8
_MOST_GPUS = 8
_MOST_FAULTS = 10
_MOST_FINDINGS = 6
_MOST_STACKS = 3
_FRAMES_OF_ODDEST, _FRAMES_OF_OTHERS = 6, 3
_BAR_WIDTH = 40
_LONGEST_KIND = 20
_FAULTY = (*RECOVERY, HANG)


def render_report(report: Report) -> RenderableType:
    sections = (
        _heading,
        _verdict,
        _time,
        _work,
        _parallelism,
        _findings,
        _faults,
        _ranks,
        _devices,
        _spans,
    )
    return Group(*(part for section in sections for part in section(report)), "", _record(report))


def _labelled(rows: Iterable[tuple[str, Text]]) -> Table:
    """Text that wraps clear of its label."""
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(Text(plain(label)), text)
    return table


def _table(*headings: str) -> Table:
    table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left", overflow="fold")
    return table


def _heading(report: Report) -> Iterator[Text]:
    yield Text.assemble(
        (plain(report.run), "bold"),
        "  ",
        styled_state(report.state),
        f"  {counted(len(report.ranks), 'rank')}, {counted(report.attempts, 'attempt')}, ",
        duration(report.wall_s),
    )
    if report.uses > 1:
        yield Text(
            f"This name was used for {report.uses} jobs, and this is number {report.use}."
            f" See another with --use 1 to --use {report.uses}.",
            "yellow",
        )


def _verdict(report: Report) -> Iterator[RenderableType]:
    verdict = judge(report)
    yield Text(f"\n{verdict.headline}", "bold")
    if verdict.error:
        yield Text(plain(verdict.error), "red")
    if not report.complete:
        yield Text("The record is incomplete, so these figures cover only what was kept.", "red")
    yield _labelled(
        ("" if index else label, Text(plain(line)))
        for label, lines in (("Why", verdict.why), ("Next", verdict.next))
        for index, line in enumerate(lines)
    )


def _time(report: Report) -> Iterator[RenderableType]:
    if not report.wall_s or not report.batches:
        return
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    for justify in ("left", "right", "right", "left"):
        table.add_column(justify=justify, no_wrap=True)
    parts = [("training", report.net_s, "green")]
    parts += [(k, s, "red" if k in _FAULTY else "yellow") for k, s in report.loss_s.items()]
    for name, seconds, style in parts:
        share = seconds / report.wall_s
        bar = Text("#" * round(share * _BAR_WIDTH), style)
        table.add_row(Text(plain(name[:_LONGEST_KIND])), duration(seconds), percent(share), bar)
    yield Text("\nWhere the time went", "bold")
    yield table
    if (gross := percent(report.goodput or 0)) != percent(report.net_goodput or 0):
        yield Text(f"  Goodput is {gross} if all time in completed steps counts.", "dim")


def _work(report: Report) -> Iterator[RenderableType]:
    if sentences := list(work_sentences(report)):
        yield Text("\nThroughput and readings", "bold")
        for sentence in sentences:
            yield Padding.indent(Text(sentence), 2)


def _parallelism(report: Report) -> Iterator[RenderableType]:
    if report.parallelism is not None:
        yield Text("\nParallelism", "bold")
        for sentence in parallelism_sentences(report.parallelism):
            yield Padding.indent(Text(sentence), 2)


def _findings(report: Report) -> Iterator[RenderableType]:
    findings, notes = report.findings, report.diagnosis.notes
    if not findings and not notes:
        return
    yield Text("\nFindings", "bold")
    advised = set(judge(report).next)
    rows = []
    for finding in findings[:_MOST_FINDINGS]:
        severity = finding.severity
        style = "red" if severity >= SEVERE else "yellow" if severity >= NOTABLE else ""
        text = Text.assemble((plain(finding.summary), style), "\n")
        text.append(finding_details(finding, report.attempts), "dim")
        if finding.advice and finding.advice not in advised:
            advised.add(finding.advice)
            text.append("\n" + plain(finding.advice))
        rows.append((finding.type, text + _stacks(stack_groups(finding))))
    if rows:
        yield _labelled(rows)
    if more := findings[_MOST_FINDINGS:]:
        yield Text(f"  and {counted(len(more), 'more finding')}: see --json", "dim")
    for note in notes:
        yield Padding.indent(Text(plain(note), "dim"), 2)


def _stacks(groups: Sequence[StackGroup]) -> Text:
    text = Text()
    for index, group in enumerate(groups[:_MOST_STACKS]):
        text.append(f"\n{group_title(group)}:")
        for line in stack_lines(group.stack, _FRAMES_OF_OTHERS if index else _FRAMES_OF_ODDEST):
            text.append(f"\n{'>' if line.own else ' '} {line.text}", "bold" if line.own else "dim")
    if more := len(groups[_MOST_STACKS:]):
        text.append(f"\nand {counted(more, 'more stack')}: see --json", "dim")
    return text


def _faults(report: Report) -> Iterator[RenderableType]:
    faults = report.faults
    if not faults:
        return
    yield Text("\nFaults", "bold")
    if len(faults) > _MOST_FAULTS:
        yield Text(f"  The last {_MOST_FAULTS} of {len(faults):,}; --json has them all.", "dim")
    yield _labelled((f"Attempt {f.attempt}", _fault(f, report)) for f in faults[-_MOST_FAULTS:])
    yield Padding.indent(Text(checkpoint_interval(report)), 2)


def _fault(fault: Fault, report: Report) -> Text:
    lines = fault_lines(fault, report)
    text = Text(plain(lines.what))
    if lines.exception:
        text.append("\n" + plain(lines.exception), "red")
        if fault.exception and fault.exception.stacktrace:
            text.append("\n--json has its traceback.", "dim")
    if lines.cost:
        text.append("\n" + lines.cost)
    if fault.advice:
        text.append("\n" + plain(fault.advice))
    return text + _stacks(fault_stacks(fault))


def _ranks(report: Report) -> Iterator[RenderableType]:
    rows = report.per_rank
    if not rows:
        return
    table = _table("rank", "host", "state", "last step", "batches", "batch p50", "own input wait")
    # With many, those that did not finish and those that waited longest for input come first.
    by_priority = sorted(rows, key=lambda row: (row.state in ("finished", "running"), -row.input_s))
    for row in sorted(by_priority[:_MOST_RANKS], key=lambda row: row.rank):
        table.add_row(str(row.rank), Text(plain(row.host or "-")), row.state, *rank_cells(row))
    yield Text("\nRanks", "bold")
    yield table
    if len(rows) > _MOST_RANKS:
        yield Text(f"  and {counted(len(rows) - _MOST_RANKS, 'more rank')}: see --json", "dim")


def _devices(report: Report) -> Iterator[RenderableType]:
    gpus, sentences = notable_gpus(report, _MOST_GPUS), list(device_sentences(report))
    if gpus or sentences:
        yield Text("\nDevices", "bold")
    if gpus:
        table = _table(GPU_HEADINGS[0], *map(str.lower, GPU_HEADINGS[1:]))
        for gpu in gpus:
            table.add_row(*map(Text, gpu_cells(gpu)))
        yield table
    if more := len(report.devices) - len(gpus):
        yield Text(f"  and {counted(more, 'more GPU')}: see --json", "dim")
    for sentence in sentences:
        yield Padding.indent(Text(sentence), 2)


def _spans(report: Report) -> Iterator[RenderableType]:
    if not (by_name := spans_by_name(report)):
        return
    own = sorted(
        by_name.keys() - STANDARD_SPANS, key=lambda n: (-sum(r.all_s for r in by_name[n]), n)
    )
    names = [name for name in STANDARD_SPANS if name in by_name] + own

    table = _table("span", "rank", "ok", "total", "p50", "p99", "not ok")
    for name in names[:_MOST_NAMES]:
        for index, (rank, row) in enumerate(_rows_to_show(by_name[name])):
            table.add_row(
                Text("" if index else plain(name)),
                rank,
                f"{row.count:,}",
                *map(duration, (row.all_s, row.p50_s, row.p99_s)),
                not_ok([row]),
            )
    yield Text("\nSpans", "bold")
    yield table
    if len(names) > _MOST_NAMES:
        yield Text(f"  and {counted(len(names) - _MOST_NAMES, 'more name')}: see --json", "dim")


def _rows_to_show(rows: list[SpanTotal]) -> list[tuple[str, SpanTotal]]:
    """Every rank if they are few; else the typical one and the one that took longest."""
    if len(rows) <= _MOST_RANKS_APART:
        return [(str(row.rank), row) for row in rows]
    middle = median(row.all_s for row in rows)
    typical = min(rows, key=lambda row: abs(row.all_s - middle))
    longest = max(rows, key=lambda row: row.all_s)
    return [(f"median {typical.rank}", typical), (f"most {longest.rank}", longest)]


def _record(report: Report) -> Text:
    verdict = ("complete", "green") if report.complete else ("incomplete", "bold red")
    return Text.assemble("The record is ", verdict, f": {record_details(report)}.")
