"""The report, its parts, and its JSON. Apart, so that a trainer need not build the classes."""

from stepring.model.report._changes import FindingChange, Origin
from stepring.model.report._comparison import ComparedRun, Comparison
from stepring.model.report._json import to_json
from stepring.model.report._report import (
    BUCKETS,
    HANG,
    RECOVERY,
    AttemptTime,
    CheckpointAdvice,
    Coverage,
    Energy,
    Fault,
    Finding,
    FoldedPeriod,
    Gpu,
    Link,
    Raised,
    Rank,
    RankUsage,
    Reading,
    Report,
    SpanTotal,
    State,
)

__all__ = [
    "BUCKETS",
    "HANG",
    "RECOVERY",
    "AttemptTime",
    "CheckpointAdvice",
    "ComparedRun",
    "Comparison",
    "Coverage",
    "Energy",
    "Fault",
    "Finding",
    "FindingChange",
    "FoldedPeriod",
    "Gpu",
    "Link",
    "Origin",
    "Raised",
    "Rank",
    "RankUsage",
    "Reading",
    "Report",
    "SpanTotal",
    "State",
    "to_json",
]
