"""The top and the foot of the page: which run, the verdict, and the state of the record."""

from collections.abc import Iterator
from datetime import UTC, datetime
from xml.etree.ElementTree import Element

from stepring._version import VERSION
from stepring._words import counted, duration, percent, rate
from stepring.model import SECOND
from stepring.views import judge, record_details
from stepring.views.html._data import PageData
from stepring.views.html._findings import finding_link
from stepring.views.html._losses import breakdown
from stepring.views.html._markup import cut, note, sentence, tag

_MOST_FIXES = 4
_MOST_NOTES = 6


def heading(page: PageData) -> Element:
    report = page.report
    facts = [counted(len(report.ranks), "rank"), counted(report.attempts, "attempt")]
    if report.timeline:
        began = datetime.fromtimestamp(report.timeline[0].start_ns / SECOND, UTC)
        facts.append(f"began {began:%Y-%m-%d %H:%M} UTC")
    return tag(
        "header",
        tag("h1", cut(report.run)),
        tag(f"span.state.{report.state}", report.state),
        tag("span.facts", " · ".join(facts)),
        tag("button", id="theme", type="button", hidden=""),
    )


def verdict(page: PageData) -> Element:
    report, judged = page.report, judge(page.report)
    figures = (tag("div", tag("dt", name), tag("dd", value)) for name, value in _figures(page))
    remedies = [*_remedies(page, judged.next)]
    fixes = tag("div", tag("h3", "Fix first"), tag("ol", remedies), id="fixes")
    reasons = [breakdown(report) if report.batches else None, fixes if remedies else None]
    return tag(
        "section",
        tag("h2", sentence(judged.headline)),
        tag("p.exception", sentence(judged.error)) if judged.error else None,
        (tag("p.warning", line) for line in _warnings(page)),
        tag("div.reasons", reasons),
        tag("dl.figures", figures),
        (note(sentence(each)) for each in report.throughput.notes[:_MOST_NOTES]),
        id="verdict",
    )


def _remedies(page: PageData, lines: list[str]) -> Iterator[Element]:
    """The fixes, with the verdict's other advice before or after them, as it has it."""
    report = page.report
    fixes = report.fixes[: _MOST_FIXES * bool(report.batches)]
    told = [any(line == fix.advice for fix in fixes) for line in lines]
    before = told.index(True) if any(told) else len(lines)

    def remedy(cost: str | None, summary: str, advice: str, link: str | None) -> Element:
        return tag(
            "li",
            (tag("b", cost), " · ") if cost else None,
            sentence(summary),
            (" ", tag("a", "Show", href=link)) if link else None,
            tag("span.advice", sentence(advice)) if advice else None,
        )

    def other(line: str) -> Element:
        if about := next((each for each in report.findings if each.advice == line), None):
            return remedy(None, about.summary, line, finding_link(page, about.id))
        return remedy(None, line, "", None)

    yield from map(other, filter(None, lines[:before]))
    for fix in fixes:
        cost = f"{duration(fix.saving_s)} ({percent(fix.share)})"
        faults = "#faults" if fix.kind == "recovery" and report.faults else None
        yield remedy(cost, fix.summary, fix.advice, finding_link(page, fix.finding) or faults)
    yield from (
        other(line) for line, done in zip(lines[before:], told[before:], strict=True) if not done
    )


def _warnings(page: PageData) -> Iterator[str]:
    report = page.report
    if not report.complete:
        yield f"Events are absent from the record, and so from this page: {record_details(report)}."
    if report.state == "running":
        yield f"The job was still running. This page shows its first {duration(report.wall_s)}."
    if report.uses > 1:
        yield f"{report.uses} jobs had this name. This is job {report.use}; see --use."


def _figures(page: PageData) -> Iterator[tuple[str, str]]:
    report, throughput = page.report, page.report.throughput
    if report.batches and report.net_goodput is not None:
        yield "Net goodput" + ", at most" * bool(report.folded), percent(report.net_goodput)
    if report.wall_s is not None:
        yield "Wall time", duration(report.wall_s)
        yield "Batches", f"{report.batches:,}"
    if page.charts.steps:
        yield "Typical step", duration(page.charts.typical_step_s)
    for unit, per_s in (("tokens", throughput.tokens_per_s), ("samples", throughput.samples_per_s)):
        if per_s is not None:
            source = ", from shapes" * (unit in throughput.inferred)
            yield f"{unit.capitalize()} a second{source}", rate(per_s)
    if throughput.mfu is not None:
        yield "MFU", percent(throughput.mfu)
    if loss := report.readings.get("loss"):
        yield "Last loss", "not finite" if loss.last is None else f"{loss.last:.4g}"
    if report.faults:
        yield "Faults", f"{len(report.faults):,}"


def record(page: PageData) -> Element:
    report = page.report
    state = tag("b.good", "complete") if report.complete else tag("b.bad", "incomplete")
    return tag(
        "footer",
        tag("p", "The record is ", state, f": {record_details(report)}."),
        tag("p", f"stepring {VERSION}"),
        id="record",
    )
