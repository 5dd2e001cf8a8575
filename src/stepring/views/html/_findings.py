"""The findings, each with what the scripts need to mark it on the charts."""

import json
from itertools import islice
from xml.etree.ElementTree import Element

from stepring._words import counted, duration, percent
from stepring.diagnosis import SCOPES
from stepring.model.report import Finding, cause_words, stack_groups
from stepring.views import NOTABLE, SEVERE, finding_place
from stepring.views.html._data import PageData
from stepring.views.html._markup import cut, note, section, sentence, tag
from stepring.views.html._stacks import stacks

_MOST_FINDINGS = 50
_MOST_WITH_ALL_STACKS = 3
_MOST_NOTES = 20
_MOST_EVIDENCE = 16
_MOST_RANGES_SHOWN = 3
_MOST_RANKS_MARKED = 64
_MEANINGS = {name: meaning for scope in SCOPES.values() for name, meaning in scope.metrics.items()}
_SEVERITIES = ((SEVERE, "high"), (NOTABLE, "medium"), (0.0, "low"))


def findings(page: PageData) -> Element:
    found, diagnosis = page.report.findings, page.report.diagnosis
    notes = [sentence(each) for each in diagnosis.notes[:_MOST_NOTES]]
    if len(found) > _MOST_FINDINGS:
        notes.insert(0, f"The {_MOST_FINDINGS} costliest of {len(found):,}; --json has them all.")
    if not found:
        steps = diagnosis.steps
        looked = f"No rule held in {counted(steps, 'step')}." if steps else "No steps to analyse."
        notes.insert(0, looked)
    cards = [
        _card(page, finding, brief=index >= _MOST_WITH_ALL_STACKS)
        for index, finding in enumerate(found[:_MOST_FINDINGS])
    ]
    return section("findings", "Findings", cards, map(note, notes))


def _card(page: PageData, finding: Finding, *, brief: bool) -> Element:
    level = next(name for least, name in _SEVERITIES if finding.severity >= least)
    cost = duration(finding.cost_s) if finding.cost_s else None
    if cost:
        cost = "up to " * finding.upper_bound + cost + " so far" * finding.ongoing
    where = finding_place(finding, page.report.attempts, _MOST_RANGES_SHOWN)
    rows = [
        (cut(name), _quantity(name, value))
        for name, value in islice(finding.evidence.items(), _MOST_EVIDENCE)
    ]
    rows += [("severity", percent(finding.severity)), ("confidence", percent(finding.confidence))]
    rows.append(("rule", cut(finding.rule)))
    evidence = (
        tag("div", tag("dt", name), tag("dd", value), title=_MEANINGS.get(name, ""))
        for name, value in rows
    )
    return tag(
        f"article.finding.{level}",
        tag(
            "h3",
            tag("button", cut(finding.type).replace("_", " "), type="button"),
            tag("span.severity", level),
            tag("span.cost", cost, title="What it cost in wall time"),
        ),
        tag("p", sentence(finding.summary)),
        tag("p.cause", "Cause: ", tag("b", cause_words(finding.cause))) if finding.cause else None,
        tag("p.advice", sentence(finding.advice)),
        stacks(stack_groups(finding), brief=brief),
        tag(
            "details",
            tag("summary", tag("span", "Evidence"), " · ", where),
            note("From the costliest of its windows.") if finding.count > 1 else None,
            tag("dl", evidence),
        ),
        data_mark=_mark(page, finding),
    )


def _quantity(name: str, value: float) -> str:
    if name.endswith("_s") and 0 <= value < 1e12:
        return duration(value)
    if name.endswith("_share") and 0 <= value <= 1:
        return percent(value)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.3g}"


def _mark(page: PageData, finding: Finding) -> str:
    ranks = finding.ranks
    mark = {
        "attempt": finding.attempt,
        "steps": finding.steps,
        "ranks": ranks if len(ranks) <= _MOST_RANKS_MARKED else [],
        "time": [page.elapsed(finding.start_ns), page.elapsed(finding.end_ns)],
    }
    return json.dumps(mark, separators=(",", ":"))
