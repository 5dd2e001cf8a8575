"""Writes runs whose every time is chosen by the test."""

import itertools
import os

from stepring import _core
from stepring.model._events import STATUS_NAMES

T0 = 1_700_000_000 * 10**9
_streams = itertools.count()


class Script:
    """One process. Times are seconds; `with` writes it into the run at `path`."""

    def __init__(self, path, start, rank=0, steps_given=True, max_bytes=1 << 30, **about):
        self.stream = f"{next(_streams):020x}"
        self.appender = _core.Appender(os.fspath(path), self.stream, about, max_bytes)
        self.appender.describe(rank=rank, steps_given=steps_given)
        self.emit(start, "PROCESS_START")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.appender.commit()

    def emit(self, at, name, step=None, thread=0, status="ok", **attributes):
        time_ns = T0 + round(at * 1e9)
        self.appender.add(time_ns, name, step, attributes, thread, 0, STATUS_NAMES.index(status))

    def span(self, name, start, end, step=None, thread=0, status="ok"):
        self.emit(start, f"{name}_START", step, thread)
        self.emit(end, f"{name}_END", None, thread, status)

    def batches(self, first_step, *bounds):
        """Back to back, from each bound to the next."""
        for step, (start, end) in enumerate(itertools.pairwise(bounds), first_step):
            self.span("BATCH", start, end, step)

    def end(self, at, outcome="finished"):
        self.emit(at, "PROCESS_END", **{"stepring.outcome": outcome})
