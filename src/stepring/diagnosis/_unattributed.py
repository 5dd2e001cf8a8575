"""Says where the time that is in no span was spent, and how to have it timed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stepring._words import counted, duration, percent
from stepring.model.report import Finding, commonest_place, own_frame, unattributed, waits_on

_FEWEST_SAMPLES = 3


def with_samples(finding: Finding, samples: Counter[tuple[str, ...]]) -> Finding:
    where = commonest_place(samples)
    if finding.stack or where is None or where.share * samples.total() < _FEWEST_SAMPLES:
        return finding
    words = f" {percent(where.share)} of {counted(samples.total(), 'stack sample')} were in"
    words += f" {where.function}, most often at {where.line}"
    advice = finding.advice
    if awaited := waits_on(where.stack):
        words += f", waiting on {awaited}"
        advice = f"If a background loader is what it waits for, speed that loader up. {advice}"
    summary = f"{finding.summary}{words}."
    return replace(finding, summary=summary, advice=advice, stack=where.stack, place=where.frame)


def unattributed_notes(findings: Sequence[Finding], *, as_other: bool) -> Iterator[str]:
    if found := unattributed(findings):
        worst = max(found, key=lambda each: each.cost_s)
        frame = worst.place or own_frame(worst.stack)
        yield (
            f"{duration(sum(each.cost_s for each in found))} in no span could not be attributed"
            + (f", most often at {frame}" if frame else "")
            + (", so it counts as other time." if as_other else ", so net goodput leaves it out.")
            + " If it is a wait for input, time it with"
            " recorder.iterate() or a DATA span; give other work a span of its own."
        )
