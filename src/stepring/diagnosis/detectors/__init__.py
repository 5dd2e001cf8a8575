"""Each file measures one kind of trouble, and gives the rules its subjects."""

import importlib
import pkgutil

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

# The detectors are found here, so that a new one need be listed nowhere.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__package__}.{_module.name}")

DETECTORS = tuple(sorted(Detector.__subclasses__(), key=lambda each: each.__module__))
SCOPES = {scope.name: scope for each in DETECTORS for scope in each.scopes}
_METRICS = {name for scope in SCOPES.values() for name in scope.metrics}


def is_of_steps(name: str) -> bool:
    """If not, it is a device's reading, and one rank's does not stand for another's."""
    return name in _METRICS or name.startswith("span_")
