"""Merges each signal's progress through a stream into one report for that stream."""

import threading
from collections.abc import Callable, Mapping

from stepring._warn import warn_once
from stepring.otlp._cursors import Position

OnProgress = Callable[[str, int, int, str], None]

SAMPLES = "samples-"  # before the name of a stream of samples, for which no rank waits

# The cursor when every signal is switched off: there is nothing to wait for.
NOTHING_TO_SEND = (1 << 63) - 1


class _Entry:
    def __init__(self, positions: Mapping[str, Position]) -> None:
        self.positions = dict(positions)
        self.unfinished = {signal for signal, at in positions.items() if not at.complete}
        self.errors: dict[str, str] = {}  # by signal; each lasts until it is overcome
        self.message = ""  # why items were rejected, or the server's warning
        self.reported: tuple[int, int, str] | None = None


class Progress:
    """Calls `on_progress` for each change, in order and one call at a time. For any thread."""

    def __init__(self, on_progress: OnProgress) -> None:
        self._on_progress = on_progress
        self._lock = threading.RLock()
        self._entries: dict[str, _Entry] = {}
        self._closed = False

    def begin(self, stream: str, load: Callable[[], Mapping[str, Position]]) -> dict[str, Position]:
        """Report on a stream. If it is new, return the positions of its unfinished signals."""
        with self._lock:
            known = self._entries.get(stream)
            entry = self._entries[stream] = known or _Entry(load())
            entry.reported = None
            self._report(stream, entry)
            return {} if known else {signal: entry.positions[signal] for signal in entry.unfinished}

    def advance(
        self, stream: str, signal: str, position: Position, message: str, error: str
    ) -> None:
        """Record a signal's position, the server's message, and what still holds it up, if any."""
        with self._lock:
            entry = self._entries[stream]
            before, entry.positions[signal] = entry.positions[signal], position
            if position.rejected > before.rejected or not entry.message:
                entry.message = message
            self.set_error(stream, signal, error)

    def set_error(self, stream: str, signal: str, error: str) -> None:
        """Say what holds a signal up, or with "" that nothing does."""
        with self._lock:
            entry = self._entries[stream]
            if error:
                entry.errors[signal] = error
            else:
                entry.errors.pop(signal, None)
            self._report(stream, entry)

    def finish(self, stream: str, signal: str) -> None:
        """Forget the stream, once every signal has finished with it."""
        with self._lock:
            entry = self._entries[stream]
            entry.unfinished.discard(signal)
            self._report(stream, entry)

    def close(self, timeout: float) -> None:
        """Make no more calls, and let one that is under way end."""
        self._closed = True
        if self._lock.acquire(timeout=timeout):
            self._lock.release()

    def _report(self, stream: str, entry: _Entry) -> None:
        if not entry.unfinished:
            del self._entries[stream]
        positions = entry.positions.values()
        report = (
            min((position.cursor for position in positions), default=NOTHING_TO_SEND),
            sum(position.rejected for position in positions),
            next(reversed(entry.errors.values()), entry.message),
        )
        if report == entry.reported or self._closed or stream.startswith(SAMPLES):
            return
        entry.reported = report
        try:
            self._on_progress(stream, *report)
        except Exception as error:  # the data matters more than the report of it
            warn_once("export progress", f"cannot report the progress of export: {error!r}")
