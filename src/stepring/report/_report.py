"""Puts a Report together."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from operator import itemgetter

from stepring import _core
from stepring.diagnosis import Activity, Diagnosed
from stepring.goodput import (
    Ledger,
    Losses,
    bill_faults,
    checkpoint_advice,
    explain_faults,
    job_metrics,
    job_throughput,
    rank_fixes,
)
from stepring.model import ABORTED, FAILED, SECOND, SKIPPED
from stepring.model.report import BUCKETS, FoldedPeriod, Rank, Report, SpanTotal, Throughput
from stepring.report._devices import DeviceReport
from stepring.report._readings import fewer, job_readings
from stepring.run import GAPS, Attempt, Process, RunState, Samples, ending_of, host_offsets


def build_report(
    state: RunState,
    losses: Losses,
    events: Mapping[str, int],
    diagnosed: Diagnosed,
    devices: DeviceReport,
    samples: Samples,
) -> Report:
    use, attempts = state.use, state.use.attempts
    spans = tuple(_span_totals(use.processes))
    ledger, findings = losses.ledger, diagnosed.findings
    faults = tuple(explain_faults(bill_faults(ledger, findings), attempts, samples))
    advice, device_time = checkpoint_advice(ledger), diagnosed.coverage.device_time
    return Report(
        run=state.name,
        use=state.number,
        uses=state.uses,
        state=attempts[-1].state if attempts else "unknown",
        ranks=tuple(sorted({rank for attempt in attempts for rank in attempt.ranks})),
        attempts=len(attempts),
        wall_s=ledger.wall_ns / SECOND if attempts else None,
        net_goodput=losses.net_goodput,
        loss_s=losses.loss_s,
        fixes=rank_fixes(losses, findings, faults, advice, device_time=device_time),
        goodput=ledger.goodput,
        time_s={bucket: ledger.total(bucket) / SECOND for bucket in BUCKETS},
        metrics=job_metrics(ledger),
        per_rank=tuple(_per_rank(attempts, spans, diagnosed.activity)),
        spans=spans,
        faults=faults,
        findings=findings,
        diagnosis=diagnosed.coverage,
        parallelism=diagnosed.parallelism,
        throughput=_throughput(ledger, devices),
        readings=job_readings(attempts),
        checkpoint_advice=advice,
        **devices._asdict(),
        clock_offsets_s=host_offsets(use),
        folded=_folded(use.processes, ledger),
        events=events,
        complete=not any(events[kind] for kind in GAPS),
        timeline=tuple(losses.timeline()),
    )


def _throughput(ledger: Ledger, devices: DeviceReport) -> Throughput:
    gpus = defaultdict(list)
    for gpu in devices.devices:
        for rank in gpu.ranks:
            gpus[rank].append(gpu)
    whole = job_throughput(ledger, gpus, series=True)
    return replace(whole, series={name: fewer(each) for name, each in whole.series.items()})


def _folded(processes: list[Process], ledger: Ledger) -> FoldedPeriod | None:
    found = [(each, each.facts["folded"]) for each in processes if each.facts["folded"]]
    if not found or not ledger.entries:
        return None
    start_ns = ledger.entries[0].start_ns
    from_ns, first = min(((f["from_ns"] + p.shift_ns, f) for p, f in found), key=itemgetter(0))
    until_ns, last = max(((f["until_ns"] + p.shift_ns, f) for p, f in found), key=itemgetter(0))
    return FoldedPeriod(
        events=sum(folded["events"] for _, folded in found),
        from_s=(from_ns - start_ns) / SECOND,
        until_s=(until_ns - start_ns) / SECOND,
        from_step=first["from_step"],
        until_step=last["until_step"],
        exact=all(each.exact for entry in ledger.entries for each in entry.timelines),
    )


def _span_totals(processes: list[Process]) -> Iterator[SpanTotal]:
    by_rank = defaultdict(list)  # several, if it was restarted or has children
    for process in processes:
        by_rank[process.rank].append((process.facts["spans"], process.facts["not_ok_ns"]))
    for rank, own in sorted(by_rank.items()):
        for name in sorted({name for spans, _ in own for name in spans}):
            parts, failed, skipped, aborted, lost_ns = [], 0, 0, 0, 0
            for spans, not_ok_ns in own:
                if name in spans:
                    by_status, ok = spans[name]
                    parts.append(ok)
                    failed += by_status[FAILED]
                    skipped += by_status[SKIPPED]
                    aborted += by_status[ABORTED]
                    lost_ns += not_ok_ns.get(name, 0)
            count, ok_ns, p50_ns, p99_ns = _core.sum_up_durations(parts)
            times = ok_ns / SECOND, _seconds(p50_ns), _seconds(p99_ns)
            yield SpanTotal(rank, name, count, *times, failed, skipped, aborted, lost_ns / SECOND)


def _seconds(ns: int | None) -> float | None:
    return None if ns is None else ns / SECOND


def _per_rank(
    attempts: list[Attempt], spans: tuple[SpanTotal, ...], activity: Mapping[int, Activity]
) -> Iterator[Rank]:
    totals = {(row.rank, row.name): row for row in spans}
    latest = {rank: attempt for attempt in attempts for rank in attempt.ranks}
    for rank, attempt in sorted(latest.items()):
        process = attempt.ranks[rank]
        running = process.running and not attempt.superseded
        batches, waits = totals.get((rank, "BATCH")), totals.get((rank, "DATA"))
        yield Rank(
            rank=rank,
            host=process.host,
            state="running" if running else ending_of(process).how,
            step=process.facts["latest_step"],
            batches=batches.count if batches else 0,
            batch_p50_s=batches.p50_s if batches else None,
            device_time=_device_time([a.ranks[rank] for a in attempts if rank in a.ranks]),
            input_s=waits.total_s if waits else 0.0,
            **(activity[rank]._asdict() if rank in activity else {}),
        )


def _device_time(processes: list[Process]) -> dict[str, float] | None:
    if not any(process.facts["device_time"] for process in processes):
        return None
    totals: Counter[str] = Counter()
    for process in processes:
        totals.update(process.facts["device_time"])
    seconds = {key.replace("_ns", "_s"): ns / SECOND for key, ns in totals.items()}
    return {"steps": sum(p.facts["device_steps"] for p in processes), **seconds}
