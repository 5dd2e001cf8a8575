"""Does one thing on a thread of its own, at intervals and on request."""

import threading
import time
from collections.abc import Callable

_FIRST_RUN_S = 1.0
_MIN_WAKE_INTERVAL_S = 1.0  # a program may flush at every step


class PeriodicTask:
    """`action` must not raise. It returns None, or the seconds until it should be tried again."""

    def __init__(self, name: str, action: Callable[[], float | None], interval: float) -> None:
        self._action = action
        self._interval = interval
        self._changed = threading.Condition()
        self._due = time.monotonic() + min(interval, _FIRST_RUN_S)
        self._next_wake = 0.0
        self._wakes = self._served = 0
        self._stopping = False
        threading.Thread(target=self._run, name=f"stepring-{name}", daemon=True).start()

    def wake(self, *, at_once: bool) -> None:
        with self._changed:
            self._wakes += 1
            if at_once:
                self._next_wake = 0.0
            self._changed.notify_all()

    def wait(self, timeout: float) -> bool:
        """Whether a run that began after the last `wake` has ended."""
        with self._changed:
            return self._changed.wait_for(lambda: self._served == self._wakes, timeout)

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()

    def _run(self) -> None:
        while (wakes := self._wait_until_due()) is not None:
            again = self._action()
            with self._changed:
                self._due = time.monotonic() + (self._interval if again is None else again)
                self._served = wakes
                self._changed.notify_all()

    def _wait_until_due(self) -> int | None:
        with self._changed:
            while not self._stopping:
                woken, now = self._served != self._wakes, time.monotonic()
                due = min(self._due, self._next_wake) if woken else self._due
                if now >= due:
                    if woken:
                        self._next_wake = now + _MIN_WAKE_INTERVAL_S
                    return self._wakes
                self._changed.wait(due - now)
        return None
