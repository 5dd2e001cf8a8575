"""Writes a simulated job's events as the run directory that its ranks would have left."""

from pathlib import Path

import numpy as np

from benchmarks.scorecard.timeline import RANKS_A_HOST, Event, host_of
from stepring import _core
from stepring.model._events import FAILED

_EPOCH_NS = 1_700_000_000 * 10**9
_MOST_OFFSET_S = 5.0
_TIMEOUT = {
    "exception.type": "RuntimeError",
    "exception.message": "Timed out waiting for a collective",
    "stepring.exception": 1,
}


def write_run(
    path: Path,
    events: list[Event],
    rng: np.random.Generator,
    *,
    deaths: np.ndarray | None = None,
    timed_out: np.ndarray | None = None,
) -> None:
    """In a job that hangs, each rank ends at its time in `deaths`: `timed_out`, or else killed."""
    seconds = np.stack([event.times for event in events], axis=1)
    ranks = len(seconds)
    recorders = np.array([event.ranks for event in events])
    offsets = rng.uniform(0, _MOST_OFFSET_S, ranks // RANKS_A_HOST + 1)
    starts = rng.uniform(0, 0.5, ranks)
    for rank in range(ranks):
        zero_ns = _EPOCH_NS + round(offsets[rank // RANKS_A_HOST] * 1e9)
        about = {
            "stepring.run": path.name,
            "stepring.world_size": str(ranks),
            "host.name": host_of(rank),
        }
        appender = _core.Appender(str(path), rng.bytes(10).hex(), about, 1 << 30)
        appender.describe(rank=rank, steps_given=True)
        add = appender.add
        add(zero_ns + round(starts[rank] * 1e9), "PROCESS_START", None, {})
        reached = np.flatnonzero(np.isfinite(seconds[rank]) & (rank < recorders))
        own = [events[index] for index in reached.tolist()]
        times_ns = zero_ns + (seconds[rank, reached] * 1e9).astype(np.int64)
        for time_ns, (name, step, _, _) in zip(times_ns.tolist(), own, strict=True):
            add(time_ns, name, step, _attributes_of(name))
        if deaths is not None:
            death_ns = zero_ns + round(deaths[rank] * 1e9)
            if timed_out[rank]:
                _raise_timeout(appender, death_ns, own)
            else:
                add(death_ns, "PROCESS_LOST", None, {})
        appender.commit()


def _attributes_of(name: str) -> dict[str, object]:
    return {"stepring.outcome": "finished"} if name == "PROCESS_END" else {}


def _raise_timeout(appender: _core.Appender, time_ns: int, events: list[Event]) -> None:
    open_spans = []
    for event in events:
        if event.name.endswith("_START"):
            open_spans.append(event.name.removesuffix("_START"))
        else:
            open_spans.pop()
    appender.add(time_ns, "EXCEPTION_DETECTED", None, _TIMEOUT)
    for name in reversed(open_spans):
        time_ns += 50_000
        appender.add(time_ns, f"{name}_END", None, {}, 0, 0, FAILED)
    ending = {"stepring.outcome": "failed", **_TIMEOUT}
    appender.add(time_ns + 1_000_000, "PROCESS_END", None, ending)
