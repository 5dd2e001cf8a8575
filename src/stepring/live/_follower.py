"""Follows a run as it grows. The flusher, `serve`, `top` and `report` all read through this."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from stepring.goodput import Ledger, Timelines, count_losses, make_ledger
from stepring.model.report import Report
from stepring.run import Rings, RunError, RunReader, RunState, Samples, Use, count_events, find_run

if TYPE_CHECKING:  # these load NumPy, which a flusher with only metrics does without
    from stepring.diagnosis import Diagnosed, Diagnosis, Fact, Observer, RuleSet
    from stepring.report import DeviceFigures
    from stepring.steps import Window

_MOST_THREADS = 4


class Follower:
    """Each call reads what has been added since the last. Raises RunError if it cannot.

    `read` and `close` are for any thread. `ledger` is for one at a time, and so is `diagnose`.

    One that is `live` watches for as long as the job runs: it keeps to one thread, leaves rings to
    their flusher, and judges a window only once it is over. With a `prefix`, it reads only the
    streams of one flusher. With no `rules`, the built-in ones apply. Unless it `saves`, it
    leaves what is in rings unsaved, and so writes nothing.
    """

    def __init__(
        self,
        path: str,
        rules: RuleSet | None = None,
        *,
        use: int | None = None,
        prefix: str = "",
        live: bool = False,
        saves: bool = True,
    ) -> None:
        self.path = path
        self.rules = rules
        self.prefix = prefix
        self._use = use
        self._live = live
        self._threads = 1 if live else min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        self._reader = RunReader(path, self._threads)
        self._rings = Rings(path, saves=saves)
        self._timelines = Timelines(path)
        self._diagnosis: Diagnosis | None = None
        self._reading = threading.Lock()
        self._closed = False

    @cached_property
    def samples(self) -> Samples:
        return Samples(self.path)

    def choose(self, use: int) -> None:
        """Go on with another use of the run's name."""
        self._use, self._diagnosis = use, None

    def read(self) -> RunState:
        with self._reading:
            if self._closed:
                return self._reader.state({})
            if self._live:
                return self._reader.state(self._reader.snapshots(self.prefix))
            return self._reader.state(self._rings.read(self._reader.snapshots), self._use)

    def ledger(self, use: Use) -> Ledger:
        """It is good until the next call."""
        return make_ledger(use.attempts, self._timelines)

    def prepare(self) -> Diagnosis:
        """Load the diagnosis, which takes a while the first time."""
        if self._diagnosis is None:
            from stepring.diagnosis import Diagnosis, Settings, load_rules

            rules, whole_job = self.rules or load_rules(), not self.prefix
            self._diagnosis = Diagnosis(
                Settings(self.path, rules, self.samples, whole_job, self._live, self._threads)
            )
        return self._diagnosis

    def diagnose(self, use: Use, observer: Observer | None = None) -> Diagnosed:
        try:
            return self.prepare().update(use, observer)
        except RunError:
            raise
        except BaseException:
            self._diagnosis = None  # it may have stopped half-way through a window
            raise

    def report(self, on_window: Callable[[Window], None] | None = None) -> Report:
        """With `on_window`, it starts afresh, and shows each window, an unfinished one included."""
        from stepring.report import build_report

        def observe(window: Window | None, _facts: list[Fact]) -> None:
            if on_window is not None and window is not None:
                on_window(window)

        if on_window is not None:
            self._diagnosis = None
        state = self.read()
        ledger, processes = self.ledger(state.use), state.use.processes
        events = count_events(self.path, state)
        events["missing"] += self._rings.unsaved([each.stream for each in processes])
        diagnosed = self.diagnose(state.use, observe)
        losses = count_losses(ledger, diagnosed.findings, diagnosed.claims)
        devices = self._devices.report(losses.ledger, processes)
        return build_report(state, losses, events, diagnosed, devices, self.samples)

    def close(self, timeout: float) -> None:
        """Read no more, let a read that is under way end, and let go of the readers' memory."""
        self._closed = True
        if self._reading.acquire(timeout=timeout):
            self._reader, self._timelines = RunReader(self.path), Timelines(self.path)
            self._diagnosis = None
            self._reading.release()

    @cached_property
    def _devices(self) -> DeviceFigures:
        from stepring.report import DeviceFigures

        return DeviceFigures(self.samples)


def follow(
    path: str | os.PathLike[str] | None,
    *,
    use: int | None = None,
    rules: str | os.PathLike[str] | None = None,
    window: int | str | None = None,
) -> Follower:
    """The run that a user means, with the arguments of `open_run`."""
    from stepring.diagnosis import load_rules

    return Follower(find_run(path), load_rules(rules, window), use=use)
