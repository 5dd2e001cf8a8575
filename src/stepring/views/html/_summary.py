"""The top and the foot of the page: which run, the verdict, and the state of the record."""

from collections.abc import Iterator
from datetime import UTC, datetime
from xml.etree.ElementTree import Element

from stepring._version import VERSION
from stepring._words import counted, duration, percent
from stepring.model import SECOND
from stepring.model.report import RECOVERY
from stepring.views import judge, record_details
from stepring.views.html._data import PageData
from stepring.views.html._markup import cut, sentence, tag
from stepring.views.html._steps import typical_step_s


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
    judged = judge(page.report)
    reasons = (
        tag("div", tag("h3", label), tag("ul", (tag("li", sentence(line)) for line in lines)))
        for label, lines in (("Why", judged.why), ("Next", judged.next))
        if lines
    )
    figures = (tag("div", tag("dt", name), tag("dd", value)) for name, value in _figures(page))
    return tag(
        "section",
        tag("h2", sentence(judged.headline)),
        (tag("p.warning", line) for line in _warnings(page)),
        tag("div.reasons", reasons),
        tag("dl.figures", figures),
        id="verdict",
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
    report = page.report
    batches = report.batches
    if batches and report.goodput is not None:
        yield "Goodput", percent(report.goodput)
    if report.wall_s is not None:
        yield "Wall time", duration(report.wall_s)
        yield "Batches", f"{batches:,}"
        if page.charts.steps:
            yield "Typical step", duration(typical_step_s(page.charts))
        yield "Faults", f"{len(report.faults):,}"
    if recovery_s := sum(report.time_s[bucket] for bucket in RECOVERY):
        yield "Recovery", duration(recovery_s)


def record(page: PageData) -> Element:
    report = page.report
    state = tag("b.good", "complete") if report.complete else tag("b.bad", "incomplete")
    return tag(
        "footer",
        tag("p", "The record is ", state, f": {record_details(report)}."),
        tag("p", f"stepring {VERSION}"),
        id="record",
    )
