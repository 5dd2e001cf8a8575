"""It has no script or style sheet, which notebooks strip, and takes its colours from theirs."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element, tostring

from stepring._words import counted, duration, percent, rate
from stepring.model.report import Report, loss_words
from stepring.views import judge, record_details
from stepring.views.html._markup import Child, cut, sentence, tag

_MOST_LOSSES = 8
_MOST_FINDINGS = 10
_TRAINING, _LOST = "#2b7bbd", "#dc6424"
_CELL = "padding:2px 14px 2px 0;white-space:nowrap;text-align:"


def render_summary(report: Report) -> str:
    verdict = judge(report)
    absent = f"Events are absent from the record: {record_details(report)}."
    whole = tag(
        # These classes keep MathJax away from a user's dollar signs.
        "div.tex2jax_ignore.mathjax_ignore",
        _line(tag("b", cut(report.run)), " · " + " · ".join(_facts(report))),
        _line(tag("b", sentence(verdict.headline), style="font-size:1.2em")),
        _line(tag("code", sentence(verdict.error))) if verdict.error else None,
        None if report.complete else _line(absent),
        _time(report),
        _list("Next", verdict.next),
        _list("Findings", [each.summary for each in report.findings]),
        style="max-width:52em;line-height:1.4;overflow-wrap:anywhere",
    )
    return tostring(whole, "unicode", "html")


def _line(*children: Child) -> Element:
    return tag("div", children, style="margin:0 0 6px")


def _facts(report: Report) -> Iterator[str]:
    yield report.state
    if report.uses > 1:
        yield f"use {report.use} of {report.uses}"
    yield from (counted(len(report.ranks), "rank"), counted(report.batches, "batch"))
    if report.faults:
        yield counted(len(report.faults), "fault")
    work = report.throughput
    for per_s, unit in ((work.samples_per_s, "samples"), (work.tokens_per_s, "tokens")):
        if per_s is not None:
            yield f"{rate(per_s)} {unit}/s"


def _time(report: Report) -> Element | None:
    if not (wall_s := report.wall_s):
        return None
    losses = [(loss_words(kind), seconds) for kind, seconds in report.loss_s.items()]
    if rest := losses[_MOST_LOSSES:]:
        losses[_MOST_LOSSES:] = [("the rest", sum(seconds for _, seconds in rest))]

    def row(label: str, seconds: float, colour: str) -> Element:
        bar = f"height:10px;width:{max(seconds / wall_s * 200, 1):.0f}px;background:{colour}"
        figures = (duration(seconds), percent(seconds / wall_s))
        return tag(
            "tr",
            tag("td", cut(label), style=f"{_CELL}left"),
            (tag("td", each, style=f"{_CELL}right") for each in figures),
            tag("td", tag("div", style=bar), style=f"{_CELL}left"),
            style="background:none",
        )

    rows = [row("training", report.net_s, _TRAINING), *(row(*each, _LOST) for each in losses)]
    return tag("table", tag("tbody", rows), style="margin:0 0 8px;border:0")


def _list(title: str, lines: list[str]) -> Element | None:
    items = [tag("li", sentence(line)) for line in lines[:_MOST_FINDINGS]]
    if len(lines) > len(items):
        items.append(tag("li", f"and {len(lines) - len(items):,} more"))
    return _line(tag("b", title), tag("ul", items, style="margin:0")) if items else None
