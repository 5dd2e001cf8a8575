"""Finds the causes of this folder, so that a new one need be listed nowhere."""

import importlib
import os
import pkgutil

from stepring.diagnosis.causes._cause import Cause
from stepring.steps import Signal

for _module in pkgutil.iter_modules([os.path.dirname(__file__)]):
    if _module.name.startswith("_by_"):
        importlib.import_module(f"{__package__}.{_module.name}")

_KINDS: list[type] = [*Cause.__subclasses__()]
CAUSES: tuple[Cause, ...] = tuple(sorted((each() for each in _KINDS), key=lambda each: each.order))
CAUSE_SIGNALS = tuple(Signal(name) for each in CAUSES for name in each.events)
METRICS = sorted({name for each in CAUSES for name in each.metrics})
