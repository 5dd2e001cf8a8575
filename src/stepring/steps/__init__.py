"""The step table: what each rank did in each step, a window at a time."""

from stepring.steps._reader import Windowing, WindowReader
from stepring.steps._table import (
    BATCH,
    DATA,
    FORWARD,
    OPTIMIZER,
    Mask,
    Phase,
    Seconds,
    Signal,
    StepTable,
)
from stepring.steps._window import Window, measure, middle

__all__ = [
    "BATCH",
    "DATA",
    "FORWARD",
    "OPTIMIZER",
    "Mask",
    "Phase",
    "Seconds",
    "Signal",
    "StepTable",
    "Window",
    "WindowReader",
    "Windowing",
    "measure",
    "middle",
]
