"""Keeps Python 3.12's warning about forking with threads from being about ours alone."""

import contextlib
import functools
import os
import re
import sys
import warnings
from typing import cast

# They are safe across a fork: see csrc/ring/keeper.h and helper.h.
_OUR_THREADS = (b"stepring-keeper\n", b"stepring-parent\n")


@functools.cache
def excuse_our_threads() -> None:
    """Stopping the keeper for a fork would leave a death in that moment unseen, so this filters."""
    if sys.version_info >= (3, 12):
        message = re.compile(r"This process \(pid=\d+\) is multi-threaded, use of fork")
        entry = ("ignore", message, DeprecationWarning, None, 0)
        # Versions differ on whether they count the threads before or after the second of these.
        update = functools.partial(_filter_if_only_ours, entry)
        os.register_at_fork(before=update, after_in_parent=update)


def _filter_if_only_ours(entry: object) -> None:
    # Not filterwarnings(), after which each warning that was shown once is shown again.
    filters = cast("list[object]", warnings.filters)
    with contextlib.suppress(ValueError):
        filters.remove(entry)
    with contextlib.suppress(OSError):
        names = map(_thread_name, os.listdir("/proc/self/task"))
        others = (name for name in names if name not in _OUR_THREADS)
        next(others, None)  # the one that forks
        if next(others, None) is None:
            filters.insert(0, entry)


def _thread_name(thread: str) -> bytes:
    with open(f"/proc/self/task/{thread}/comm", "rb", buffering=0) as file:
        return file.read()
