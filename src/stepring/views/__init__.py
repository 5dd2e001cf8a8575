"""Shows a report to a person. Private."""

from stepring.views._compare import render_comparison
from stepring.views._devices import (
    BUSY,
    GPU_HEADINGS,
    TEMPERATURE,
    THROTTLED,
    device_sentences,
    figure,
    gpu_cells,
    gpu_name,
    notable_gpus,
)
from stepring.views._evidence import EvidenceRow, evidence_rows
from stepring.views._fleet import (
    began,
    fleet_headline,
    no_suspicion,
    render_fleet,
    run_remark,
    suspicion,
)
from stepring.views._sentences import (
    fault_lines,
    fault_stacks,
    finding_place,
    not_ok,
    parallelism_sentences,
    rank_cells,
    record_details,
    spans_by_name,
)
from stepring.views._styles import NOTABLE, SEVERE
from stepring.views._terminal import render_report
from stepring.views._verdict import checkpoint_interval, judge
from stepring.views._watch import watch

__all__ = [
    "BUSY",
    "GPU_HEADINGS",
    "NOTABLE",
    "SEVERE",
    "TEMPERATURE",
    "THROTTLED",
    "EvidenceRow",
    "began",
    "checkpoint_interval",
    "device_sentences",
    "evidence_rows",
    "fault_lines",
    "fault_stacks",
    "figure",
    "finding_place",
    "fleet_headline",
    "gpu_cells",
    "gpu_name",
    "judge",
    "no_suspicion",
    "not_ok",
    "notable_gpus",
    "parallelism_sentences",
    "rank_cells",
    "record_details",
    "render_comparison",
    "render_fleet",
    "render_report",
    "run_remark",
    "spans_by_name",
    "suspicion",
    "watch",
]
