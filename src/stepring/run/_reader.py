"""Reads a run directory as it grows, without NumPy."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from stepring import _core
from stepring.run._attempts import Use, split_uses
from stepring.run._batch import Batch, read_batches, stream_bytes
from stepring.run._clocks import Clocks
from stepring.run._exits import mark_failed_commands
from stepring.run._lags import Lags
from stepring.run._processes import Process, arrange, is_unnumbered

_MANY_STREAMS, _MANY_BYTES = 64, 1 << 20
_BATCH_STREAMS = 128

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
            unread = [s for s in streams if s not in self._snapshots or s in self._summaries]
            try:
                self._update(unread)
            except BaseException:  # so that no stale one is left
                for stream in self._summaries:
                    self._snapshots.pop(stream, None)
                raise
        snapshots = {stream: self._snapshots[stream] for stream in streams}
        self._lags.update(snapshots, began_ns)
        return snapshots

    def _update(self, streams: list[str]) -> None:
        """A stream that has not changed keeps the very same snapshot."""
        threads = self._threads if self._threads > 1 and self._worth_threads(streams) else 1
        size = max(min(len(streams) // (4 * threads), _BATCH_STREAMS), 1)
        unread = (self._batch(streams[at : at + size]) for at in range(0, len(streams), size))
        with contextlib.closing(read_batches(unread, len(streams), threads)) as batches:
            for batch in batches:
                for stream, changed in zip(batch.streams, batch.changed, strict=True):
                    if changed or stream not in self._snapshots:
                        self._snapshots[stream] = self._summaries[stream].snapshot()
                    # Only a sender that does not number its records can have any after its end.
                    if (facts := self._snapshots[stream])["ended"] and not is_unnumbered(facts):
                        del self._summaries[stream]

    def _worth_threads(self, streams: list[str]) -> bool:
        new = [each for each in streams if each not in self._summaries]
        return len(new) >= _MANY_STREAMS or (
            len(new) > 1 and stream_bytes(self._path, new[0]) > _MANY_BYTES
        )

    def _batch(self, streams: list[str]) -> Batch:
        for stream in streams:
            if stream not in self._summaries:
                self._summaries[stream] = _core.Summary(self._path, stream)
        return Batch(self._path, {stream: self._summaries[stream] for stream in streams})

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
