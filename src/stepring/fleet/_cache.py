"""Remembers what was read of a folder's runs, for as long as their files stay the same.

It is one file in the user's cache, so the runs may be read-only. The file is replaced whole, and
of two callers the later wins. Its first line is a digest of the rest and of all that the results
depend on, so a damaged or outdated one is simply not used.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from typing import NamedTuple

from stepring import _core
from stepring._atomic import replace_file
from stepring._ids import digest
from stepring._version import VERSION
from stepring._warn import warn_once
from stepring.fleet._rows import Job, Part, RunRow

_READ = ("journal", "samples", "failed")  # the folders of a run that its row depends on


class Files(NamedTuple):
    """A run's files and folders as they were at one moment."""

    names: Sequence[str]
    stamp: int | None

    @classmethod
    def of(cls, path: str, *, process_folders: bool = True) -> "Files":
        names = ["."]
        for part in _READ:
            for folder, _, files in os.walk(os.path.join(path, part)):
                inner = folder[len(path) :].lstrip("/")
                if process_folders or not inner.startswith("journal/"):
                    names.append(inner)
                names += (f"{inner}/{name}" for name in files)
        return cls(names, _stamp(path, names))

    def are_same(self, path: str) -> bool:
        return self.stamp is not None and _stamp(path, self.names) == self.stamp


def _stamp(path: str, names: Sequence[str]) -> int | None:
    try:
        folder = os.open(path, os.O_PATH)
        try:
            found = [os.stat(name, dir_fd=folder) for name in names]
        finally:
            os.close(folder)
    except OSError:
        return None
    return hash(tuple([(each.st_ctime_ns, each.st_size, each.st_nlink) for each in found]))


class Cache:
    def __init__(self, directory: str, *settings: object) -> None:
        home = os.environ.get("XDG_CACHE_HOME", "")
        home = home if os.path.isabs(home) else os.path.expanduser("~/.cache")
        name = f"runs-{digest(os.path.realpath(directory))[:32]}"
        self._path = os.path.join(home, "stepring", name)
        self._directory = directory
        self._key = digest(VERSION, _installed_files(), settings).encode()
        self._entries = {}
        self._changed = False
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            seal, body = file.readline(100), file.read()
            if seal == self._seal(body):
                self._entries = json.loads(body)

    def get(self, name: str) -> list[Job] | None:
        if (entry := self._entries.get(name)) is None:
            return None
        names, stamp, jobs = entry
        if not Files(names.split("\0"), stamp).are_same(f"{self._directory}/{name}"):
            return None
        return [Job(RunRow._make(row), list(map(Part._make, parts))) for row, parts in jobs]

    def put(self, name: str, files: Files, jobs: list[Job]) -> None:
        self._entries[name] = "\0".join(files.names), files.stamp, jobs
        self._changed = True

    def save(self, names: Sequence[str]) -> None:
        """Forgets the runs that are not among `names`."""
        kept = {name: self._entries[name] for name in names if name in self._entries}
        if not self._changed and len(kept) == len(self._entries):
            return
        body = json.dumps(kept, separators=(",", ":")).encode()
        try:
            os.makedirs(os.path.dirname(self._path), mode=0o700, exist_ok=True)
            replace_file(self._path, self._seal(body) + body, mode=0o600)
        except OSError as error:
            warn_once(
                "cache",
                f"cannot write in {os.path.dirname(self._path)} ({error.strerror}), so the runs"
                " will be read again next time. Set XDG_CACHE_HOME to a writable directory.",
            )

    def _seal(self, body: bytes) -> bytes:
        return hashlib.sha256(self._key + body).hexdigest().encode() + b"\n"


def _installed_files() -> list[tuple[int, int]]:
    """Tells builds of one version apart. The built-in rules are among them."""
    paths = [_core.__file__]
    for folder, inner, names in os.walk(os.path.dirname(os.path.dirname(__file__))):
        inner[:] = [each for each in inner if each != "__pycache__"]
        paths += (os.path.join(folder, name) for name in names)
    return sorted((each.st_mtime_ns, each.st_size) for each in map(os.stat, paths))
