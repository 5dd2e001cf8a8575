"""Reads the small files of /proc and /sys, with fewer system calls than `open` makes."""

import os


def read_start(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 512)
    finally:
        os.close(descriptor)
