"""A flusher's live metrics: sent over OTLP, served on a port, and written to a file.

Each has its own thread and reads the journal, so none can hold up another, or the drain.
"""

import contextlib
import os
import threading
import time
from functools import partial
from typing import TYPE_CHECKING

from stepring.export._otlp_metrics import encode_metrics
from stepring.export._prometheus import format_points
from stepring.export._rounds import Rounds
from stepring.export._sender import Sender, Setback, open_senders
from stepring.export._series import RunSeries
from stepring.recording._helper_command import Assignment
from stepring.recording._metrics_plan import MetricsPlan, note_path

if TYPE_CHECKING:
    from stepring.export._scrapes import ScrapeServer

_TEXTFILE_INTERVAL_S = 5.0
_RETRY_S = 5.0
_SOON_S = 0.5
_STOP_GRACE_S = 0.25


class _GivenUp(Exception):
    """Totals need no retry of the same request: the next round has all of it, and is newer."""


class Publisher:
    def __init__(self, assignment: Assignment, plan: MetricsPlan) -> None:
        self.series = RunSeries(assignment["run_path"], assignment["key"][:8])
        self._plan = plan
        self._pid = os.getpid()
        self._note = note_path(assignment["run_path"], assignment["key"])
        self._problems: dict[str, str] = {}
        self._lock = threading.RLock()
        self._stopped = False
        self._server: ScrapeServer | None = None
        self._sender: Sender | None = None
        self._throttled_until = 0.0
        self._rounds: list[Rounds] = []

        self._listen()
        if (textfile := plan["textfile"]) is not None:
            self._try_directory(textfile)
        if plan["port"] is not None or textfile is not None:
            self._write_note()
        if plan["port"] is not None and self._server is None:
            # The flusher of the attempt before may still have it.
            self._rounds.append(Rounds("port", self._listen, 1.0))
        if textfile is not None:
            write = partial(self._write_textfile, textfile)
            self._rounds.append(Rounds("textfile", write, _TEXTFILE_INTERVAL_S))
        self._destination = assignment["destinations"].get("metrics")
        if self._destination is not None:
            self.series.metric_failures = 0
            self._rounds.append(Rounds("metrics", self._send, plan["interval"]))

    def wake(self, *, at_once: bool = False) -> None:
        for rounds in self._rounds:
            rounds.wake(at_once=at_once)

    def wait(self, timeout: float) -> bool:
        """Whether each output has had its turn since the last `wake`."""
        deadline = time.monotonic() + timeout
        return all(each.wait(max(deadline - time.monotonic(), 0)) for each in self._rounds)

    def finish(self, timeout: float) -> None:
        """Publish once more, within `timeout`, and stop."""
        if os.getpid() == self._pid:  # a forked child has no threads, and shares the sockets
            self.wake(at_once=True)
            self.wait(timeout)
            self.stop()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
        for rounds in self._rounds:
            rounds.stop()
        if self._server is not None:
            self._server.stop()
        if self._sender is not None:
            self._sender.close()
        self.series.close(_STOP_GRACE_S)
        with contextlib.suppress(OSError):
            os.unlink(self._note)

    def _listen(self) -> None:
        host, port = self._plan["host"], self._plan["port"]
        with self._lock:
            if self._server is not None or self._stopped or port is None:
                return
            from stepring.export._scrapes import ScrapeServer  # http.server is slow to import

            try:
                self._server = ScrapeServer(host, port, self.series)
            except (OSError, RuntimeError) as error:
                self._problems["port"] = (
                    f"cannot serve metrics on port {port} of {host} ({error}), and will keep"
                    " trying. Check metrics_host, and give each run on a node its own metrics_port."
                )

    def _try_directory(self, path: str) -> None:
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            _replace(f"{path}.try", b"")
            os.unlink(f"{path}.try")
        except OSError as error:
            self._problems["textfile"] = _cannot_write(path, error)

    def _write_textfile(self, path: str) -> float | None:
        try:
            if not (points := self.series.collect().points):
                return _SOON_S
            _replace(path, format_points(points), mode=0o644)  # the node exporter is another user
        except Exception as error:
            with self._lock:
                if "textfile" not in self._problems:
                    self._problems["textfile"] = _cannot_write(path, error)
                    self._write_note()
        return None

    def _send(self) -> float | None:
        if (remaining := self._throttled_until - time.monotonic()) > 0:
            return remaining
        again = None
        try:
            collection = self.series.collect()
            if not collection.points or self._destination is None:
                return _SOON_S
            with self._lock:
                if self._stopped:
                    return None
                if self._sender is None:
                    (self._sender,) = open_senders({"metrics": self._destination})
            request, items = encode_metrics(collection, time.time_ns())
            if not self._sender.send(request, items, self._give_up).rejected:
                return None
        except Exception:  # counted below; a collector's troubles are told by the other signals
            again = min(self._plan["interval"], _RETRY_S)
        self.series.metric_failures = (self.series.metric_failures or 0) + 1
        return again

    def _give_up(self, setback: Setback) -> None:
        self._throttled_until = time.monotonic() + setback.retry_after
        raise _GivenUp

    def _write_note(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if not self._stopped:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(os.path.dirname(self._note))
                text = "\n".join(self._problems.values()).encode(errors="replace")
                _replace(self._note, text)


def _cannot_write(path: str, error: Exception) -> str:
    what = f"cannot write metrics in {os.path.dirname(path)!r}"
    if isinstance(error, OSError):
        return f"{what} ({error.strerror}). Check that this user can write in metrics_textfile_dir."
    return f"{what}: {' '.join(str(error).split()).rstrip('.')}."


def _replace(path: str, content: bytes, mode: int | None = None) -> None:
    """In one step, so that no reader sees half of it."""
    temporary = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(temporary, "xb") as file:
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            file.write(content)
        os.replace(temporary, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
