"""The one recorder that a process has open, and what a fork or an exit does to it."""

import os
import threading
from typing import TYPE_CHECKING

from stepring.recording._exit import ExitWatch
from stepring.recording._options import Options, resolve_settings

if TYPE_CHECKING:
    from stepring.recording._recorder import Recorder

# Both are replaced, so they are used as `_current.lock` and never imported by name.
lock = threading.RLock()  # held to open, join or close a recorder
recorder: "Recorder | None" = None


def current_recorder() -> "Recorder | None":
    return recorder


def current_options() -> Options:
    """The open recorder's options, else the environment's. A bad one raises ValueError."""
    return (resolve_settings({}, os.environ) if recorder is None else recorder._settings).options


def _on_uncaught(error: BaseException) -> None:
    if recorder is not None:
        recorder._status_after(error)


def _on_exit(error: BaseException | None) -> None:
    if recorder is not None:
        error = recorder._exception_in_flight() if error is None else error
        recorder._release(error, everyone=True)


def _after_fork() -> None:
    global lock
    lock = threading.RLock()  # another thread may have held it
    if recorder is not None:
        recorder._after_fork()


exit_watch = ExitWatch(_on_uncaught, _on_exit)
os.register_at_fork(after_in_child=_after_fork)
