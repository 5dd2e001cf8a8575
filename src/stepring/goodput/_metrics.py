"""The job's figures under the names that SageMaker HyperPod and Ray Train give them."""

from stepring.goodput._ledger import Ledger
from stepring.model import RAY_METRICS, SECOND

_MILLISECOND = SECOND // 1000


def span_total(ledger: Ledger, name: str) -> tuple[int, int]:
    """The count and nanoseconds of the lead ranks' spans that ended ok."""
    found = [each.facts["spans"].get(name) for each in ledger.leads(name.removesuffix("_ASYNC"))]
    ok = [each[1] for each in found if each is not None]
    return sum(each.count for each in ok), sum(each.total for each in ok)


def job_metrics(ledger: Ledger) -> dict[str, int | float | None]:
    entries = ledger.entries
    validations, validation_ns = span_total(ledger, "VALIDATION")
    checkpoints, blocked_ns = span_total(ledger, "CHECKPOINT")
    _, background_ns = span_total(ledger, "CHECKPOINT_ASYNC")
    after_faults_ns = sum(entry.time["downtime"] for entry in entries if entry.attempt.fault)
    counts = {
        "batch_count": sum(entry.batches.count for entry in entries),
        "validation_count": validations,
        "evaluation_passes": validations,
        "checkpoint_count": checkpoints,
        "checkpoint_saved_count": sum(
            each.facts["single_events"].get("CHECKPOINT_SAVED", 0)
            for each in ledger.leads("CHECKPOINT")
        ),
        "lost_step_count": ledger.lost_steps,
        "fault_count": sum(entry.attempt.fault is not None for entry in entries),
    }
    times = {
        "time_ms": ledger.total("productive"),
        "batch_time_ms": sum(entry.batches.total for entry in entries),
        "validation_time_ms": validation_ns,
        "evaluation_time_ms": validation_ns,
        "checkpoint_sync_time_ms": blocked_ns,
        "checkpoint_async_time_ms": background_ns,
        "checkpoint_time_ms": blocked_ns + background_ns,
        "reprocessing_time_ms": ledger.total("reprocessing"),
        "fault_detection_time_ms": ledger.total("detection"),
        "system_restart_time_ms": ledger.total("restart"),
        "auto_restart_downtime_ms": after_faults_ns,
        "manual_downtime_ms": ledger.total("downtime") - after_faults_ns,
    }
    metrics: dict[str, int | float | None] = {f"training_{k}": v for k, v in counts.items()}
    metrics |= {f"training_{name}": ns / _MILLISECOND for name, ns in times.items()}
    ray = {metric: span_total(ledger, name) for name, metric in RAY_METRICS.items()}
    if any(count for count, _ in ray.values()):
        metrics |= {metric: ns / SECOND for metric, (_, ns) in ray.items()}
    return metrics
