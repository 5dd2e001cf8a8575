"""Reads the small files of /proc and /sys, with fewer system calls than `open` makes."""

import os

_BLOCK = 4096


def read_start(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 512)
    finally:
        os.close(descriptor)


def read_text(path: str) -> str:
    """All of it, or nothing if the kernel lacks it or refuses."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.fsdecode(b"".join(iter(lambda: os.read(descriptor, _BLOCK), b"")))
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def read_number(path: str) -> int | None:
    try:
        return int(read_start(path))
    except (OSError, ValueError):
        return None


def stat_fields(text: bytes) -> list[bytes]:
    """Of a `stat` file, at their numbers in proc(5). The name, which may be anything, is blank."""
    return [b"", b"", b"", *text.rpartition(b")")[2].split()]
