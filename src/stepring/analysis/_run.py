"""A run directory, opened for reading."""

import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from stepring import _core
from stepring.analysis._devices import DeviceFigures
from stepring.analysis._diagnosis import Diagnosis
from stepring.analysis._directory import find_run
from stepring.analysis._facts import Fact
from stepring.analysis._follower import Follower, RunError
from stepring.analysis._measures import Measured
from stepring.analysis._processes import Process
from stepring.analysis._report import Reading, build_report
from stepring.analysis._rings import Rings
from stepring.analysis._rules import RuleSet, load_rules
from stepring.analysis._samples import Samples
from stepring.recording._status import STATUS_NAMES

__all__ = ["Run", "RunError", "open_run", "span_rows"]

_MOST_THREADS = 4
_ROW = np.dtype(
    [("start_ns", "i8"), ("duration_ns", "i8"), ("step", "i8"), ("name", "i4"), ("status", "i4")]
)


class Run:
    """A run directory, finished or still being written. Get it from `open_run()`.

    Each call reads what has been added since the last.
    """

    def __init__(self, path: str, use: int | None, rules: RuleSet) -> None:
        self._path = path
        self._use = use
        self._lock = threading.Lock()
        self._follower = Follower(path, threads=min(len(os.sched_getaffinity(0)), _MOST_THREADS))
        self._diagnosis = Diagnosis(path, rules)
        self._devices = DeviceFigures(path)
        self._rings = Rings(path)

    @property
    def path(self) -> str:
        return self._path

    def __repr__(self) -> str:
        return f"<stepring.Run {self._path!r}>"

    def report(self) -> dict[str, Any]:
        """The dict that `stepring report --json` prints."""
        with self._lock:
            reading = self._follower.reading(self._read(), self._use)
            return self._report(reading, self._diagnosis)

    def spans(self) -> dict[str, npt.NDArray[Any]]:
        """Every finished span, in order of start, as columns of equal length.

        They are `rank`, `name`, `step` (-1 for none), `start_ns`, `duration_ns` and `status`.
        """
        with self._lock:
            use, _ = self._follower.use(self._read(), self._use)
        tables, ranks, names = [np.empty(0, _ROW)], [np.empty(0, np.int64)], [np.empty(0, object)]
        for process in use.processes:
            rows, texts = span_rows(self._path, process)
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

    def _observe(
        self, on_window: Callable[[Measured, list[Fact]], None]
    ) -> tuple[dict[str, Any], Reading, Samples]:
        """The report, from a fresh pass that shows each window, an unfinished one included."""

        def show(window: Measured | None, facts: list[Fact]) -> None:
            if window is not None:
                on_window(window, facts)

        rules = self._diagnosis.rules
        diagnosis = Diagnosis(self._path, rules, on_window=show, observe_unfinished=True)
        with self._lock:
            reading = self._follower.reading(self._read(), self._use)
            return self._report(reading, diagnosis), reading, self._devices.samples

    def _report(self, reading: Reading, diagnosis: Diagnosis) -> dict[str, Any]:
        report = build_report(reading, diagnosis.update(reading.use), self._devices.report(reading))
        if unsaved := self._rings.unsaved([each.stream for each in reading.use.processes]):
            report["events"]["missing"] += unsaved
            report["complete"] = False
        return report

    def _processes(self) -> list[Process]:
        """Those of every use."""
        with self._lock:
            return self._follower.processes(self._read())

    def _read(self) -> "dict[str, _core.Snapshot]":
        return self._rings.read(self._follower.snapshots)


def span_rows(run_path: str, process: Process) -> tuple[npt.NDArray[Any], list[str]]:
    """One process's spans, and the names that their `name` column numbers."""
    data, names = _core.read_table(run_path, process.stream)
    rows = np.frombuffer(data, _ROW).copy()
    rows["start_ns"] += process.shift_ns
    return rows, names


def open_run(
    path: str | os.PathLike[str] | None = None,
    *,
    use: int | None = None,
    rules: str | os.PathLike[str] | None = None,
    window: int | str | None = None,
) -> Run:
    """Open the run directory `path`; by default, the latest under the `dir` option.

    If the run's name was used for several jobs, `use` picks one, from 1; the default is the last.
    `rules` is a YAML file that adds to the built-in rules, and `window` is how much is analysed at
    a time: "auto", "epoch" or a number of steps. See docs/rules.md.
    """
    return Run(find_run(path), use, load_rules(rules, window))
