"""Dates the latest word from each process by the reader's own clock.

A writer on another host may have its clock an hour out, so its own times cannot say whether it is
alive, or for how long it has been silent. The time at which its journal was last written can.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping

from stepring import _core
from stepring._ids import clock_attributes
from stepring.model import SECOND
from stepring.run._processes import MOST_SKEW_NS, clock_of

_SLACK_NS = 2 * SECOND


class Lags:
    """Follows a run. For one thread at a time."""

    def __init__(self, run_path: str) -> None:
        self.by_stream: dict[str, int] = {}  # how far its times are behind the reader's clock
        self._path = run_path
        self._own_clocks = {"", os.uname().nodename, clock_of(clock_attributes())}
        self._alive_ns: dict[str, int] = {}
        self._looked_ns = 0

    def update(self, snapshots: Mapping[str, _core.Snapshot], read_from_ns: int) -> None:
        for stream, facts in snapshots.items():
            before, self._alive_ns[stream] = self._alive_ns.get(stream), facts["alive_ns"]
            if before != facts["alive_ns"]:
                self.by_stream[stream] = self._lag(stream, facts, grown=before is not None)
        self._looked_ns = read_from_ns

    def _lag(self, stream: str, facts: _core.Snapshot, *, grown: bool) -> int:
        about, stepped_ns = facts["about"], facts["skew_ms"] * 1_000_000
        received = _core.RECEIVED in about
        over = (facts["ended"] and not received) or ".imported" in about
        if over or clock_of(about) in self._own_clocks:
            return stepped_ns
        now_ns, claimed_ns = time.time_ns(), facts["alive_ns"] + stepped_ns
        heard_ns = written_ns(self._path, stream)
        if abs(heard_ns - claimed_ns) > MOST_SKEW_NS:  # a copy, or a backlog
            return stepped_ns
        if not received:  # a file server's clock can be out too
            possible = (each for each in (heard_ns, claimed_ns) if each < now_ns + _SLACK_NS)
            heard_ns = max(possible, default=now_ns)
        if grown:
            heard_ns = max(heard_ns, self._looked_ns)
        return min(heard_ns, now_ns) - facts["alive_ns"]


def written_ns(run_path: str, stream: str) -> int:
    """When its latest segment was last written, or 0."""
    directory = os.path.join(run_path, "journal", stream)
    with contextlib.suppress(OSError, ValueError):
        latest = max(name for name in os.listdir(directory) if name.endswith(".seg"))
        return os.stat(os.path.join(directory, latest)).st_mtime_ns
    return 0
