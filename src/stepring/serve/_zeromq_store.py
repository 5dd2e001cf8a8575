"""Writes DFTracer's lines into a run directory as they come.

A span is sent when it ends, so after those inside it, and a wait for input after its batch. Each
process's spans are held back until a batch is complete, and are then written in order.
"""

import json
import os
from collections import Counter
from typing import NamedTuple

from stepring import _core
from stepring._atomic import replace_file
from stepring._core import YEAR_NS, Slice
from stepring._ids import digest
from stepring._warn import warn_once
from stepring.files import BadLine, TraceLine, TraceProcess, TraceReader, parse_line
from stepring.run import IMPORT_NOTES, import_notes, is_run
from stepring.serve import _limits

_SETTLE_S = 0.5  # for what is sent just after a batch
_LONGEST_HOLD_S = 30.0  # or three batches, if that is more
_MAX_HELD_BYTES = 32 << 20  # of lines, for all processes together
_MOST_NAMES = 64
_KEY = ".trace"  # in a stream's About: its host and pid, by which a restarted server knows it


class _Earlier(NamedTuple):
    stream: str
    rank: int
    child: bool


class _Sender(TraceProcess):
    def __init__(self, key: tuple[str, int]) -> None:
        super().__init__(key)
        self.appender: _core.Appender | None = None
        self.given_rank: int | None = None
        self.held: list[tuple[Slice, int]] = []  # with the size of its line
        self.held_since = 0.0
        self.written_ns = 0
        self.batch: Slice | None = None  # the latest
        self.batch_came = 0.0
        self.data_ns: int | None = None
        self.busy_ns: Counter[str] = Counter()  # by name, for a process that does not train
        self.item: Slice | None = None  # its stand-in for a batch: the latest of the busiest name

    def due_ns(self, now: float) -> int | None:
        """Up to when it is time to write."""
        if not self.held:
            return None
        if (batch := self.batch) is not None and batch.end_ns > self.written_ns:
            has_its_wait = self.data_ns is None or self.data_ns >= self.written_ns
            if has_its_wait and now - self.batch_came >= _SETTLE_S:
                return batch.end_ns
        batch_s = 0 if batch is None else (batch.end_ns - batch.start_ns) / 1e9
        return self.held_ns() if now - self.held_since > max(_LONGEST_HOLD_S, 3 * batch_s) else None

    def held_ns(self) -> int:
        return max((span.end_ns for span, _ in self.held), default=self.written_ns)

    def take(self, until_ns: int) -> tuple[list[Slice], int]:
        """What begins by then, in order, and its size. A latecomer is placed by its end."""
        due: list[tuple[Slice, int]] = []
        kept: list[tuple[Slice, int]] = []
        for each in self.held:
            (due if each[0].start_ns < until_ns or each[0].end_ns <= until_ns else kept).append(
                each
            )
        spans = [span for span, _ in reversed(due)]
        spans.sort(key=lambda span: (self.place_ns(span), -span.end_ns))
        self.held = kept
        return spans, sum(size for _, size in due)

    def place_ns(self, span: Slice) -> int:
        return span.end_ns if span.start_ns < self.written_ns else span.start_ns


class TraceStore:
    """For one thread. `now` is in monotonic seconds. Any call can raise OSError."""

    def __init__(self, run_path: str, ranks: int | None, max_journal_bytes: int) -> None:
        self._path, self._ranks, self._max_bytes = run_path, ranks, max_journal_bytes
        self._reader = TraceReader()
        self._senders: dict[tuple[str, int], _Sender] = {}  # the longest silent first
        self._earlier: dict[str, _Earlier] = {}
        self._unsaved: set[_core.Appender] = set()
        self._held_bytes = self._streams = self._numbered = 0
        self._saved_counts = Counter(import_notes(run_path))  # an earlier server's
        self._counts = self._saved_counts.copy()
        self.ended = 0  # how many traces have come to their end
        if is_run(run_path):
            for stream in _core.list_streams(run_path):
                self._recall(stream)

    def add(self, frame: bytes, now: float) -> None:
        for text in frame.decode(errors="surrogateescape").split("\n"):
            line = parse_line(text)
            try:
                if isinstance(line, dict):
                    self._add(self._reader.read(line), len(text), now)
            except (ValueError, RecursionError) as error:
                line = BadLine(str(error), True)
            if isinstance(line, BadLine):
                self._counts["bad_records"] += 1
                message = f"a trace line was left out: {line.cause}. The report counts any more."
                warn_once("zeromq: bad line", message)

    def save(self, now: float, everything: bool = False) -> None:
        """Write what is due, where readers can see it."""
        for sender in self._senders.values():
            until_ns = sender.held_ns() if everything else sender.due_ns(now)
            if (until_ns := until_ns or self._worker_due_ns(sender)) is not None:
                self._release(sender, until_ns, now)
        while self._unsaved:
            appender = self._unsaved.pop()
            appender.commit(alive_ns=0 if appender.ended else appender.latest_ns)
        if self._counts != self._saved_counts:
            os.makedirs(self._path, exist_ok=True)
            replace_file(os.path.join(self._path, IMPORT_NOTES), json.dumps(self._counts).encode())
            self._saved_counts = self._counts.copy()

    def _worker_due_ns(self, sender: _Sender) -> int | None:
        """A worker's calls are wanted by the time that its rank's window is judged."""
        parent, item = self._parent_of(sender), sender.item
        if sender.trains or item is None or parent is None or parent.batch is None:
            return None
        return item.end_ns if sender.written_ns < item.end_ns else None

    def _parent_of(self, sender: _Sender) -> _Sender | None:
        return self._senders.get((sender.key[0], -1 if sender.parent is None else sender.parent))

    def _recall(self, stream: str) -> None:
        summary = _core.Summary(self._path, stream)
        summary.update()
        facts = summary.snapshot()
        self._streams += 1
        if _KEY in facts["about"]:
            self._numbered += not facts["child"]
            if not facts["ended"]:
                self._earlier[facts["about"][_KEY]] = _Earlier(
                    stream, facts["rank"], facts["child"]
                )

    def _add(self, line: TraceLine, size: int, now: float) -> None:
        sender = self._sender(line, now)
        if line.span and sender.start and abs(line.span.end_ns - sender.start.start_ns) > YEAR_NS:
            raise ValueError('"ts" is over a year from the start. Is it in microseconds?')
        if (span := sender.note(line)) is not None:
            self._hold(sender, span, size, now)
        elif sender.end is not None:
            self._close(sender, now)
            self.ended += 1
        if self._held_bytes > _MAX_HELD_BYTES:
            self.save(now, everything=True)

    def _sender(self, line: TraceLine, now: float) -> _Sender:
        sender = self._senders.get(line.process)
        if sender is not None and sender.is_over_at(line):
            self._close(sender, now)
        elif sender is None and len(self._senders) >= _limits.MAX_OPEN_STREAMS:
            # Loader workers are often killed, and never send an end.
            workers = (each for each in self._senders.values() if not each.trains)
            if (idlest := next(workers, None)) is None:
                raise ValueError(f"{_limits.MAX_OPEN_STREAMS:,} ranks are sending already")
            self._close(idlest, now)
        sender = self._senders.pop(line.process, None) or _Sender(line.process)
        self._senders[line.process] = sender
        return sender

    def _hold(self, sender: _Sender, span: Slice, size: int, now: float) -> None:
        meaning = span.meaning
        if meaning == "BATCH":
            if sender.batch is not None and sender.batch.end_ns <= span.start_ns:
                self._release(sender, sender.batch.end_ns, now)
            sender.batch, sender.batch_came = span, now
        elif meaning == "DATA":
            sender.data_ns = span.start_ns
        if not sender.trains and (span.name in sender.busy_ns or len(sender.busy_ns) < _MOST_NAMES):
            sender.busy_ns[span.name] += span.end_ns - span.start_ns
            if sender.item is None or sender.busy_ns[span.name] >= sender.busy_ns[sender.item.name]:
                sender.item = span
        if not sender.held:
            sender.held_since = now
        sender.held.append((span, size))
        self._held_bytes += size

    def _close(self, sender: _Sender, now: float) -> None:
        self._release(sender, sender.held_ns(), now)
        del self._senders[sender.key]
        if (appender := sender.appender) is not None and not appender.ended:
            sender.write_ends(appender)
            if sender.end is not None:
                sender.write_end(appender)
            self._unsaved.discard(appender)
            appender.commit()

    def _release(self, sender: _Sender, until_ns: int, now: float) -> None:
        spans, size = sender.take(until_ns)
        self._held_bytes -= size
        sender.held_since = now
        if spans and sender.appender is None:
            sender.appender = self._open(sender, min(span.start_ns for span in spans))
        if (appender := sender.appender) is None or appender.ended:
            self._counts["bad_records" if appender is None else "doubled"] += len(spans)
            return
        self._describe(sender, appender)
        for span in spans:
            sender.write_ends(appender, sender.place_ns(span))
            sender.write(appender, span)
        sender.write_ends(appender, until_ns)
        sender.written_ns = max(sender.written_ns, until_ns)
        self._unsaved.add(appender)

    def _open(self, sender: _Sender, first_ns: int) -> _core.Appender | None:
        key = digest(sender.key)
        stream = digest(key, sender.start.start_ns if sender.start else first_ns)[:20]
        earlier = self._earlier.pop(key, None)
        if earlier is not None and (sender.start is None or earlier.stream == stream):
            stream = earlier.stream
            if not earlier.child:
                sender.trains, sender.given_rank = True, earlier.rank
        elif self._streams >= _limits.MAX_RUN_STREAMS:
            limit = f"{_limits.MAX_RUN_STREAMS:,} processes"
            warn_once("zeromq: full", f"the run has its {limit}: give a new --zmq-run")
            return None
        else:
            self._streams += 1
        about = sender.about(stream, self._reader.host(sender.key))
        about |= {"stepring.run": os.path.basename(self._path), _core.RECEIVED: "trace", _KEY: key}
        if self._ranks is not None:
            about["stepring.world_size"] = str(self._ranks)
        appender = _core.Appender(self._path, stream, about, self._max_bytes)
        if appender.cursor == 0:
            self._describe(sender, appender)
            sender.write_start(appender, first_ns)
        return appender

    def _describe(self, sender: _Sender, appender: _core.Appender) -> None:
        """It is a child until it is seen to train."""
        if sender.rank is not None:
            sender.given_rank = sender.rank
        elif sender.trains and sender.given_rank is None:
            # After a restart the same ranks come again, under new pids.
            sender.given_rank = self._numbered % self._ranks if self._ranks else self._numbered
            self._numbered += 1
        parent = self._parent_of(sender)
        rank = parent.given_rank if parent and sender.given_rank is None else sender.given_rank
        appender.describe(rank=rank, child=not sender.trains)
