"""The file in which a flusher, which has no standard error, lists its problems for its trainers."""

import contextlib
import os
import threading

from stepring._atomic import replace_file

_MOST_PROBLEMS = 40


class WarningFile:
    """For any thread."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._problems: dict[str, str] = {}
        self._lock = threading.RLock()
        self._removed = False

    def add(self, topic: str, problem: str) -> None:
        """Keep the first problem of each topic, for the next `write`."""
        with self._lock:
            if len(self._problems) < _MOST_PROBLEMS:
                self._problems.setdefault(topic, problem)

    def warn(self, topic: str, problem: str) -> None:
        with self._lock:
            known = len(self._problems)
            self.add(topic, problem)
            if len(self._problems) > known:
                self.write()

    def write(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if not self._removed:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(os.path.dirname(self._path))
                text = "\n".join(self._problems.values()).encode(errors="replace")
                replace_file(self._path, text)

    def remove(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._removed = True
            os.unlink(self._path)
