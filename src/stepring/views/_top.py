"""One frame of `stepring top`, from a report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median, median_low
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from stepring._words import counted, duration, percent, plain, rate
from stepring.model.report import HANG, Finding, Rank, Report, stack_place
from stepring.views._sentences import fault_lines, layout_words
from stepring.views._styles import SEVERE, styled_state

_HEALTHY = ("running", "finished", "stopped")
_MOST_FIXES = 3
_ROOMY = 16  # lines
_UNSEEN = "not seen"
_HEADINGS = ("rank", "host", "step", "steps/s", "phase", "for", "heard", "")
_TEXT_COLUMNS = (1, 4, 7)  # which are set to the left, and give way in a narrow terminal
_KEYS = "q quit   arrows, space, b scroll   s order by {}"


class _Row(NamedTuple):
    of: Rank
    priority: int  # the lowest is shown first
    note: str


class Selection(NamedTuple):
    """Which ranks the user has asked to see."""

    ranks: Sequence[range] = ()  # none for all
    by_rank: bool = False
    first: int = 0


class Frame(NamedTuple):
    lines: list[Text]
    first: int = 0  # `Selection.first`, within bounds
    page: int = 1


def parse_ranks(text: str) -> list[range]:
    chosen = []
    for part in text.split(","):
        ends = [end.strip() for end in part.split("-")]
        numbers = [int(end) for end in ends if end.isdecimal() and len(end) < 10]
        if len(numbers) != len(ends) or len(ends) > 2 or numbers[0] > numbers[-1]:
            raise ValueError(f"--ranks takes numbers and ranges, such as 0-7,12, not {part[:40]!r}")
        chosen.append(range(numbers[0], numbers[-1] + 1))
    return chosen


def waiting_frame(console: Console, cause: str) -> Frame:
    waiting = Text("Waiting for the run to begin.", "bold")
    return Frame([waiting, *Text(plain(cause), "dim").wrap(console, console.width)])


def top_frame(console: Console, report: Report, selection: Selection, *, live: bool) -> Frame:
    """It fits the console, except that a still frame has every rank that was asked for."""
    if not report.per_rank:
        return waiting_frame(console, f"{report.run} has no events yet.")
    everyone = _rows(report)
    rows = [
        row
        for row in everyone
        if not selection.ranks or any(row.of.rank in each for each in selection.ranks)
    ]
    # Findings take a third of the screen, or what the ranks leave.
    room = max(console.height // 3, console.height - len(rows) - 9)
    lines = [*_heading(report, console.height), Text(), *_problems(console, report, room), Text()]

    page = max(console.height - len(lines) - 2, 1)  # less the headings, and the keys or a prompt
    crowded = len(rows) > page and (live or not selection.ranks)
    page = max(page - 1, 1) if crowded else len(rows)
    if crowded and not selection.by_rank:
        rows.sort(key=_priority)
    first = max(min(selection.first, len(rows) - page), 0)
    if rows:
        lines += _table(rows[first : first + page], console.width)
    else:
        lines.append(Text(f"--ranks matches no rank; the last is {everyone[-1].of.rank}."))
    if crowded:
        lines.append(
            Text(_the_rest([row.of for row in rows[:first] + rows[first + page :]]), "dim")
        )
    if live:
        keys = _KEYS.format("need" if selection.by_rank else "rank") if crowded else "q quit"
        place = f"   {first + 1:,}-{first + page:,} of {len(rows):,}" if crowded else ""
        lines.append(Text(keys + place, "dim"))
    for line in lines:
        line.truncate(console.width, overflow="ellipsis")
    return Frame(lines, first, max(page, 1))


def _heading(report: Report, height: int) -> Iterator[Text]:
    rows = report.per_rank
    yield Text.assemble(
        (_shortened(plain(report.run), 32), "bold"),
        "  ",
        styled_state(report.state),
        f"  {counted(len(rows), 'rank')}, attempt {report.attempts}, ",
        duration(report.wall_s),
    )
    parts = []
    if steps := [row.step for row in rows if row.step is not None]:
        parts.append(Text(f"Step {median_low(steps):,}"))
    if rates := [row.steps_per_s for row in rows if row.steps_per_s is not None]:
        parts.append(Text(f"{rate(median(rates))} steps/s"))
    if report.net_goodput is not None:
        bound = "at most " * bool(report.folded)
        parts.append(Text(f"net goodput {bound}{percent(report.net_goodput)}"))
    if dropped := report.events["dropped"]:
        parts.append(Text(f"{counted(dropped, 'event')} dropped", "bold red"))
    else:
        whole = report.complete
        parts.append(Text("no events dropped") if whole else Text("record incomplete", "bold red"))
    yield Text("   ").join(parts)
    losses = [f"{plain(fix.kind)} {percent(fix.share)}" for fix in report.fixes[:_MOST_FIXES]]
    if losses and height >= _ROOMY:
        yield Text(f"Fix first: {', '.join(losses)}")
    if (figures := report.parallelism) is not None:
        words = [layout_words(figures)]
        if figures.slowdown is not None:
            words.append(f"slowdown {figures.slowdown:.2f}x")
            words.append(f"communication {duration(figures.communication_s)}")
            words += [f"bubble {duration(figures.bubble_s)}"] * bool(figures.bubble_s)
        if line := "   ".join(filter(None, words)):
            yield Text(line)


def _problems(console: Console, report: Report, room: int) -> list[Text]:
    """What is wrong, in at most `room` lines."""
    findings = report.findings
    items = [_finding(finding) for finding in findings[:room]]
    if faults := report.faults:
        now = faults[-1].attempt == report.attempts
        told = fault_lines(faults[-1], report)
        what = _with_place(told.what, faults[-1].stack)
        if now and told.exception:
            what.append(f" {plain(told.exception)}", "red")
        label = ("fault", "bold red") if now else (f"attempt {faults[-1].attempt}", "yellow")
        items.insert(0 if now else len(items), Text.assemble(label, "  ", what))
    total = len(findings) + bool(faults)
    if not items:
        notes = report.diagnosis.notes
        items = [Text(plain(" ".join(["No findings.", *notes])), "dim")]

    lines: list[Text] = []
    for index, item in enumerate(items):
        first, *more = item.wrap(console, max(console.width - 2, 1))
        wrapped = [first, *(Text("  ") + line for line in more)]
        left = room - len(lines) - (index + 1 < total)
        if index and len(wrapped) > left:
            return [*lines, Text(f"and {total - index:,} more: see `stepring report`", "dim")]
        lines += wrapped[: max(left, 1)]
    return lines


def _finding(finding: Finding) -> Text:
    style = "bold red" if finding.ongoing or finding.severity >= SEVERE else "yellow"
    cost = f" {duration(finding.cost_s)}" if finding.cost_s else ""
    cause = f" ({finding.cause})" if finding.cause else ""
    label = plain(finding.type + cause) + cost
    return Text.assemble((label, style), "  ", _with_place(finding.summary, finding.stack))


def _with_place(words: str, stack: Sequence[str] | None) -> Text:
    text = Text(plain(words))
    if place := stack_place(stack):
        text.append("" if place.partition(" ")[0] in text.plain else f" At {place}.")
        text.highlight_words([place], "bold")
    return text


def _rows(report: Report) -> list[_Row]:
    """In order of rank."""
    rows = {rank: Rank(rank, None, _UNSEEN) for rank in report.diagnosis.unseen_ranks}
    rows |= {row.rank: row for row in report.per_rank}

    named: list[tuple[int, str]] = [
        (fault.rank, "")
        for fault in report.faults
        if fault.attempt == report.attempts and fault.rank is not None
    ]
    for finding in report.findings:
        few = len(finding.ranks) * 2 <= len(rows)  # to name most ranks is to name none
        ranks = [finding.rank] if finding.rank is not None else []
        named += [(rank, finding.type) for rank in (*ranks, *finding.ranks * few)]
    named += [(rank, "") for rank, row in rows.items() if row.state not in _HEALTHY]
    named += [(rank, "late") for rank in report.diagnosis.late_ranks]
    priorities = {rank: priority for priority, (rank, _) in reversed(list(enumerate(named)))}
    notes = {rank: note for rank, note in reversed(named) if note}
    return [_Row(rows[r], priorities.get(r, len(named)), notes.get(r, "")) for r in sorted(rows)]


def _priority(row: _Row) -> tuple[float, ...]:
    return row.priority, -1 if row.of.step is None else row.of.step, -(row.of.phase_age_s or 0)


def _table(rows: list[_Row], width: int) -> list[Text]:
    cells = [_HEADINGS, *map(_cells, rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    # Wide enough for most values, so that columns keep still from one frame to the next.
    widths[4:7] = max(widths[4], 10), max(widths[5], 7), max(widths[6], 7)
    while sum(widths) + 2 * (len(widths) - 1) > width:
        widest = max(_TEXT_COLUMNS, key=widths.__getitem__)
        if widths[widest] <= 5:
            break
        widths[widest] = min(widths[widest] - 1, width)

    lines = []
    for style, line in zip(["dim", *map(_style, rows)], cells, strict=True):
        parts = []
        for index, (cell, size) in enumerate(zip(line, widths, strict=True)):
            text = _shortened(cell, size)
            gap = " " * (size - cell_len(text))
            parts.append(text + gap if index in _TEXT_COLUMNS else gap + text)
        lines.append(Text("  ".join(parts).rstrip(), style))
    return lines


def _cells(shown: _Row) -> tuple[str, ...]:
    row = shown.of
    return (
        str(row.rank),
        plain(row.host or "-"),
        "-" if row.step is None else f"{row.step:,}",
        "-" if row.steps_per_s is None else rate(row.steps_per_s),
        plain(row.phase or "-") if row.state == "running" else row.state,
        _age(row.phase_age_s),
        _age(row.heard_age_s),
        plain(shown.note),
    )


def _style(row: _Row) -> str:
    if row.of.state not in _HEALTHY or row.note == HANG:
        return "red"
    return "yellow" if row.note else ""


def _the_rest(rows: list[Rank]) -> str:
    states = Counter(row.state for row in rows).most_common()
    parts = [f"{count:,} {state}" if len(states) > 1 else state for state, count in states]
    if steps := [row.step for row in rows if row.step is not None]:
        low, high = min(steps), max(steps)
        parts.append(f"step {low:,}" if low == high else f"steps {low:,}-{high:,}")
    phases = Counter(row.phase for row in rows if row.phase is not None).most_common(2)
    parts += [f"{count:,} in {plain(phase)}" for phase, count in phases]
    return f"{len(rows):,} more: {', '.join(parts)}"


def _age(seconds: float | None) -> str:
    """To a tenth of a second: the record is itself some 50 ms behind."""
    if seconds is not None and seconds < 99.5:
        return f"{seconds:.1f} s"
    return duration(seconds)


def _shortened(text: str, size: int) -> str:
    """Without its middle, since hosts' names mostly differ at the end."""
    if cell_len(text) <= size:
        return text
    keep = size - 1
    while cell_len(short := text[: keep // 2] + "…" + text[len(text) - (keep + 1) // 2 :]) > size:
        keep -= 1
    return short
