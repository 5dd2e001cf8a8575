"""Finds the detectors of this folder, so that a new one need be listed nowhere."""

import importlib
import os
import pkgutil

from stepring.diagnosis.detectors._detector import Detector

for _module in pkgutil.iter_modules([os.path.dirname(__file__)]):
    importlib.import_module(f"{__package__}.{_module.name}")

DETECTORS = tuple(sorted(Detector.__subclasses__(), key=lambda each: each.__module__))
SCOPES = {scope.name: scope for each in DETECTORS for scope in each.scopes}
_METRICS = {name for scope in SCOPES.values() for name in scope.metrics}


def is_of_steps(name: str) -> bool:
    """If not, it is a device's reading, and one rank's does not stand for another's."""
    return name in _METRICS or name.startswith("span_")
