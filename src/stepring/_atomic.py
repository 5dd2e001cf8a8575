"""Writes a file or a directory whole, or not at all."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from typing import BinaryIO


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
    partial = f"{target}.{os.getpid()}.partial"
    try:
        with open(partial, "wb") as file:
            yield file
        os.replace(partial, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


@contextlib.contextmanager
def new_directory(path: str) -> Iterator[str]:
    """A directory to fill, which becomes `path` only if the block succeeds."""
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
