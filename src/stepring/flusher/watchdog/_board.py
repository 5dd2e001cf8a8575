"""The files through which a job's helpers agree that every rank hangs.

Each helper posts its ranks for as long as all of them stand still. Rank 0's helper reads the
posts, and posts the verdict. A post counts only while it is seen to change, so no clocks are
compared, and a node that is suspended, dead or out of view has no part in a verdict.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from stepring._atomic import replace_file

_FRESH_S = 4.0
_VERDICT = "verdict"


class Still(NamedTuple):
    """A rank that shows no sign of life."""

    rank: int
    stream: str
    quiet_s: float
    limit_s: float  # for where it stands; 0 if it has ended
    steps: tuple[int, int]  # the last that it completed, and how many
    in_collective: bool


class Board:
    """Any call can raise OSError."""

    def __init__(self, run_path: str, name: str) -> None:
        self._directory = os.path.join(run_path, "hangs")
        self._name = f"{name}.json"
        self._posted = True  # perhaps by the helper before this one
        self._seen: dict[str, tuple[str, float]] = {}  # each post's mark, and when that changed

    def post(self, ranks: list[Still]) -> None:
        self._posted = True
        self._write(self._name, [os.urandom(8).hex(), ranks])

    def withdraw(self) -> None:
        self._seen.clear()
        if self._posted:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(self._directory, self._name))
            self._posted = False

    def others(self) -> list[Still]:
        found = []
        for name in os.listdir(self._directory):
            if name.endswith(".json") and name != self._name:
                with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
                    mark, ranks = json.loads(self._read(name))
                    before, changed = self._seen.get(name, (mark, -_FRESH_S))
                    changed = changed if mark == before else time.monotonic()
                    self._seen[name] = mark, changed
                    if time.monotonic() - changed < _FRESH_S:
                        found += [Still(*each) for each in ranks]
        return found

    def condemn(self, streams: Iterable[str]) -> None:
        self._write(_VERDICT, sorted(streams))

    def condemned(self) -> set[str]:
        """Streams, and so never the ranks of a later attempt."""
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            return set(json.loads(self._read(_VERDICT)))
        return set()

    def _write(self, name: str, content: object) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._directory)
        replace_file(os.path.join(self._directory, name), json.dumps(content).encode())

    def _read(self, name: str) -> bytes:
        with open(os.path.join(self._directory, name), "rb") as file:
            return file.read()
