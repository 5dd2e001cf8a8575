"""The step table: what each rank did in each step, a window at a time."""

from stepring.steps._calls import COMM
from stepring.steps._file_calls import METADATA, WRITE, FileCalls, ProcessCalls
from stepring.steps._measure import REPLAY_SIGNALS, measure
from stepring.steps._median import median
from stepring.steps._reader import Windowing, WindowReader
from stepring.steps._replay import medians
from stepring.steps._replayed import ReplayedWindow
from stepring.steps._stalls import Stall
from stepring.steps._synced import SyncedWindow
from stepring.steps._table import (
    BACKWARD,
    BATCH,
    CHECKPOINT,
    DATA,
    FORWARD,
    LAST_PHASE,
    OPTIMIZER,
    VALIDATION,
    Mask,
    Numbers,
    Operations,
    Phase,
    Seconds,
    Signal,
    StepTable,
    Values,
)
from stepring.steps._window import Memory, Window, middle

__all__ = [
    "BACKWARD",
    "BATCH",
    "CHECKPOINT",
    "COMM",
    "DATA",
    "FORWARD",
    "LAST_PHASE",
    "METADATA",
    "OPTIMIZER",
    "REPLAY_SIGNALS",
    "VALIDATION",
    "WRITE",
    "FileCalls",
    "Mask",
    "Memory",
    "Numbers",
    "Operations",
    "Phase",
    "ProcessCalls",
    "ReplayedWindow",
    "Seconds",
    "Signal",
    "Stall",
    "StepTable",
    "SyncedWindow",
    "Values",
    "Window",
    "WindowReader",
    "Windowing",
    "measure",
    "median",
    "medians",
    "middle",
]
