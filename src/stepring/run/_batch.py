"""Brings the summaries of some streams up to date, with few returns to Python."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from itertools import islice

from stepring import _core
from stepring.run._progress import tell

# Ctrl-C and progress are seen to between native calls, so each is kept short.
_BYTES_AT_ONCE = 8 << 20
_SHOW_EVERY_S = 0.1


class Batch:
    """One thread reads it, and any other may look at `done` or set `abandoned`."""

    def __init__(self, run_path: str, summaries: dict[str, _core.Summary]) -> None:
        self.streams = list(summaries)
        self.changed = [False] * len(summaries)
        self.done = 0.0  # streams, and the share of the next
        self.abandoned = False
        self._path = run_path
        self._summaries = list(summaries.values())

    def read(self, meanwhile: Callable[[Batch], None] = lambda _: None) -> None:
        first = 0
        while not self.abandoned:
            changed, whole = _core.update_summaries(self._summaries[first:], _BYTES_AT_ONCE)
            for place, news in enumerate(changed, first):
                self.changed[place] |= news
            if (first := first + whole) == len(self.streams):
                return
            read = self._summaries[first].bytes_read
            self.done = first + read / max(stream_bytes(self._path, self.streams[first]), read)
            meanwhile(self)


def read_batches(batches: Iterable[Batch], streams: int, threads: int) -> Generator[Batch]:
    """Gives each, in order, once it is read. `streams` is how many they have in all."""
    before = 0

    def show(batch: Batch) -> None:
        tell("Reading", before + batch.done, streams)

    with contextlib.closing(
        _here(batches, show) if threads == 1 else _ahead(batches, show, threads)
    ) as read:
        for batch in read:
            before += len(batch.streams)
            yield batch
            tell("Reading", before, streams)


def _here(batches: Iterable[Batch], show: Callable[[Batch], None]) -> Generator[Batch]:
    for batch in batches:
        batch.read(show)
        yield batch


def _ahead(
    batches: Iterable[Batch], show: Callable[[Batch], None], threads: int
) -> Generator[Batch]:
    """Only a little ahead, since a summary is far larger than what is kept of it."""
    from concurrent.futures import Future, ThreadPoolExecutor, wait

    with ThreadPoolExecutor(threads, "stepring-read") as pool:
        started = ((batch, pool.submit(batch.read)) for batch in batches)
        queue: deque[tuple[Batch, Future[None]]] = deque()
        try:
            while True:
                queue += islice(started, 2 * threads - len(queue))
                if not queue:
                    return
                batch, reading = queue[0]
                while wait([reading], _SHOW_EVERY_S).not_done:
                    show(batch)
                reading.result()
                queue.popleft()
                yield batch
        finally:
            for batch, _ in queue:
                batch.abandoned = True


def stream_bytes(run_path: str, stream: str) -> int:
    with (
        contextlib.suppress(OSError),  # such as a segment that has just been folded
        os.scandir(os.path.join(run_path, "journal", stream)) as segments,
    ):
        return sum(segment.stat().st_size for segment in segments)
    return 0
