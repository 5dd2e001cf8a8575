"""Facts in the envelope of DFAnalyzer, `analyzer.fact-envelope.v1`."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from stepring._ids import digest
from stepring._words import ranges

if TYPE_CHECKING:
    from stepring.diagnosis import Fact
    from stepring.steps import Window

_SCHEMA = "analyzer.fact-envelope.v1"
_LABELS = ((0.85, "critical"), (0.60, "high"), (0.30, "medium"), (-math.inf, "low"))
_LAYERS = {"DATA": "fetch_data", "CHECKPOINT": "checkpoint"} | dict.fromkeys(
    ("BATCH", "FORWARD", "BACKWARD", "OPTIMIZER"), "compute"
)
_LAYERS_OF_BUCKETS = {"input": "fetch_data", "productive": "compute"}  # for a fact with no phase


def envelope_frames(run: str, window: Window | None, facts: Sequence[Fact]) -> list[bytes]:
    """The metadata and the envelope. `window` is None for a present state, such as a hang."""
    view = next((each.subject.scope.name for each in facts), "hang") if window is None else "window"
    content = [_fact(run, view, window, fact) for fact in facts]
    metadata = {
        "artifact_type": "analysis_facts",
        "schema_version": _SCHEMA,
        "fact_count": len(content),
    }
    envelope = {
        "schema_version": _SCHEMA,
        "context": {
            "run_id": run,
            "layers": sorted({each["scope"]["layer"] for each in content} - {None}),
            "view_types": [view],
            "time_granularity": None,
            "time_resolution": None,
            "total_event_count": None,
            "window_type_counts": {view: len(content)},
        },
        "facts": content,
        "fact_count_by_view": {view: len(content)},
    }
    return [json.dumps(each, allow_nan=False).encode() for each in (metadata, envelope)]


def _fact(run: str, view: str, window: Window | None, fact: Fact) -> dict[str, Any]:
    """As JSON."""
    rule, subject = fact.rule, fact.subject
    attempt = None if window is None else _whole(window.table.attempt)
    index = None if window is None else _whole(window.table.index)
    rank, start_ns = _whole(subject.rank), _whole(subject.start_ns)
    ranks = ranges(sorted(map(int, subject.ranks))).replace(" ", "")
    phase = subject.phase
    layer = _LAYERS.get(phase, phase) if phase else _LAYERS_OF_BUCKETS.get(rule.bucket or "")
    return {
        "schema_version": "analysisfact.v1",
        "fact_id": digest(run, attempt, index, start_ns, rule.id, rank, subject.phase)[:16],
        "fact_type": rule.type,
        "window": {
            "run_id": run,
            "view_type": view,
            "window_index": index,
            "epoch": None if window is None else _whole(window.table.epoch),
            "step": _whole(subject.step),
            "time_bucket": None,
            "t0_ns": start_ns,
            "t1_ns": _whole(subject.end_ns),
            "trigger": "rule_eval",
        },
        "scope": {
            "workload": None,
            "layer": layer,
            "entity": None if rank is None else f"rank:{rank}",
            "rank_set": ranks or ("all" if rank is None else str(rank)),
        },
        "evidence": {
            "metrics": {name: _finite(value) for name, value in fact.evidence.items()},
            "cost_s": _finite(fact.cost_s),
            "phase": subject.phase,
            "attempt": attempt,
        },
        "severity": {
            "score": float(fact.severity),
            "label": next(label for least, label in _LABELS if fact.severity >= least),
            "method": "rule_expr",
        },
        "confidence": _finite(fact.confidence),
        "opportunity_tags": list(rule.tags),
        "provenance": {
            "rule_id": rule.id,
            "rule_version": rule.version,
            "metric_source": "stepring",
            "view_key": [view],
        },
    }


def _whole(value: int | None) -> int | None:
    return None if value is None else int(value)  # it may be NumPy's


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
