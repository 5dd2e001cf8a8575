"""The journals that the server has open, each lent to one request at a time."""

import contextlib
import os
import resource
import threading
from collections.abc import Iterator

from stepring import _core
from stepring._warn import warn_once
from stepring.run import is_run
from stepring.serve import _limits
from stepring.serve._batches import Key, StreamBatch
from stepring.serve._limits import RefusalError, Why

_RECOUNT_EVERY = 256


def list_runs(directory: str) -> list[str]:
    paths = (os.path.join(directory, name) for name in sorted(os.listdir(directory)))
    return [path for path in paths if is_run(path)]


class Streams:
    """For any number of threads."""

    def __init__(self, directory: str, max_journal_bytes: int) -> None:
        self._directory = directory
        self._max_journal_bytes = max_journal_bytes
        self._idle: dict[Key, _core.ReceivedStream] = {}  # the longest idle first
        self._lent: set[Key] = set()
        self._returned = threading.Condition()
        self._making = threading.Lock()
        self._counts: dict[str, int] = {}  # of the streams in folders that have many
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most_open = min(_limits.MAX_OPEN_STREAMS, files // 2)

    @contextlib.contextmanager
    def borrow(self, keys: list[Key]) -> Iterator[dict[Key, _core.ReceivedStream]]:
        """Gives those that are open. The borrower adds others, by `open`.

        After an error they are all let go, and will be read again from their files.
        """
        with self._returned:
            self._returned.wait_for(lambda: self._lent.isdisjoint(keys))
            self._lent.update(keys)
            streams = {key: self._idle.pop(key) for key in keys if key in self._idle}
        sound = {}
        try:
            if deleted := _core.deleted_streams(list(streams.values())):
                streams = {key: each for key, each in streams.items() if each not in deleted}
            yield streams
            if len(self._idle) + len(self._lent) > self._most_open:
                for each in streams.values():
                    each.rest()
            sound = {key: each for key, each in streams.items() if not (each.ended and each.ours)}
        finally:
            with self._returned:
                self._idle |= sound
                while len(self._idle) > _limits.MAX_KNOWN_STREAMS:
                    del self._idle[next(iter(self._idle))]
                self._lent.difference_update(keys)
                self._returned.notify_all()

    def open(self, first: StreamBatch) -> _core.ReceivedStream:
        """Raises RefusalError if it is new and there is no room for it."""
        within, stream = first.key
        folder = os.path.join(self._directory, within)
        run_path = os.path.join(self._directory, within.partition("/")[0])
        with self._making:
            if not os.path.isdir(path := os.path.join(folder, "journal", stream)):
                self._require_room(run_path, folder)
                # Samples that come before any event make a run too, or they would have no limit.
                os.makedirs(os.path.join(run_path, "journal"), exist_ok=True)
                os.makedirs(path, exist_ok=True)
        return _core.ReceivedStream(folder, stream, first.about(), self._max_journal_bytes)

    def _require_room(self, run_path: str, folder: str) -> None:
        if is_run(run_path):
            if self._count_for_new(folder) < _limits.MAX_RUN_STREAMS:
                return
            message = f"a run has its {_limits.MAX_RUN_STREAMS:,} processes: use a new run name"
        elif len(list_runs(self._directory)) < _limits.MAX_RUNS:
            return
        else:
            message = f"the server has its {_limits.MAX_RUNS:,} runs: move or delete some"
        warn_once(f"serve: {message}", message)
        raise RefusalError(Why.FULL, message)

    def _count_for_new(self, folder: str) -> int:
        """How many streams it has before one more is made. Thousands are not listed each time."""
        count = self._counts.pop(folder, 0)
        if count % _RECOUNT_EVERY == 0 or count >= _limits.MAX_RUN_STREAMS:
            count = len(_core.list_streams(folder))
        if count >= _RECOUNT_EVERY:
            self._counts[folder] = count + 1
        return count
