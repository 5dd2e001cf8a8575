"""A run's finished spans, as arrays."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from stepring import _core
from stepring.model import STATUS_NAMES
from stepring.run._processes import Process

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Of csrc/spans/table.h.
_ROW = [("start_ns", "i8"), ("duration_ns", "i8"), ("step", "i8"), ("name", "i4"), ("status", "i4")]


def span_rows(run_path: str, process: Process) -> tuple[NDArray[Any], list[str]]:
    """One process's spans, and the names that their `name` column numbers."""
    import numpy as np  # which the rest of this folder does without

    data, names = _core.read_table(run_path, process.stream)
    rows = np.frombuffer(data, _ROW).copy()
    rows["start_ns"] += process.shift_ns
    return rows, names


def span_columns(run_path: str, processes: Iterable[Process]) -> dict[str, NDArray[Any]]:
    import numpy as np

    tables, ranks, names = [np.empty(0, _ROW)], [np.empty(0, np.int64)], [np.empty(0, object)]
    for process in processes:
        rows, texts = span_rows(run_path, process)
        tables.append(rows)
        ranks.append(np.full(len(rows), process.rank))
        names.append(np.array(texts, object)[rows["name"]])
    table = np.concatenate(tables)
    order = np.lexsort((-table["duration_ns"], table["start_ns"]))
    return {
        "rank": np.concatenate(ranks)[order],
        "name": np.concatenate(names)[order],
        "step": table["step"][order],
        "start_ns": table["start_ns"][order],
        "duration_ns": table["duration_ns"][order],
        "status": np.array(STATUS_NAMES, object)[table["status"][order]],
    }
