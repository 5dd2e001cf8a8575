"""Reads a run directory as it grows, without NumPy. Live and stored runs both use it."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import time
from collections import Counter
from collections.abc import Generator, Iterator

from stepring import _core
from stepring.analysis._attempts import Use, split_uses
from stepring.analysis._clocks import Clocks
from stepring.analysis._lags import Lags
from stepring.analysis._ledger import make_ledger
from stepring.analysis._processes import Process, arrange, is_unnumbered
from stepring.analysis._progress import tell
from stepring.analysis._report import Reading

IMPORT_NOTES = "import.json"  # counts of what was amiss in the lines that a run was made from
_LONGEST_CURSOR = 4096
# Ctrl-C and progress are seen to between native calls, so each is kept short.
_BYTES_AT_ONCE = 8 << 20
_EVENTS_AT_ONCE = 2_000_000
_MANY_STREAMS = 64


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


class Follower:
    """For one thread at a time. What it returns is good until the next call."""

    def __init__(self, path: str, threads: int = 1) -> None:
        self._path = path
        self._threads = threads
        self._summaries: dict[str, _core.Summary] = {}  # of streams that may yet grow
        self._snapshots: dict[str, _core.Snapshot] = {}
        self._clocks = Clocks(path)
        self._lags = Lags(path)
        self._timelines: dict[str, tuple[tuple[int, int], _core.Timeline]] = {}

    def snapshots(self, prefix: str = "") -> dict[str, _core.Snapshot]:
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

    def processes(self, snapshots: dict[str, _core.Snapshot]) -> list[Process]:
        """Those of every use, on one timeline and in order of start."""
        processes = arrange(snapshots, self._lags.by_stream)
        with reading_journal():
            self._clocks.correct(processes)
        return processes

    def use(self, snapshots: dict[str, _core.Snapshot], number: int | None) -> tuple[Use, int]:
        """Use `number`, counted from 1, or the latest; and how many there are."""
        uses = split_uses(self.processes(snapshots))
        if number is not None and not 1 <= number <= len(uses):
            raise RunError(f"{self._path} has uses 1 to {len(uses)}, and no use {number}")
        return uses[(number or len(uses)) - 1], len(uses)

    def reading(self, snapshots: dict[str, _core.Snapshot], number: int | None = None) -> Reading:
        use, uses = self.use(snapshots, number)
        names = (facts["about"].get("stepring.run") for facts in snapshots.values())
        return Reading(
            name=next(filter(None, names), os.path.basename(self._path)),
            number=number or uses,
            uses=uses,
            use=use,
            ledger=make_ledger(use.attempts, self._timeline),
            unreadable_bytes=sum(
                facts["losses"]["skipped_bytes"] + facts["trailing_bytes"]
                for facts in snapshots.values()
                if facts["first_ns"] is None
            ),
            rejected=self._rejected(),
            import_notes=self.import_notes(),
        )

    def _timeline(self, process: Process, until_ns: int, done_before: int) -> _core.Timeline:
        terms, timeline = self._timelines.get(process.stream, (None, None))
        if timeline is None or terms != (until_ns, done_before):
            timeline = _core.Timeline(self._path, process.stream, until_ns, done_before)
            self._timelines[process.stream] = (until_ns, done_before), timeline
        end = process.facts["cursor"]  # no further, or it would outrun the summary
        while timeline.cursor < end:
            wanted = min(timeline.cursor + _EVENTS_AT_ONCE, end)
            timeline.update(wanted)
            tell("Accounting", timeline.cursor, end)
            if timeline.cursor < wanted:  # the rest is gone
                break
        return timeline

    def import_notes(self) -> dict[str, int]:
        try:
            with open(os.path.join(self._path, IMPORT_NOTES), "rb") as file:
                notes = json.loads(file.read(_LONGEST_CURSOR))
            return {key: count for key, count in notes.items() if type(count) is int}
        except (OSError, ValueError, AttributeError, RecursionError):
            return {}

    def _rejected(self) -> Counter[str]:
        """What export could not deliver of each stream, by the cursors that it has stored."""
        counts: Counter[str] = Counter()
        for name in glob.glob("export/*/*.json", root_dir=self._path):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
                with open(os.path.join(self._path, name), "rb") as file:
                    cursor = json.loads(file.read(_LONGEST_CURSOR))
                if cursor["version"] == 1 and type(cursor["rejected"]) is int:
                    counts[os.path.basename(name).rsplit(".", 2)[0]] += max(cursor["rejected"], 0)
        return counts
