"""Puts a Report together, and compares two."""

from stepring.report._charts import Charts, RankSeries, Table
from stepring.report._compare import compare_runs
from stepring.report._devices import DeviceFigures
from stepring.report._report import build_report
from stepring.report._step_log import Measure, StepLog
from stepring.report._tables import table_of

__all__ = [
    "Charts",
    "DeviceFigures",
    "Measure",
    "RankSeries",
    "StepLog",
    "Table",
    "build_report",
    "compare_runs",
    "table_of",
]
