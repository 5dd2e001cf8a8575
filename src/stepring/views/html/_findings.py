"""The findings, each with what the scripts need to mark it on the charts."""

import json
from xml.etree.ElementTree import Element

from stepring._words import counted, duration, percent
from stepring.model.report import HANG, Finding, cause_words, stack_groups
from stepring.report import Measure
from stepring.views import NOTABLE, SEVERE, evidence_rows, finding_place
from stepring.views.html._data import PageData
from stepring.views.html._markup import cut, note, section, sentence, tag
from stepring.views.html._stacks import stacks
from stepring.views.html._view import measure_name

_MOST_FINDINGS = 50
_MOST_WITH_ALL_STACKS = 3
_MOST_NOTES = 20
_MOST_EVIDENCE = 16
_MOST_RANGES_SHOWN = 3
_MOST_RANKS_MARKED = 64
_SEVERITIES = ((SEVERE, "high"), (NOTABLE, "medium"), (0.0, "low"))


def findings(page: PageData) -> Element:
    found, diagnosis = page.report.findings, page.report.diagnosis
    notes = [sentence(each) for each in diagnosis.notes[:_MOST_NOTES]]
    if len(found) > _MOST_FINDINGS:
        notes.insert(0, f"The {_MOST_FINDINGS} costliest of {len(found):,}.")
    if page.report.batches and any(each.cost_s for each in found):
        notes.append(
            "A finding's cost is of its own steps, and may overlap another's. The losses above"
            " are of the whole run, and count each second once."
        )
    if not found:
        steps = diagnosis.steps
        looked = f"No rule held in {counted(steps, 'step')}." if steps else "No steps to analyse."
        notes.insert(0, looked)
    cards = [_card(page, finding, index) for index, finding in enumerate(found[:_MOST_FINDINGS])]
    return section("findings", "Findings", cards, map(note, notes))


def finding_link(page: PageData, finding_id: str | None) -> str | None:
    ids = [each.id for each in page.report.findings[:_MOST_FINDINGS]]
    return f"#finding-{ids.index(finding_id) + 1}" if finding_id in ids else None


def _card(page: PageData, finding: Finding, index: int) -> Element:
    level = next(name for least, name in _SEVERITIES if finding.severity >= least)
    cost = duration(finding.cost_s) if finding.cost_s else None
    if cost:
        cost = "up to " * finding.upper_bound + cost + " so far" * finding.ongoing
    where = finding_place(finding, page.report.attempts, _MOST_RANGES_SHOWN)
    rows = [(cut(row.label), cut(row.value)) for row in evidence_rows(finding)[:_MOST_EVIDENCE]]
    rows += [("Severity", percent(finding.severity)), ("Confidence", percent(finding.confidence))]
    rows.append(("Rule", cut(finding.rule)))
    evidence = (tag("div", tag("dt", name), tag("dd", value)) for name, value in rows)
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
        stacks(stack_groups(finding), brief=index >= _MOST_WITH_ALL_STACKS),
        tag(
            "details",
            tag("summary", tag("span", "Evidence"), " · ", where),
            note("From the costliest of its windows.") if finding.count > 1 else None,
            tag("dl", evidence),
        ),
        id=f"finding-{index + 1}",
        data_mark=_mark(page, finding),
    )


def _mark(page: PageData, finding: Finding) -> str:
    ranks = finding.ranks
    mark = {
        "attempt": finding.attempt,
        "steps": finding.steps,
        "ranks": ranks if len(ranks) <= _MOST_RANKS_MARKED else [],
        "phase": finding.phase and measure_name(Measure("phase", finding.phase)),
        "lasts": finding.type == HANG,  # past its last step
        "time": [page.elapsed(finding.start_ns), page.elapsed(finding.end_ns)],
    }
    return json.dumps(mark, separators=(",", ":"))
