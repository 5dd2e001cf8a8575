"""Measures how much of the wait for input and for checkpoints went on small or metadata calls."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from stepring.diagnosis.detectors._detector import (
    Detector,
    Scope,
    Subject,
    Surroundings,
    subject_over,
)
from stepring.model import SECOND
from stepring.steps import CHECKPOINT, DATA, METADATA, WRITE, ProcessCalls, Values, Window

FILES = Scope(
    "files",
    {
        "io_s": "Time in POSIX calls that training waited for, for input or for a checkpoint",
        "small_calls": "Reads and writes of under 1 MiB",
        "small_bytes": "Their mean size",
        "small_share": "Their share of the time in all calls",
        "small_cost_s": "The wait that they account for",
        "metadata_calls": "Calls that move no data, such as `open`, `stat` and `lseek`",
        "metadata_share": "Their share of the time in all calls",
        "metadata_cost_s": "The wait that they account for",
    },
    by_culprit=True,
)

READS = Scope(
    "reads",
    {
        "read_calls": "By the kernel's count, the read calls of the median rank and its children",
        "read_call_bytes": "Their mean size",
        "wait_per_call_s": "The rank's time in `DATA` and `VALIDATION`, over their number",
        "read_cost_s": "Their number times 1 µs, up to the wait for input",
    },
)

_CALL_S = 1e-6  # about what one takes from Python when its data is cached, and so the least
_SMALL_BYTES = 1 << 20
_ALL, _SMALL, _METADATA = range(3)


class Files(Detector):
    scopes = (FILES,)

    def examine(self, window: Window, around: Surroundings) -> Iterator[Subject]:
        table = window.table
        by_rank: dict[int, list[ProcessCalls]] = defaultdict(list)
        for each in around.file_calls.between(table.start_ns, int(table.end_ns[-1])):
            by_rank[each.process.rank].append(each)
        for number, name in ((DATA, "DATA"), (CHECKPOINT, "CHECKPOINT")):
            if by_rank and (metrics := _measure(window, by_rank, number, name)):
                yield subject_over(window, FILES, metrics, phase=name)


class Reads(Detector):
    """The kernel times no call, and counts those on pipes too, so only a flood of them tells."""

    scopes = (READS,)

    def examine(self, window: Window, around: Surroundings) -> Iterator[Subject]:
        table = window.table
        if (index := table.phase("DATA")) is None:
            return
        waits, end_ns = table.seconds[index].sum(axis=0), int(table.end_ns[-1])
        place = int(waits.argsort()[(len(waits) - 1) // 2])
        if (wait_s := float(waits[place])) * SECOND < (end_ns - table.start_ns) / 10:
            return  # not worth reading the samples
        rises = around.samples.during(around.ranks[table.ranks[place]], table.start_ns, end_ns)
        if not (calls := rises.get("rank_read_calls")) or "rank_read_call_bytes" not in rises:
            return
        validation = table.phase("VALIDATION")
        aside_s = 0 if validation is None else table.seconds[validation, :, place].sum()
        metrics = {
            "read_calls": calls,
            "read_call_bytes": rises["rank_read_call_bytes"] / calls,
            "wait_per_call_s": (wait_s + aside_s) / calls,
            "read_cost_s": min(calls * _CALL_S, wait_s),
        }
        yield subject_over(window, READS, metrics, phase="DATA")


def _measure(
    window: Window, by_rank: dict[int, list[ProcessCalls]], number: int, name: str
) -> dict[str, float] | None:
    table = window.table
    if (index := table.phase(name)) is None:
        return None
    window_ns = int(table.end_ns[-1]) - table.start_ns
    totals, held = np.zeros((3, 3)), np.zeros((len(table.ranks), 3))
    for place, rank in enumerate(table.ranks.tolist()):
        workers_s, workers_ns = np.zeros(3), 0.0
        for calls in by_rank.get(rank, ()):
            sums, threads = _sums(calls, number)
            totals += sums
            if calls.process.is_rank:
                held[place] += sums[0] / max(threads, 1)
            else:
                workers_s += sums[0]
                workers_ns += threads * calls.present_ns
        # Workers run side by side: to be rid of a share of their time shortens a step by as much.
        held[place] += workers_s * window_ns / max(workers_ns, 1)
    seconds, counts, sizes = totals
    if not seconds[_ALL]:
        return None
    held = np.minimum(held, table.seconds[index].sum(axis=0)[:, None])
    # All wait for the one rank that saves. One that is alone in waiting for input is a straggler.
    cost_s = held.max(axis=0) if number == CHECKPOINT else np.median(held, axis=0)
    return {
        "io_s": cost_s[_ALL],
        "small_calls": counts[_SMALL],
        "small_bytes": sizes[_SMALL] / max(counts[_SMALL], 1),
        "small_share": seconds[_SMALL] / seconds[_ALL],
        "small_cost_s": cost_s[_SMALL],
        "metadata_calls": counts[_METADATA],
        "metadata_share": seconds[_METADATA] / seconds[_ALL],
        "metadata_cost_s": cost_s[_METADATA],
    }


def _sums(calls: ProcessCalls, phase: int) -> tuple[Values, float]:
    """The seconds, count and bytes of each class of call, and how many threads shared them."""
    rows = calls.rows
    if calls.process.is_rank:
        rows = rows[rows["during"] == phase]
    else:  # a child that writes is no loader's worker, and nothing is known to wait for it
        written_ns = rows["duration_ns"][rows["kind"] == WRITE].sum()
        loads = phase == DATA and written_ns <= rows["duration_ns"].sum() / 10
        rows = rows if loads else rows[:0]
    seconds, size = rows["duration_ns"] / SECOND, rows["result"]
    if not seconds.any():
        return np.zeros((3, 3)), 0
    metadata = rows["kind"] == METADATA
    classes = np.stack(
        [np.ones_like(metadata), ~metadata & (size >= 0) & (size < _SMALL_BYTES), metadata]
    )
    by_thread = np.bincount(np.unique(rows["thread"], return_inverse=True)[1], seconds)
    sums = np.stack([seconds, np.ones(len(rows)), size]) @ classes.T
    return sums, float(by_thread.sum() / by_thread.max())
