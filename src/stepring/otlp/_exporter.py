"""Moves one signal of many streams from the journal to a sender, a request at a time."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from stepring import _core
from stepring.model import samples_path
from stepring.otlp._cursors import CursorStore, Position
from stepring.otlp._progress import SAMPLES, Progress
from stepring.otlp._sender import ExportResult, FailedAttempt, Sender

Signal = Literal["logs", "traces"]

# A feed adds at most 1 MiB to less than this, which is half of a gRPC server's usual limit.
_FULL_REQUEST_BYTES = 1 << 20
# Hundreds of ranks renaming files at each request would load a shared file system.
_SAVE_INTERVAL_S = 5.0


@dataclass
class _Source:
    stream: str
    position: Position
    saved: Position
    feed: _core.OtlpFeed | None = None
    read_error: str = ""


@dataclass
class _Part:
    """One stream's part of a request."""

    source: _Source
    cursor: int
    items: int = 0
    skipped: int = 0
    ended: bool = False


@dataclass
class Batch:
    chunks: list[bytes] = field(default_factory=list)
    parts: list[_Part] = field(default_factory=list)
    size: int = 0
    items: int = 0
    read_error: str = ""

    @property
    def full(self) -> bool:
        """Whether reading stopped for lack of room, so that more may be waiting."""
        return self.size >= _FULL_REQUEST_BYTES


class SignalExporter:
    """The cycle is `read`, `send`, `commit`, on one thread. `add` and `close` are for any."""

    def __init__(self, run_path: str, signal: Signal, sender: Sender, progress: Progress) -> None:
        self.signal: Signal = signal
        self.sender = sender
        self.counts_skipped = False  # one exporter does, so that each event counts once
        self.cursors = CursorStore(run_path, signal, sender.destination)
        self._run_path = run_path
        self._progress = progress
        self._added: deque[_Source] = deque()
        self._sources: dict[str, _Source] = {}  # in the order of their turns
        self._saved_at = time.monotonic()
        self._reading = threading.Lock()
        self._closed = False

    @property
    def idle(self) -> bool:
        return not (self._sources or self._added)

    def add(self, stream: str, position: Position) -> None:
        self._added.append(_Source(stream, position, position))

    def read(self) -> Batch:
        """Join what is new in the streams, which take turns so that a backlog starves none."""
        self._admit()
        batch = Batch()
        with self._reading:
            for stream in list(self._sources):
                if batch.full or self._closed:
                    break
                source = self._sources[stream] = self._sources.pop(stream)
                self._read_source(source, batch)
        return batch

    def send(self, batch: Batch, pause: Callable[[FailedAttempt], None]) -> ExportResult:
        """Send a batch, if it has any items. `pause` waits between attempts, or raises."""

        def report_and_pause(failure: FailedAttempt) -> None:
            self.save()
            self.set_error(failure.error)
            pause(failure)

        if not batch.items:
            return ExportResult(0, "", None)
        return self.sender.send(b"".join(batch.chunks), batch.items, report_and_pause)

    def commit(self, batch: Batch, result: ExportResult, *, save: bool) -> None:
        """Move the cursors past a batch that has been dealt with."""
        # A server does not say which items it rejected, so only the sum over streams is exact.
        unassigned = result.rejected
        messages = {}
        for part in batch.parts:
            rejected = min(unassigned, part.items)
            unassigned -= rejected
            before = part.source.position
            part.source.position = Position(
                part.cursor,
                before.delivered + part.items - rejected,
                before.rejected + rejected + part.skipped,
                part.ended,
            )
            if rejected or not result.rejected:
                messages[part.source.stream] = result.message
            if part.skipped:
                messages[part.source.stream] = "they had left the journal before they were sent"
        if save or time.monotonic() - self._saved_at >= _SAVE_INTERVAL_S:
            self.save()
        for stream, source in list(self._sources.items()):
            # Stored before it is reported, since a rank may exit as soon as it hears.
            stored = source.position.complete and self._save_source(source)
            message = messages.get(stream, "")
            self._progress.advance(stream, self.signal, source.position, message, source.read_error)
            if source.position.complete:
                del self._sources[stream]
            if stored:  # otherwise only memory can keep the stream from being sent again
                self._progress.finish(stream, self.signal)

    def save(self) -> None:
        self._saved_at = time.monotonic()
        for source in self._sources.values():
            self._save_source(source)

    def set_error(self, error: str) -> None:
        self._admit()
        for stream in self._sources:
            self._progress.set_error(stream, self.signal, error)

    def rewind(self) -> None:
        """Read again whatever has not been committed."""
        for source in self._sources.values():
            source.feed = None

    def drop_streams(self) -> None:
        """Store every cursor and let go of every stream, ended or not."""
        self._admit()
        self.save()
        for stream in self._sources:
            self._progress.finish(stream, self.signal)
        self._sources.clear()

    def close(self, timeout: float) -> None:
        """Abandon the request in flight, and let a read that is under way end.

        A daemon thread that comes back from native code while Python exits can abort the process.
        """
        self._closed = True
        self.sender.close()
        if self._reading.acquire(timeout=timeout):
            self._reading.release()

    def _admit(self) -> None:
        while self._added:
            source = self._added.popleft()
            self._sources[source.stream] = source

    def _read_source(self, source: _Source, batch: Batch) -> None:
        part = _Part(source, source.position.cursor)
        batch.parts.append(part)
        source.read_error = ""
        try:
            if source.feed is None:
                name = source.stream.removeprefix(SAMPLES)
                folder = self._run_path if name == source.stream else samples_path(self._run_path)
                source.feed = _core.OtlpFeed(folder, name, self.signal, part.cursor)
            while not (batch.full or self._closed):
                if (piece := source.feed.next()) is not None:
                    request, items, part.cursor = piece
                    part.items += items
                    batch.chunks.append(request)
                    batch.size += len(request)
                    batch.items += items
                    part.skipped += source.feed.take_skipped() * self.counts_skipped
                if source.feed.caught_up:
                    part.ended = source.feed.ended
                    break
        except Exception as error:  # one bad stream must not hold up the rest
            if not isinstance(error, OSError):  # after which a feed is not known to be sound
                source.feed = None
            batch.read_error = source.read_error = f"cannot read stream {source.stream}: {error}"

    def _save_source(self, source: _Source) -> bool:
        if source.saved != source.position and self.cursors.save(source.stream, source.position):
            source.saved = source.position
        return source.saved == source.position
