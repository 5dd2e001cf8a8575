"""The scorecard as text: a row for each cause and each group, and then every miss."""

import statistics
from collections.abc import Iterator

from benchmarks.scorecard.scoring import (
    COST_TOLERANCE,
    GROUPS,
    NET_TOLERANCE,
    OUTCOMES,
    SURE,
    Score,
    missed_gates,
    ranks_of,
)
from benchmarks.scorecard.truth import HEALTHY, TYPE_OF_CAUSE, Truth

_ROW = "{:<28}{:>6}{:>7}{:>7}{:>7}{:>7}{:>13}{:>14}{:>13}{:>13}{:>10}{:>11}"
_MOST_FINDINGS = 3
_MOST_RANKS = 8


def table(title: str, scores: list[Score]) -> Iterator[str]:
    yield from totals(title, scores)
    for each in scores:
        yield from _miss(each)
    yield ""
    yield from [f"MISSED: {gate}" for gate in missed_gates(scores)] or ["Every gate is met."]


def totals(title: str, scores: list[Score]) -> Iterator[str]:
    costs = f"cost in {COST_TOLERANCE:.0%}"
    errors, net = (
        ("median error", "worst error"),
        (f"net in {NET_TOLERANCE * 100:.0f}", "worst net"),
    )
    yield _ROW.format(title, "runs", *OUTCOMES, costs, *errors, "sure, right", *net)
    rows = []
    for group in GROUPS:
        members = [each for each in scores if each.group == group]
        rows.append((group, members))
        for cause in TYPE_OF_CAUSE:
            rows.append((f"  {cause}", [each for each in members if each.truth.cause == cause]))
    rows.append(("ALL FAULTS", [each for each in scores if not each.healthy]))
    healthy = [each for each in scores if each.healthy]
    rows.append((HEALTHY, healthy))
    yield from (_row(name, row) for name, row in rows if row)
    alarms = sum(bool(each.mistakes) for each in healthy)
    others = sum(bool(each.other_findings) for each in healthy)
    yield (
        f"Of {len(healthy)} healthy runs, {alarms} have a straggler or a hang, and {others}"
        " another finding but compute_bound."
    )
    sure = [right for each in scores for right in each.sure]
    yield f"Of {len(sure)} findings with confidence {SURE} or more (sure), {sum(sure)} are right."


def _row(name: str, scores: list[Score]) -> str:
    right = [each for each in scores if not each.mistakes]
    costs = ["-"] * 3
    if errors := [each.cost_error for each in right if each.cost_error is not None]:
        within = sum(not each.cost_missed for each in right)
        costs = [within, f"{statistics.median(errors):+.1%}", f"{max(errors, key=abs):+.1%}"]
    outcomes = [sum(each.outcome == outcome for each in scores) for outcome in OUTCOMES]
    sure = [right for each in scores for right in each.sure]
    worst = max((each.net_error for each in scores), key=abs)
    net = sum(not each.net_missed for each in scores), f"{worst * 100:+.1f}"
    return _ROW.format(name, len(scores), *outcomes, *costs, f"{sum(sure)} of {len(sure)}", *net)


def _miss(score: Score) -> Iterator[str]:
    flaws = score.mistakes + score.remarks
    if score.cost_missed:
        flaws.append(f"cost {score.cost_error:+.0%}")
    if score.net_missed:
        flaws.append(f"net_goodput {score.net_error * 100:+.1f} points")
    if score.dropped:
        flaws.append(f"{score.dropped} events dropped")
    if not flaws:
        return
    hard = "" if score.gated else f", {score.group}, not gated"
    yield ""
    yield f"{score.name} (seed {score.truth.seed}{hard}): {', '.join(flaws)}"
    yield f"  job    {score.truth.job}"
    yield f"  truth  {_truth_in_words(score.truth)}"
    yield from (f"  found  {_finding_in_words(each)}" for each in score.findings[:_MOST_FINDINGS])
    if (more := len(score.findings) - _MOST_FINDINGS) > 0:
        yield f"         and {more} more"


def _truth_in_words(truth: Truth) -> str:
    if truth.healthy:
        return truth.cause
    what = _subject(truth.type, truth.pattern, truth.ranks, truth.host, truth.phase)
    return f"{what}, steps {truth.steps}, delay {truth.delay:.2f} steps, {truth.loss_s:.3f} s"


def _finding_in_words(found: dict) -> str:
    ranks = sorted(ranks_of(found))
    what = _subject(found["type"], found["pattern"], ranks, found["host"], found["phase"])
    when = f"step {found['step']} of {found['steps'][:4]}"
    return f"{what}, {when}, {found['cost_s']:.3f} s, confidence {found['confidence']:.2f}"


def _subject(
    kind: str, pattern: str | None, ranks: list[int], host: str | None, phase: str | None
) -> str:
    who = f"ranks {ranks}" if len(ranks) <= _MOST_RANKS else f"{len(ranks)} ranks"
    return ", ".join(filter(None, [kind, pattern, ranks and who, host, phase]))
