"""Writes a file or a directory whole, or not at all."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import BinaryIO


def replace_file(path: str, content: bytes, mode: int | None = None) -> None:
    """In one step, so that no reader sees half of it. `mode` holds whatever the umask."""
    with _replacing(path, mode) as file:
        file.write(content)


@contextlib.contextmanager
def whole_or_nothing(path: str) -> Iterator[BinaryIO]:
    """A file to fill, which becomes `path` only if the block succeeds. "-" is standard output."""
    if path == "-":
        yield sys.stdout.buffer
        return
    target = os.path.realpath(path)  # or a link would be replaced, and its file left as it was
    if os.path.exists(path) and not os.path.isfile(target):  # a pipe or device is not replaced
        with open(path, "wb") as file:
            yield file
        return
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise FileNotFoundError(f"cannot write {path}: its directory does not exist")
    with _replacing(target) as file:
        yield file


@contextlib.contextmanager
def new_directory(path: str) -> Iterator[str]:
    """A directory to fill, which becomes `path` only if the block succeeds."""
    import shutil  # slow, and a flusher needs only the rest of this module

    path = os.path.abspath(path)
    if os.path.lexists(path) and not (os.path.isdir(path) and not os.listdir(path)):
        raise FileExistsError(f"{path} exists, and is never overwritten: give -o a new path")
    scratch = os.path.join(os.path.dirname(path), f".partial-{os.urandom(6).hex()}")
    try:
        os.makedirs(scratch)
        yield scratch
        os.rename(scratch, path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _replacing(path: str, mode: int | None = None) -> Iterator[BinaryIO]:
    partial = f"{path}.{os.urandom(4).hex()}.partial"  # another node may be writing it too
    try:
        # Made with the mode, so that a secret's file is never open to others.
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode or 0o666)
        with open(descriptor, "wb") as file:
            if mode is not None:
                os.fchmod(descriptor, mode)
            yield file
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise
