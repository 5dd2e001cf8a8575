"""The nouns that every part shares: names of events, metrics and series. Standard library only."""

from stepring.model._device_metrics import (
    DCGM_NVLINK_ERRORS,
    ENERGY,
    LINK_COUNTERS,
    METRICS,
    OLD_NAMES,
    POWER,
    Metric,
    describe,
    is_link_error,
)
from stepring.model._events import (
    ABORTED,
    FAILED,
    OK,
    SECOND,
    SKIPPED,
    STANDARD_SPANS,
    STATUS_NAMES,
)
from stepring.model._gpu_mapping import gpus_of
from stepring.model._sample_streams import (
    DEFINITION,
    GAP_KEY,
    OFFER,
    WELCOME,
    checkpoint_note_path,
    samples_path,
    stored_about,
)
from stepring.model._series import BOUNDS_S, RAY_METRICS, Collection, Histogram, Point

__all__ = [
    "ABORTED",
    "BOUNDS_S",
    "DCGM_NVLINK_ERRORS",
    "DEFINITION",
    "ENERGY",
    "FAILED",
    "GAP_KEY",
    "LINK_COUNTERS",
    "METRICS",
    "OFFER",
    "OK",
    "OLD_NAMES",
    "POWER",
    "RAY_METRICS",
    "SECOND",
    "SKIPPED",
    "STANDARD_SPANS",
    "STATUS_NAMES",
    "WELCOME",
    "Collection",
    "Histogram",
    "Metric",
    "Point",
    "checkpoint_note_path",
    "describe",
    "gpus_of",
    "is_link_error",
    "samples_path",
    "stored_about",
]
