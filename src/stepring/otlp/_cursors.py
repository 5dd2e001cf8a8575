"""How far each destination has got in each stream. This is a stored format.

`<run>/export/<destination>/<stream>.<signal>.json` holds one JSON object:

    {"version": 1, "cursor": 120, "delivered": 118, "rejected": 2, "complete": true}

`<destination>` is the first 16 hex digits of the SHA-256 of "<protocol> <endpoint>", the endpoint
being without credentials or query. Headers play no part, so a new token resumes where the old one
stopped. `cursor` is the first event not yet dealt with; `delivered` and `rejected` count log
records or spans; `complete` says that the stream has ended and all of it has been dealt with.

A stream of samples has `samples-` before its name, and never ends.

Keys may be added, and readers ignore those they don't know. A file that is missing, damaged or of
another version means "from the start": sending twice is allowed, and skipping is not.
"""

import contextlib
import hashlib
import json
import os
from typing import NamedTuple

from stepring._atomic import replace_file
from stepring.config import Destination, describe_endpoint

_VERSION = 1
_LONGEST_FILE = 4096


class Position(NamedTuple):
    cursor: int = 0
    delivered: int = 0
    rejected: int = 0
    complete: bool = False


class CursorStore:
    """The positions of one signal at one destination. No method raises on a bad file."""

    def __init__(self, run_path: str, signal: str, destination: Destination) -> None:
        identity = f"{destination['protocol']} {describe_endpoint(destination)}"
        digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self._directory = os.path.join(run_path, "export", digest)
        self._signal = signal

    def load(self, stream: str) -> Position:
        try:
            with open(self._path(stream), "rb") as file:
                stored = json.loads(file.read(_LONGEST_FILE))
            position = Position(*(stored[key] for key in Position._fields))
            known = stored["version"] == _VERSION
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return Position()
        *counts, complete = position
        valid = all(type(count) is int and 0 <= count < 1 << 63 for count in counts)
        return position if known and valid and isinstance(complete, bool) else Position()

    def save(self, stream: str, position: Position) -> bool:
        """Replace the stored position in one step, and say whether that worked."""
        line = json.dumps({"version": _VERSION, **position._asdict()}) + "\n"
        try:
            if not os.path.isdir(self._directory):
                # Not makedirs, which would bring back a run that the user has deleted.
                for directory in (os.path.dirname(self._directory), self._directory):
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(directory)
            replace_file(self._path(stream), line.encode())
        except OSError:
            return False
        return True

    def _path(self, stream: str) -> str:
        return os.path.join(self._directory, f"{stream}.{self._signal}.json")
