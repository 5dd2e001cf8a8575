"""Adds up the work that ranks logged, and divides it by their steps' time. docs/throughput.md."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from stepring._words import ranges
from stepring.goodput._ledger import Entry, Ledger
from stepring.goodput._peaks import peak_flops_of
from stepring.model import SECOND
from stepring.model.report import Gpu, Stretch, Throughput
from stepring.run import WORK, Attempt, Part, Process, Series, logged_by

_CONTEXT = ("cp", "context", "context_parallel")
_SHARING = ("tp", "pp", "tensor", "tensor_parallel", *_CONTEXT)
_LEAST_COUNTED = 0.98  # of the batches
_MOST_BEHIND = 2  # batches, whose work may be yet to come
_MOST_DRAWN = 16  # ranks, which then stand for the others

Gpus = Mapping[int, Sequence[Gpu]]  # by rank


class _Work(NamedTuple):
    """Of one kind, in the steps of one attempt that no earlier one had done."""

    amount: float
    seconds: float
    by_rank: dict[int, float]  # those that count
    entry: Entry
    series: dict[Process, Series]


def job_throughput(ledger: Ledger, gpus: Gpus | None = None, *, series: bool = False) -> Throughput:
    """Without `gpus`, MFU needs the option `peak_flops`."""
    work: dict[str, list[_Work]] = {name: [] for name in WORK}
    notes: list[str] = []
    trained = [each for each in ledger.entries if _step_seconds(each) > 0]
    for entry in trained:
        logged = logged_by(rank for _, rank in sorted(entry.attempt.ranks.items()))
        for name in WORK:
            if name in logged and (done := _work_of(entry, name, logged, notes)):
                work[name].append(done)
    rates = {
        name: _finite(sum(each.amount for each in done) / sum(each.seconds for each in done))
        for name, done in work.items()
        if done
    }
    if any(0 < len(done) < len(trained) for done in work.values()):
        notes.append("Some attempts logged no work, so the rates are of the others.")
    if not trained and any(_has_logged_work(each.attempt) for each in ledger.entries):
        notes.append("Work was logged, but no BATCH span was completed, so it has no rate.")
    ranks = [rank for entry in trained for rank in entry.attempt.ranks.values()]
    if any(each.facts["metrics"]["omitted"] for each in ranks):
        notes.append("A rank logged over 64 names, and the later ones are left out of `readings`.")
    losses = [each.facts["losses"] for each in ranks]
    if rates and any(each["dropped"] or each["missing"] for each in losses):
        notes.append("Events were lost, so throughput may be too low.")
    if rates and not ledger.steps_known and len(trained) > 1:
        notes.append("Step numbers were not given, so work that was redone counts again.")
    mfu = _mfu(work["flops"], gpus or {}, notes) if rates.get("flops") else None
    counted = [name for name in ("samples", "tokens") if rates.get(name) is not None]
    totals = {
        name: round(sum(each.amount for each in work[name]))
        for name in counted
        if len(work[name]) == len(trained)
    }
    drawn = {
        f"{name}_per_s": tuple(
            stretch
            for each in work[name]
            for stretch in _rates(each, ledger.entries.index(each.entry) + 1)
        )
        for name in counted * series
    }
    return Throughput(
        samples_per_s=rates.get("samples"),
        tokens_per_s=rates.get("tokens"),
        mfu=mfu,
        flops_per_s=rates.get("flops"),
        samples=totals.get("samples"),
        tokens=totals.get("tokens"),
        inferred=tuple(name for name in counted if any(map(_is_inferred, work[name]))),
        notes=tuple(dict.fromkeys(notes)),
        series=drawn,
    )


def _has_logged_work(attempt: Attempt) -> bool:
    logged = logged_by(attempt.ranks.values())
    return any(not each.inferred for name in WORK for each in logged.get(name, {}).values())


def _step_seconds(entry: Entry) -> float:
    """From the first new batch to the last, less warm-up, checkpoints and validation."""
    spans = [(each.redone, each.completed) for each in entry.timelines]
    ns = sum(last.time_ns - first.time_ns for first, last in spans) - entry.time["warmup"]
    for bucket in ("checkpoint", "validation"):
        own = sum(getattr(last, bucket) - getattr(first, bucket) for first, last in spans)
        ns -= entry.time[bucket] if bucket.upper() in entry.doers else own
    return max(ns, entry.time["productive"]) / SECOND if entry.time["productive"] > 0 else 0.0


def _work_of(
    entry: Entry, name: str, logged: Mapping[str, dict[Process, Series]], notes: list[str]
) -> _Work | None:
    attempt, series = entry.attempt, logged[name]
    by_rank: dict[int, float] = defaultdict(float)
    inferred, unsure = next(iter(series.values())).inferred, False
    last_step = max(each.highest_step for each in entry.timelines)
    for process, own in series.items():
        until_ns = attempt.fault.time_ns - process.shift_ns if attempt.fault else math.inf
        whole = own.whole
        uncut = entry.done_before < 0 and whole.last_step <= last_step and whole.last_ns <= until_ns
        parts = [whole] if uncut else own.parts()
        by_rank[process.rank] += _new_work(parts, entry.done_before, last_step, until_ns)
        if inferred and (batches := process.facts["spans"].get("BATCH")):
            unsure |= whole.steps < _LEAST_COUNTED * batches[1].count
    # Ranks that share a batch each do a part of its computing, so their FLOPs do add up.
    replicas = {rank: rank for rank in attempt.ranks} if name == "flops" else _replicas(attempt)
    counted = {replicas[rank]: rank for rank in sorted(by_rank, key=by_rank.__getitem__)}
    silent = sorted(rank for rank, replica in replicas.items() if replica not in counted)
    if inferred and (unsure or silent):
        notes.append(f"The shapes of some batches do not show their {name}: log({name}=...) does.")
        return None
    if inferred and (axis := _unknown_axis(attempt)):
        notes.append(f"Ranks along {axis!r} may share a batch, so none is counted from its shape.")
        return None
    unplaced = len(counted) > 1 and not all(map(_layout, attempt.ranks.values()))
    if inferred and unplaced and _have_one_loss(logged.get("loss", {})):
        notes.append(
            "The layout is unknown and ranks have the same loss, so they may share a batch, and"
            " none is counted from its shape. Name the mesh's axes, or record RANK_LAYOUT."
        )
        return None
    if inferred and name == "tokens" and _splits_sequences(attempt):
        notes.append("Context-parallel ranks are each taken to be given whole sequences.")
    if not inferred and _has_gaps(entry, series):
        notes.append(f"Some batches logged no {name}, and those that did are taken to cover them.")
    if silent:
        who = f"rank{'s' * (len(silent) > 1)} {ranges(silent)[:200]}"
        notes.append(f"No {name} were logged by {who}, and none are counted there.")
    if name != "flops" and unplaced:
        notes.append(
            "The layout is unknown, so each rank is taken to have its own batch. If some share one,"
            " record RANK_LAYOUT."
        )
    elif name != "flops" and (axis := _unknown_axis(attempt)):
        notes.append(f"Ranks along {axis!r} are taken to have their own batches.")
    kept = {rank: by_rank[rank] for rank in counted.values()}
    return _Work(sum(kept.values()), _step_seconds(entry), kept, entry, series)


def _new_work(parts: list[Part], done_before: int, last_step: int, until_ns: float) -> float:
    """A part that is cut is taken to be even."""
    total, redoing = 0.0, done_before >= 0
    for part in parts:
        first, last = part.first_step, part.last_step
        low = max(first, done_before + 1) if redoing else first
        share = max(min(last, last_step) - low + 1, 0) / (last - first + 1) if first <= last else 1
        if part.last_ns > until_ns:
            share *= max(until_ns - part.first_ns, 0) / max(part.last_ns - part.first_ns, 1)
        total += part.total * share
        redoing &= last < done_before
    return total


def _layout(process: Process) -> dict[str, object]:
    return process.facts["metrics"]["layout"]


def _replicas(attempt: Attempt) -> Mapping[int, object]:
    """By rank, the same for those that share a batch."""
    return {
        rank: frozenset(each for each in layout.items() if each[0].lower() not in _SHARING)
        if any(axis.lower() in _SHARING for axis in layout)
        else rank
        for rank, process in attempt.ranks.items()
        for layout in [_layout(process)]
    }


def _has_gaps(entry: Entry, series: dict[Process, Series]) -> bool:
    calls = Counter[int]()
    for process, each in series.items():
        calls[process.rank] += each.whole.finite
    batches = sum(each.batches.count for each in entry.timelines)
    return max(calls.values()) + _MOST_BEHIND < _LEAST_COUNTED * batches


def _have_one_loss(losses: dict[Process, Series]) -> bool:
    """Whether two ranks began with the very same, as those of tensor parallelism do."""
    first = {process.rank: each.first for process, each in losses.items() if each.inferred}
    return len(set(first.values())) < len(first)


def _splits_sequences(attempt: Attempt) -> bool:
    layouts = map(_layout, attempt.ranks.values())
    return any(at and axis.lower() in _CONTEXT for each in layouts for axis, at in each.items())


def _unknown_axis(attempt: Attempt) -> str | None:
    for process in attempt.ranks.values():
        for axis, place in _layout(process).items():
            if place and axis.lower() not in _SHARING and not axis.lower().startswith(("dp", "ep")):
                return axis[:40]
    return None


def _is_inferred(work: _Work) -> bool:
    return next(iter(work.series.values())).inferred


def _mfu(flops: list[_Work], gpus: Gpus, notes: list[str]) -> float | None:
    possible = 0.0
    for work in flops:
        ranks = work.entry.attempt.ranks
        given = next(filter(None, map(_given_peak, ranks.values())), None)
        for rank in work.by_rank:
            known = _known_peak(gpus.get(rank, ()), ranks[rank])
            if (peak := _given_peak(ranks[rank]) or given or known) is None:
                notes.append("MFU needs the device's peak, which is unknown: set peak_flops.")
                return None
            possible += peak * work.seconds
    mfu = sum(each.amount for each in flops) / possible
    if mfu > 1:
        notes.append("MFU is over 100%. Are `flops` one rank's, and the peak this precision's?")
    return mfu


def _known_peak(gpus: Sequence[Gpu], process: Process) -> float | None:
    """Not if the rank sees several devices, of which it may use one, or has only part of one."""
    own = [each for each in gpus if each.hostname in (process.host, None)]
    sliced = "MIG-" in process.facts["about"].get("stepring.visible_devices", "")
    return peak_flops_of(own[0].gpu_model_name or "") if len(own) == 1 and not sliced else None


def _given_peak(process: Process) -> float | None:
    try:
        peak = float(process.facts["about"].get("stepring.peak_flops", 0))
    except ValueError:
        return None
    return peak if 1 <= peak < math.inf else None


def _rates(work: _Work, attempt: int) -> Iterator[Stretch]:
    """By the lowest rank's stretches, each timed from the end of the one before."""
    counted = [each for each in work.series.items() if work.by_rank.get(each[0].rank)]
    if not counted:
        return
    drawn = counted[:: -(-len(counted) // _MOST_DRAWN)]
    parts = drawn[0][1].parts()
    scale = work.amount / sum(work.by_rank[rank] for rank in {each.rank for each, _ in drawn})
    edges = list(accumulate(part.steps for part in parts))
    done = [sum(each) for each in zip(*(_done_by(own, edges) for _, own in drawn), strict=True)]
    for (before, part), (earlier, later) in zip(pairwise(parts), pairwise(done), strict=True):
        if part.last_ns > before.last_ns:
            rate = _finite((later - earlier) * scale * SECOND / (part.last_ns - before.last_ns))
            yield Stretch(attempt, part.first_step, part.last_step, rate, rate, rate)


def _done_by(series: Series, edges: list[int]) -> Iterator[float]:
    """The work of its first so many steps."""
    parts = series.parts()
    steps = list(accumulate(part.steps for part in parts))
    totals = list(accumulate(part.total for part in parts))
    for edge in edges:
        at = min(bisect_left(steps, edge), len(parts) - 1)
        yield totals[at] - parts[at].total * max(steps[at] - edge, 0) / max(parts[at].steps, 1)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
