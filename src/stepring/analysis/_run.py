"""Finds and opens a run directory."""

import contextlib
import glob
import json
import os
import threading
from collections import Counter
from typing import Any

import numpy as np
import numpy.typing as npt

from stepring import _core
from stepring.analysis._attempts import Use, split_uses
from stepring.analysis._processes import arrange
from stepring.analysis._report import build_report
from stepring.recording import _writer
from stepring.recording._options import resolve_settings
from stepring.recording._status import STATUS_NAMES

_SWEEP_TIMEOUT_S = 30.0
_LONGEST_CURSOR = 4096
_ROW = np.dtype(
    [("start_ns", "i8"), ("duration_ns", "i8"), ("step", "i8"), ("name", "i4"), ("status", "i4")]
)


class RunError(ValueError):
    """A path is not a run that can be read. The message says why, and what to do."""


class Run:
    """A run directory, finished or still being written. Get it from `open_run()`.

    Each call reads what has been added since the last.
    """

    def __init__(self, path: str, use: int | None) -> None:
        self._path = path
        self._use = use
        self._lock = threading.Lock()  # a summary is for one thread at a time
        self._summaries: dict[str, _core.Summary] = {}

    @property
    def path(self) -> str:
        return self._path

    def __repr__(self) -> str:
        return f"<stepring.Run {self._path!r}>"

    def report(self) -> dict[str, Any]:
        """The dict that `stepring report --json` prints."""
        snapshots = self._read()
        uses = split_uses(arrange(snapshots.items()))
        names = (facts["about"].get("stepring.run") for facts in snapshots.values())
        unreadable = sum(
            facts["losses"]["skipped_bytes"] + facts["trailing_bytes"]
            for facts in snapshots.values()
            if facts["first_ns"] is None
        )
        name = next(filter(None, names), os.path.basename(self._path))
        return build_report(name, uses, self._number_among(uses), unreadable, self._rejected())

    def spans(self) -> dict[str, npt.NDArray[Any]]:
        """Every finished span, in order of start, as columns of equal length.

        They are `rank`, `name`, `step` (-1 for none), `start_ns`, `duration_ns` and `status`.
        """
        uses = split_uses(arrange(self._read().items()))
        tables, ranks, names = [np.empty(0, _ROW)], [np.empty(0, np.int64)], [np.empty(0, object)]
        for process in uses[self._number_among(uses) - 1].processes:
            data, texts = _core.read_table(self._path, process.stream)
            rows = np.frombuffer(data, _ROW).copy()
            rows["start_ns"] += process.shift_ns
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

    def _event_counts(self) -> dict[str, int]:
        """How many events each stream has had."""
        return {
            stream: facts["events"] + facts["losses"]["missing"] + facts["losses"]["trimmed"]
            for stream, facts in self._read().items()
        }

    def _rejected(self) -> Counter[str]:
        """What export could not deliver of each stream, by the cursors that it has stored."""
        counts: Counter[str] = Counter()
        for name in glob.glob("export/*/*.json", root_dir=self._path):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
                with open(os.path.join(self._path, name), "rb") as file:
                    cursor = json.loads(file.read(_LONGEST_CURSOR))
                if cursor["version"] == 1 and type(cursor["rejected"]) is int:
                    counts[os.path.basename(name).rsplit(".", 2)[0]] += max(cursor["rejected"], 0)
        return counts

    def _number_among(self, uses: list[Use]) -> int:
        if self._use is not None and not 1 <= self._use <= len(uses):
            raise RunError(f"{self._path} has uses 1 to {len(uses)}, and no use {self._use}")
        return self._use or len(uses)

    def _read(self) -> "dict[str, _core.Snapshot]":
        snapshots = self._update()
        # If writer and flusher were killed together, the last events are still in shared memory.
        directories = {
            facts["about"].get(".shm_dir", "") for facts in snapshots.values() if not facts["ended"]
        }
        with contextlib.suppress(ValueError):
            directories.add(resolve_settings({}, os.environ).options.shm_dir)
        for directory in directories - {""}:
            _writer.sweep(os.fsencode(directory), "", _SWEEP_TIMEOUT_S)
        for stream in _core.list_streams(self._path):
            if stream not in snapshots or not snapshots[stream]["ended"]:
                snapshots[stream] = self._snapshot(stream)
        return snapshots

    def _update(self) -> "dict[str, _core.Snapshot]":
        try:
            return {stream: self._snapshot(stream) for stream in _core.list_streams(self._path)}
        except OSError as error:
            raise RunError(f"cannot read {error.strerror}") from error

    def _snapshot(self, stream: str) -> "_core.Snapshot":
        with self._lock:
            if stream not in self._summaries:
                self._summaries[stream] = _core.Summary(self._path, stream)
            try:
                self._summaries[stream].update()
            except _core.NewerFormatError as error:
                raise RunError(str(error)) from None
            return self._summaries[stream].snapshot()


def open_run(path: str | os.PathLike[str] | None = None, *, use: int | None = None) -> Run:
    """Open the run directory `path`; by default, the latest under the `dir` option.

    If the run's name was used for several jobs, `use` picks one, from 1; the default is the last.
    """
    return Run(find_run(path), use)


def find_run(path: str | os.PathLike[str] | None) -> str:
    if path is None:
        try:
            directory = resolve_settings({}, os.environ).options.dir
        except ValueError as error:
            raise RunError(str(error)) from None
        if (latest := _latest_in(directory)) is None:
            raise RunError(
                f"there is no run in {directory}: give a run directory, or set STEPRING_DIR"
            )
        return latest

    given = os.fspath(path)
    if _is_run(given):
        return os.path.abspath(given)
    if not os.path.exists(given):
        problem = "there is no such directory"
    elif not os.path.isdir(given):
        problem = "it is a file"
    elif not os.access(given, os.R_OK | os.X_OK):
        problem = "you may not read it"
    else:
        problem = "it has no journal"
    nearby = _latest_in(given) or os.path.join("stepring-runs", given)
    hint = f"Did you mean {nearby}?" if _is_run(nearby) else "Give one such as stepring-runs/NAME."
    raise RunError(f"{given} is not a run directory: {problem}. {hint}")


def _is_run(path: str) -> bool:
    return os.path.isdir(os.path.join(path, "journal"))


def _latest_in(directory: str) -> str | None:
    """The run in which a process most recently began."""
    try:
        runs = [entry.path for entry in os.scandir(directory) if _is_run(entry.path)]
        return max(runs, key=lambda run: os.stat(f"{run}/journal").st_mtime_ns, default=None)
    except (OSError, ValueError):
        return None
