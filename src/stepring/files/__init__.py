"""Writes a run out as files, and reads one in. Private."""

from stepring.files._dftracer import write_dftracer
from stepring.files._export import folded_events, write_lines, write_parquet
from stepring.files._import import import_run, list_files
from stepring.files._json_lines import BadLine, parse_line
from stepring.files._perfetto import write_perfetto
from stepring.files._trace_lines import TraceLine, TraceReader
from stepring.files._trace_process import TraceProcess

__all__ = [
    "BadLine",
    "TraceLine",
    "TraceProcess",
    "TraceReader",
    "folded_events",
    "import_run",
    "list_files",
    "parse_line",
    "write_dftracer",
    "write_lines",
    "write_parquet",
    "write_perfetto",
]
