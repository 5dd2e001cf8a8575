"""The `stdout` exporter. It runs in the trainer, since a helper holds none of its streams."""

import os
import select
import sys
import threading
from typing import TextIO

from stepring import _core
from stepring._warn import warn_once

_INTERVAL_S = 0.1


class StdoutExporter:
    """Follows one stream of the journal, and prints it as event lines."""

    def __init__(self, run_path: str, stream: str) -> None:
        self._feed = _core.LineFeed(run_path, stream)
        self._output = sys.stdout  # not wherever the program points it for a while
        self._wake = threading.Event()
        self._stopping = False
        self._printed = 0
        self._thread = threading.Thread(target=self._run, name="stepring-stdout", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def has_reached(self, cursor: int) -> bool:
        """Whether there is no more to wait for up to `cursor`."""
        return self._printed >= cursor or not self._thread.is_alive()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join(0.1)

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._wake.wait(_INTERVAL_S)
                self._wake.clear()
                while not self._stopping and (lines := self._feed.next()) is not None:
                    _print(self._output, lines)
                    self._printed = self._feed.cursor
        except Exception as error:
            warn_once(
                "stdout", f"no more events go to standard output ({error}); the journal has them"
            )


def _print(stream: TextIO, lines: bytes) -> None:
    if id(stream) != id(sys.__stdout__):  # a notebook's, or a capture
        stream.write(lines.decode("ascii"))
        stream.flush()
        return
    # Past Python's buffer: what a broken pipe left there would change the program's exit code.
    # The program's own lines go first, so that ours do not land in the middle of one.
    stream.flush()
    descriptor, start = stream.fileno(), 0
    while start < len(lines):
        # A pipe keeps a write of this size whole, whatever the other ranks write.
        end = (
            lines.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or lines.index(b"\n", start) + 1
        )
        try:
            start += os.write(descriptor, lines[start:end])
        except BlockingIOError:
            select.select([], [descriptor], [], _INTERVAL_S)
