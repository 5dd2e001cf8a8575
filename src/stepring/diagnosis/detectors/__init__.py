"""Each file measures one kind of trouble, and gives the rules its subjects."""

from stepring.diagnosis.detectors._detector import (
    FAINT,
    Detector,
    Loss,
    Present,
    Scope,
    Subject,
    Surroundings,
)
from stepring.diagnosis.detectors._hang import (
    HANG,
    SHORTEST_HANG_S,
    CollectiveHang,
    Standing,
    standings,
    standstill_positions,
)
from stepring.diagnosis.detectors._registry import DETECTORS, SCOPES, is_of_steps
from stepring.diagnosis.detectors._stall import STALL
from stepring.diagnosis.detectors._window import WINDOW

__all__ = [
    "DETECTORS",
    "FAINT",
    "HANG",
    "SCOPES",
    "SHORTEST_HANG_S",
    "STALL",
    "WINDOW",
    "CollectiveHang",
    "Detector",
    "Loss",
    "Present",
    "Scope",
    "Standing",
    "Subject",
    "Surroundings",
    "is_of_steps",
    "standings",
    "standstill_positions",
]
