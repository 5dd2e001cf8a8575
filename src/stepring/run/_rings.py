"""Saves what a run's ended processes left in this node's rings, and counts what stays unsaved."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator

from stepring import _core
from stepring.config import read_options, ring_directories

_SWEEP_TIMEOUT_S = 30.0
# csrc/journal/format.h specifies the note, and csrc/flusher/unsaved.h its link beside a ring.
_NOTE = r"(?P<stream>[0-9a-f]+)\.(?P<count>[0-9]{1,19})\.unsaved(?P<directory>%.*)?"


class Rings:
    def __init__(self, run_path: str, *, saves: bool = True) -> None:
        self._sweep = _sweep if saves else lambda directories: None
        self._path = run_path
        self._directories: set[str] = set()  # of processes that had not ended
        self._unsaved: dict[str, int] = {}  # by stream
        self._begun: set[str] = set()  # the streams that have an event

    def read(
        self, read_journal: "Callable[[], dict[str, _core.Snapshot]]"
    ) -> "dict[str, _core.Snapshot]":
        """Read the journal once it has all that can be saved from here."""
        named = {(note["directory"] or "").replace("%", "/") for note in self._notes(())}
        directories = self._directories | named | _own_directories()
        self._sweep(directories)
        notes = list(self._notes(directories))  # first, so that none is newer than the journal
        snapshots = read_journal()
        self._directories = {
            facts["about"].get(".shm_dir", "") for facts in snapshots.values() if not facts["ended"]
        }
        if others := self._directories - directories - {""}:
            self._sweep(others)
            notes += self._notes(others)
            snapshots = read_journal()

        self._begun = {name for name, facts in snapshots.items() if facts["first_ns"] is not None}
        reached = {
            name: each["cursor"] + each["losses"]["dropped"] for name, each in snapshots.items()
        }
        due = dict(reached)
        for note in notes:
            due[note["stream"]] = max(due.get(note["stream"], 0), int(note["count"]))
        self._unsaved = {
            name: count - (reached[name] if name in self._begun else 0)
            for name, count in due.items()
        }
        return snapshots

    def unsaved(self, streams: Collection[str]) -> int:
        """The events that the latest `read` lacked: of `streams`, and of those with no event."""
        others = self._begun.difference(streams)
        return sum(count for name, count in self._unsaved.items() if name not in others)

    def _notes(self, directories: Collection[str]) -> Iterator[re.Match[str]]:
        yield from _matches(os.path.join(self._path, "journal"), _NOTE)
        for directory in directories:
            for note in _matches(directory, f"stepring-{_NOTE}"):
                link = os.path.join(directory, note.string)
                with contextlib.suppress(OSError):
                    if os.lstat(link).st_uid == os.geteuid() and os.path.samefile(link, self._path):
                        yield note


def _own_directories() -> set[str]:
    """Where a job started with this environment would put its rings."""
    directories: set[str] = set()
    with contextlib.suppress(ValueError, OSError):
        directories.update(ring_directories(read_options({}, os.environ)[0].shm_dir))
    return directories


def _matches(directory: str, pattern: str) -> list[re.Match[str]]:
    try:
        return list(filter(None, map(re.compile(pattern).fullmatch, os.listdir(directory))))
    except (OSError, ValueError):
        return []


def _sweep(directories: set[str]) -> None:
    for directory in directories - {""}:
        _core.sweep(directory, _SWEEP_TIMEOUT_S)
