"""Tells the recorder of an exec, which from outside the process looks just like a kill."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stepring.recording._recorder import Recorder

_Current = Callable[[], "Recorder | None"]


@functools.cache
def watch_for_exec(current: _Current) -> None:
    """Wrap the two functions that every `os.exec*` calls.

    An audit hook would slow each `id()` and `open()` of the program, and is not told of a failure.
    """
    for name in ("execv", "execve"):
        replace = getattr(os, name)
        setattr(os, name, announced := _announcing(replace, current))
        if replace in os.supports_fd:
            os.supports_fd.add(announced)


def _announcing(replace: Callable[..., object], current: _Current) -> Callable[..., object]:
    def record(event: str) -> None:
        recorder = current()
        if recorder is not None and recorder._link is not None:  # a fork that only execs has none
            with contextlib.suppress(Exception):
                recorder._record(event)

    @functools.wraps(replace)
    def announced(*arguments: object, **keywords: object) -> object:
        try:
            record("PROCESS_EXEC")
            return replace(*arguments, **keywords)
        finally:
            record("PROCESS_EXEC_FAILED")

    announced.__module__ = "os"  # where pickle looks for it
    return announced
