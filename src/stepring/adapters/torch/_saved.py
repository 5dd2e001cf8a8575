"""What a checkpoint holds, and how to know it again. Its files are only ever read."""

import io
import os
import stat
import sys
from enum import IntEnum
from itertools import islice
from typing import IO, NamedTuple

_SAMPLE_BYTES = 1 << 16
_MOST_ITEMS = 32  # that are looked at in each container


class Holds(IntEnum):
    NOTHING = 0  # of a training's state
    WEIGHTS = 1
    OPTIMIZER = 2


class Fingerprint(NamedTuple):
    content: str  # survives a rename or a copy
    written_ns: int  # tells apart equal contents; 0 for a buffer


def holds(value: object, depth: int = 3) -> Holds:
    torch = sys.modules["torch"]
    if isinstance(value, torch.optim.Optimizer):
        return Holds.OPTIMIZER
    if isinstance(value, torch.Tensor):
        return Holds(value.requires_grad and value.is_leaf)
    if isinstance(value, torch.nn.Module):
        return Holds.WEIGHTS
    found, items = Holds.NOTHING, value
    if isinstance(value, dict):
        if dict.__contains__(value, "param_groups"):
            return Holds.OPTIMIZER
        keys = (key for key in islice(dict.keys(value), _MOST_ITEMS) if isinstance(key, str))
        if any(key == "weight" or key.endswith((".weight", ".bias")) for key in keys):
            found = Holds.WEIGHTS
        elif type(value).__name__ == "OrderedDict" and hasattr(value, "_metadata"):
            return Holds.WEIGHTS
        items = dict.values(value)
    elif not isinstance(value, list | tuple):
        return found
    inner = islice(items, _MOST_ITEMS * (depth > 0))  # type: ignore[call-overload]
    return max([found, *(holds(each, depth - 1) for each in inner)])


def path_of(target: object) -> str | None:
    """Of a path, or of a stream that has one."""
    path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
    return (os.fsdecode(path) or None) if isinstance(path, str | os.PathLike) else None


def fingerprint(target: object) -> Fingerprint | None:
    """Of a local file, a distributed checkpoint's folder, or bytes in memory."""
    try:
        if type(target) is bytes:
            return _sample(io.BytesIO(target), 0)
        if type(target) is io.BytesIO:  # a subclass may count or send on what is read
            position = target.tell()
            try:
                return _sample(target, 0)
            finally:
                target.seek(position)
        if (path := path_of(target)) is None or _holds_a_lock(target):
            return None
        if os.path.isdir(path):
            path = os.path.join(path, ".metadata")
        if not stat.S_ISREG((status := os.stat(path)).st_mode):  # reading a pipe would empty it
            return None
        with open(path, "rb") as file:
            return _sample(file, status.st_mtime_ns)
    except (OSError, ValueError):
        return None


def _holds_a_lock(stream: object) -> bool:
    """Closing any descriptor of a file gives up the process's `lockf` locks on it."""
    try:
        with open(f"/proc/self/fdinfo/{stream.fileno()}", "rb") as facts:  # type: ignore[attr-defined]
            return b"POSIX" in facts.read()
    except (AttributeError, OSError, ValueError):
        return False


def _sample(file: IO[bytes], written_ns: int) -> Fingerprint | None:
    from hashlib import sha256

    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(_SAMPLE_BYTES)
    file.seek(max(size - _SAMPLE_BYTES, len(head)))
    content = f"{size}-{sha256(head + file.read(_SAMPLE_BYTES)).hexdigest()[:24]}"
    # PyTorch's format is a zip file, which ends with a checksum of each tensor. In any other, what
    # was not read may differ.
    if size > 2 * _SAMPLE_BYTES and not head.startswith(b"PK\x03\x04"):
        return Fingerprint(f"{content}-{written_ns}", written_ns) if written_ns else None
    return Fingerprint(content, written_ns)
