"""Tells the recorder of an exec, which from outside the process looks just like a kill."""

import functools
import os
from collections.abc import Callable


@functools.cache
def watch_for_exec(record: Callable[[str], None]) -> None:
    """Wrap the two functions that every `os.exec*` calls. `record` takes an event's name.

    An audit hook would slow each `id()` and `open()` of the program, and is not told of a failure.
    """
    for name in ("execv", "execve"):
        replace = getattr(os, name)
        setattr(os, name, announced := _announcing(replace, record))
        if replace in os.supports_fd:
            os.supports_fd.add(announced)


def _announcing(
    replace: Callable[..., object], record: Callable[[str], None]
) -> Callable[..., object]:
    @functools.wraps(replace)
    def announced(*arguments: object, **keywords: object) -> object:
        try:
            record("PROCESS_EXEC")
            return replace(*arguments, **keywords)
        finally:
            record("PROCESS_EXEC_FAILED")

    announced.__module__ = "os"  # where pickle looks for it
    return announced
