"""Reads a run directory as it grows, without NumPy."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Generator, Iterator
from typing import NamedTuple

from stepring import _core
from stepring.run._attempts import Use, split_uses
from stepring.run._clocks import Clocks
from stepring.run._exits import mark_failed_commands
from stepring.run._lags import Lags
from stepring.run._processes import Process, arrange, is_unnumbered
from stepring.run._progress import tell

# Ctrl-C and progress are seen to between native calls, so each is kept short.
_BYTES_AT_ONCE = 8 << 20
_MANY_STREAMS = 64

Snapshots = dict[str, "_core.Snapshot"]  # by stream


class RunError(ValueError):
    """A path is not a run that can be read. The message says why, and what to do."""


@contextlib.contextmanager
def reading_journal() -> Iterator[None]:
    """Turns the native readers' errors into RunError."""
    try:
        yield
    except _core.NewerFormatError as error:
        raise RunError(str(error)) from None
    except OSError as error:
        raise RunError(f"cannot read {error.strerror}") from error


class RunState(NamedTuple):
    """One use of a run, as it stood when it was read."""

    name: str
    number: int  # of the use, from 1
    uses: int
    use: Use
    processes: list[Process]  # of every use, on one timeline and in order of start
    unreadable_bytes: int  # of streams with no event left


class RunReader:
    """For one thread at a time. What it returns is good until the next call."""

    def __init__(self, path: str, threads: int = 1) -> None:
        self._path = path
        self._threads = threads
        self._summaries: dict[str, _core.Summary] = {}  # of streams that may yet grow
        self._snapshots: Snapshots = {}
        self._clocks = Clocks(path)
        self._lags = Lags(path)

    def snapshots(self, prefix: str = "") -> Snapshots:
        """Of each stream whose name begins with `prefix`, brought up to date."""
        began_ns = time.time_ns()
        with reading_journal():
            streams = [each for each in _core.list_streams(self._path) if each.startswith(prefix)]
            with contextlib.closing(self._read_ahead(streams)) as begun:
                for done, stream in enumerate(begun):
                    if stream not in self._snapshots or stream in self._summaries:
                        self._update(stream, done, len(streams))
        snapshots = {stream: self._snapshots[stream] for stream in streams}
        self._lags.update(snapshots, began_ns)
        return snapshots

    def _read_ahead(self, streams: list[str]) -> Generator[str]:
        """Gives each stream, and has threads make a start on new ones meanwhile."""
        known = self._snapshots.keys() | self._summaries.keys()
        new = [stream for stream in streams if stream not in known]
        if self._threads == 1 or len(new) < _MANY_STREAMS:
            yield from streams
            return
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(self._threads, "stepring-read")
        try:
            self._summaries |= {stream: _core.Summary(self._path, stream) for stream in new}
            reads = {s: pool.submit(self._summaries[s].update, _BYTES_AT_ONCE) for s in new}
            for stream in streams:
                if stream in reads:
                    reads[stream].result()
                yield stream
        finally:
            pool.shutdown(cancel_futures=True)

    def _update(self, stream: str, done: int, total: int) -> None:
        """A stream that has not changed keeps the very same snapshot."""
        if stream not in self._summaries:
            self._summaries[stream] = _core.Summary(self._path, stream)
        summary = self._summaries[stream]
        facts = self._snapshots.pop(stream, None)  # so that an error leaves no stale one
        while True:
            before = summary.bytes_read
            if summary.update(_BYTES_AT_ONCE):
                facts = None
            if summary.bytes_read - before < _BYTES_AT_ONCE:
                break
            tell("Reading", done + summary.bytes_read / self._size(stream, summary), total)
        facts = self._snapshots[stream] = facts or summary.snapshot()
        # Only a sender that does not number its records can have any come after its end.
        if facts["ended"] and not is_unnumbered(facts):
            del self._summaries[stream]
        tell("Reading", done + 1, total)

    def _size(self, stream: str, summary: _core.Summary) -> int:
        size = 0
        with (
            contextlib.suppress(OSError),  # such as a segment that has just been folded
            os.scandir(os.path.join(self._path, "journal", stream)) as segments,
        ):
            size = sum(segment.stat().st_size for segment in segments)
        return max(size, summary.bytes_read)

    def state(self, snapshots: Snapshots, number: int | None = None) -> RunState:
        """Of use `number`, counted from 1, or of the latest."""
        processes = arrange(snapshots, self._lags.by_stream)
        with reading_journal():
            self._clocks.correct(processes)
        mark_failed_commands(self._path, processes)
        uses = split_uses(processes)
        if number is not None and not 1 <= number <= len(uses):
            raise RunError(f"{self._path} has uses 1 to {len(uses)}, and no use {number}")
        names = (facts["about"].get("stepring.run") for facts in snapshots.values())
        return RunState(
            name=next(filter(None, names), os.path.basename(self._path)),
            number=number or len(uses),
            uses=len(uses),
            use=uses[(number or len(uses)) - 1],
            processes=processes,
            unreadable_bytes=sum(
                facts["losses"]["skipped_bytes"] + facts["trailing_bytes"]
                for facts in snapshots.values()
                if facts["first_ns"] is None
            ),
        )
