"""Writes a simulated job's events as the run directory that its ranks would have left."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.scorecard.timeline import RANKS_A_HOST, Event, host_of
from benchmarks.scorecard.truth import Truth
from stepring import _core
from stepring.model._events import FAILED

_EPOCH_NS = 1_700_000_000 * 10**9
_MOST_OFFSET_S = 5.0
_TIMEOUT = {
    "exception.type": "RuntimeError",
    "exception.message": "Timed out waiting for a collective",
    "stepring.exception": 1,
}

# The arguments of Appender.add: time, name, step, attributes, track and span id.
_Row = tuple[int, str, int | None, dict, int, int]


def write_run(
    path: Path,
    stages: list[list[Event]],
    rng: np.random.Generator,
    *,
    deaths: np.ndarray | None = None,
    timed_out: np.ndarray | None = None,
) -> None:
    """Ranks are numbered through the stages in turn.

    In a job that hangs, each rank ends at its time in `deaths`: `timed_out`, or else killed.
    """
    width = len(stages[0][0].times)
    ranks = len(stages) * width
    offsets = rng.uniform(0, _MOST_OFFSET_S, ranks // RANKS_A_HOST + 1)
    zeros_ns = _EPOCH_NS + (offsets * 1e9).astype(np.int64).repeat(RANKS_A_HOST)
    starts = rng.uniform(0, 0.5, ranks)
    for stage, events in enumerate(stages):
        first = stage * width
        for rank, rows in enumerate(_rows_by_rank(events, zeros_ns[first : first + width]), first):
            zero_ns = int(zeros_ns[rank])
            about = {
                "stepring.run": path.name,
                "stepring.world_size": str(ranks),
                "host.name": host_of(rank),
            }
            appender = _core.Appender(str(path), rng.bytes(10).hex(), about, 1 << 30)
            appender.describe(rank=rank, steps_given=True)
            add = appender.add
            add(zero_ns + round(starts[rank] * 1e9), "PROCESS_START", None, {})
            for row in rows:
                add(*row)
            if deaths is not None:
                death_ns = zero_ns + round(deaths[rank] * 1e9)
                if timed_out[rank]:
                    _raise_timeout(appender, death_ns, rows)
                else:
                    add(death_ns, "PROCESS_LOST", None, {})
            appender.commit()


def write_hung_run(
    path: Path,
    stages: list[list[Event]],
    truth: Truth,
    timeout_s: float,
    rest_s: float,
    rng: np.random.Generator,
) -> Truth:
    """The loss runs to the job's end from when the culprit would have gone on, after `rest_s`."""
    (rank,) = truth.ranks
    times = [np.stack([event.times for event in events]) for events in stages]
    latest = np.concatenate([np.where(np.isfinite(each), each, 0).max(axis=0) for each in times])
    waits = (np.arange(len(latest)) != rank) | (truth.cause == "mismatch")
    timed_out = waits & (rng.random() < 0.6)
    if timed_out.any():  # the launcher then kills a rank that is left
        deaths = latest + timeout_s + rng.uniform(0, 0.1, len(latest))
        deaths[~waits] = deaths.max() + rng.uniform(0.05, 0.5)
    else:
        deaths = latest.max() + timeout_s + rng.uniform(0, 0.05, len(latest))
    write_run(path, stages, rng, deaths=deaths, timed_out=timed_out)
    return replace(
        truth,
        job=f"{truth.job}, ended by {'a timeout' if timed_out.any() else 'SIGKILL'}",
        loss_s=float(deaths.max() - latest[rank] - rest_s),
    )


def _rows_by_rank(events: list[Event], zeros_ns: np.ndarray) -> Iterator[list[_Row]]:
    seconds = np.stack([event.times for event in events], axis=1)
    names, steps, _, recorders, _, span_ids = zip(*events, strict=True)
    reached = np.isfinite(seconds) & (np.arange(len(seconds))[:, None] < np.array(recorders))
    tracks = [span_id << 32 for span_id in span_ids]  # calls that do not block do not nest
    shared = [event.attributes or {} for event in events]
    if names[-1] == "PROCESS_END":
        shared[-1] = {"stepring.outcome": "finished"}
    by_rank = [
        (index, key, value.tolist())
        for index, attributes in enumerate(shared)
        for key, value in attributes.items()
        if isinstance(value, np.ndarray)
    ]
    for member, zero_ns in enumerate(zeros_ns):
        attributes = shared.copy()
        for index, key, values in by_rank:
            attributes[index] = attributes[index] | {key: values[member]}
        times_ns = zero_ns + (np.where(reached[member], seconds[member], 0) * 1e9).astype(np.int64)
        rows = zip(times_ns.tolist(), names, steps, attributes, tracks, span_ids, strict=True)
        yield list(itertools.compress(rows, reached[member].tolist()))


def _raise_timeout(appender: _core.Appender, time_ns: int, rows: list[_Row]) -> None:
    open_spans = []
    for _, name, _, _, track, _ in rows:
        if name.endswith("_START") and not track:
            open_spans.append(name.removesuffix("_START"))
        elif name.endswith("_END") and not track:
            open_spans.pop()
    appender.add(time_ns, "EXCEPTION_DETECTED", None, _TIMEOUT)
    for name in reversed(open_spans):
        time_ns += 50_000
        appender.add(time_ns, f"{name}_END", None, {}, 0, 0, FAILED)
    ending = {"stepring.outcome": "failed", **_TIMEOUT}
    appender.add(time_ns + 1_000_000, "PROCESS_END", None, ending)
