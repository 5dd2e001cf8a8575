"""Calls back when the process ends, with the exception that ends it, if there is one."""

import atexit
import os
import sys
from collections.abc import Callable
from types import FrameType, TracebackType

from stepring.config import multiprocessing_parent
from stepring.recording import _writer
from stepring.recording.process._helper_command import outlast_helper

_FORKERS = ("multiprocessing.popen_fork", "multiprocessing.forkserver")


class ExitWatch:
    def __init__(
        self,
        on_uncaught: Callable[[BaseException], None],
        on_exit: Callable[[BaseException | None], None],
    ) -> None:
        self._on_uncaught = on_uncaught
        self._on_exit = on_exit
        self._hooked = False
        self._finalizer_pid = 0
        self._finalizer_is_active: Callable[[], bool] = lambda: False
        self._earlier: BaseException | None = None
        # Now, so that it runs after the handlers that the program goes on to register.
        atexit.register(self._exit)

    def arm(self) -> None:
        """Call this whenever a recorder opens."""
        self._earlier = getattr(sys, "last_value", None)
        if not self._hooked:
            self._hooked = True
            _writer.watch_exit_code()
            self._previous_hook = sys.excepthook
            sys.excepthook = self._excepthook
        finalized = self._finalizer_pid == os.getpid() and self._finalizer_is_active()
        if not finalized and multiprocessing_parent() is not None:
            from multiprocessing.util import Finalize

            # A forked child of multiprocessing leaves by os._exit, past the atexit handlers.
            self._finalizer_is_active = Finalize(None, self._exit, exitpriority=-1000).still_active
            self._finalizer_pid = os.getpid()

    def _excepthook(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        # Exit handlers run only once all threads have ended, which is too late to date a fault.
        try:
            self._on_uncaught(error)
        finally:
            self._previous_hook(kind, error, traceback)

    def _exit(self) -> None:
        uncaught = getattr(sys, "last_value", None)
        if uncaught is self._earlier or hasattr(sys, "ps1"):  # at a prompt, the program went on
            uncaught = None
        self._on_exit(_exit_under_way() if uncaught is None else uncaught)
        if self._hooked:
            outlast_helper()


def _exit_under_way() -> SystemExit | None:
    """With the code that the process is about to exit with."""
    # From Python 3.13, a forked child of multiprocessing runs the handlers once it has its code.
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_bootstrap":
        if frame.f_globals.get("__name__") in _FORKERS:
            return SystemExit(frame.f_locals.get("code"))
        frame = frame.f_back
    return _writer.ending_exit()
