"""Joins a flusher thread to the export of what it journals."""

import contextlib
import threading
import time
from typing import TYPE_CHECKING

from stepring import _core
from stepring.recording._helper_command import Assignment
from stepring.recording._warn import warn_once

if TYPE_CHECKING:
    from stepring.export._delivery import Delivery

_STOP_TIMEOUT_S = 0.3


class _NoDelivery:
    """Stands in for an exporter that could not start, and tells each writer why."""

    last_success = 0.0

    def __init__(self, flusher: _core.Flusher, reason: str) -> None:
        self._flusher = flusher
        self._reason = reason

    def follow(self, stream: str) -> None:
        self._flusher.report_export(stream, 0, 0, self._reason)

    def wake(self) -> None:
        pass

    def caught_up(self) -> bool:
        return True

    def stop(self) -> None:
        pass


def _start_delivery(
    flusher: _core.Flusher, assignment: Assignment
) -> "Delivery | _NoDelivery | None":
    if not assignment["destinations"]:
        return None
    try:
        from stepring.export._delivery import Delivery

        return Delivery(assignment["run_path"], assignment["destinations"], flusher.report_export)
    except Exception as error:  # the journal must go on
        # Not the message, which could quote a header.
        return _NoDelivery(flusher, f"the exporter could not start: {type(error).__name__}")


def _relay(
    flusher: _core.Flusher, delivery: "Delivery | _NoDelivery | None", timeout: float
) -> None:
    streams, urgent = flusher.wait(timeout)
    if delivery is not None:
        for stream in streams:
            delivery.follow(stream)
        if urgent:
            delivery.wake()


def serve_until_unneeded(flusher: _core.Flusher, assignment: Assignment) -> None:
    """A helper's life: until its writers are gone, and their events are sent or cannot be."""
    delivery = _start_delivery(flusher, assignment)
    if delivery is not None:
        with contextlib.suppress(OSError):  # the rings are announced in any case
            for stream in _core.list_streams(assignment["run_path"]):
                if stream.startswith(assignment["key"][:8]):  # an earlier flusher's on this node
                    delivery.follow(stream)
    idle_since: float | None = None
    while True:
        if not flusher.idle():
            idle_since = None
            _relay(flusher, delivery, 5.0)
            continue
        _relay(flusher, delivery, 0.0 if idle_since is None else 0.02)
        if idle_since is None:
            idle_since = time.monotonic()
        if delivery is not None and not delivery.caught_up():
            waited = time.monotonic() - max(idle_since, delivery.last_success)
            if waited < assignment["linger"]:
                continue
        if flusher.retire():
            break
    if delivery is not None:
        delivery.stop()


class InlineHost:
    """Runs the flusher inside the training process."""

    @classmethod
    def start(cls, assignment: Assignment) -> "InlineHost | None":
        """None if the place has a flusher already."""
        flusher = _core.Flusher.serve(assignment["directory"], assignment["key"], None)
        return None if flusher is None else cls(flusher, assignment)

    def __init__(self, flusher: _core.Flusher, assignment: Assignment) -> None:
        self._flusher = flusher
        self._stopping = False
        self._delivery = _start_delivery(flusher, assignment)
        if self._delivery is not None:
            threading.Thread(target=self._run, name="stepring-host", daemon=True).start()

    def _run(self) -> None:
        while not self._stopping:
            try:
                _relay(self._flusher, self._delivery, 1.0)
            except Exception as error:
                warn_once("inline host", f"the export is held up: {error!r}")

    def stop(self) -> None:
        self._stopping = True
        if self._delivery is not None:
            self._delivery.stop()
        self._flusher.stop(_STOP_TIMEOUT_S)
