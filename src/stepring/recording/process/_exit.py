"""Calls back when the process ends, with the exception that ends it, if there is one."""

import atexit
import os
import sys
from collections.abc import Callable
from types import TracebackType

from stepring.config import multiprocessing_parent
from stepring.recording.process._helper_command import outlast_helper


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
        self._on_exit(_noted_exit() if uncaught is None else uncaught)
        if self._hooked:
            outlast_helper()


def _noted_exit() -> SystemExit | None:
    """The `sys.exit()` that ended the program, as `stepring run`'s sitecustomize noted it."""
    status, outermost = getattr(sys, "_stepring_exit", (None, None))
    if outermost is None:
        return None
    from opcode import opname

    # If the program caught it, its outermost frame went on to return.
    returned = opname[outermost.f_code.co_code[outermost.f_lasti]].startswith("RETURN")
    return None if returned else SystemExit(status)
