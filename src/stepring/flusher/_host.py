"""Joins a flusher thread to the export of what it journals."""

import contextlib
import threading
import time
from functools import partial
from typing import TYPE_CHECKING

from stepring import _core
from stepring._ids import stream_prefix
from stepring._warn import warn_once
from stepring.config import FlusherConfig
from stepring.flusher._warning_file import WarningFile

if TYPE_CHECKING:
    from stepring.devices import Sampler
    from stepring.flusher._publisher import Publisher
    from stepring.flusher.watchdog import Watchdog
    from stepring.otlp import Delivery

_STOP_TIMEOUT_S = 0.3
_LEAST_METRICS_WAIT_S = 0.1
_LARGEST_BLOCK_BYTES = 4 << 20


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


def _start_publisher(
    config: FlusherConfig, warnings: WarningFile, *, inline: bool
) -> "Publisher | None":
    if config.metrics is None:
        return None
    try:
        from stepring.flusher._publisher import Publisher

        return Publisher(config, config.metrics, warnings, inline=inline)
    except Exception as error:  # the journal must go on
        warn_once("metrics", f"there are no live metrics or findings: {type(error).__name__}")
        return None


def _start_sampler(
    config: FlusherConfig, warnings: WarningFile, publisher: "Publisher | None"
) -> "Sampler | None":
    if config.sampling is None:
        return None
    try:
        from stepring.devices import Sampler

        sampler = Sampler(config, config.sampling, warnings.warn)
    except Exception as error:  # the journal must go on
        warnings.warn("sampler", f"devices are not sampled: {type(error).__name__}.")
        return None
    if publisher is not None:
        publisher.series.samples = sampler.fresh
    return sampler


def _start_delivery(
    flusher: _core.Flusher, config: FlusherConfig, publisher: "Publisher | None"
) -> "Delivery | _NoDelivery | None":
    if not config.destinations:
        return None

    def report(stream: str, cursor: int, rejected: int, error: str) -> None:
        if publisher is not None:
            publisher.series.note_export(stream, cursor, rejected)
        flusher.report_export(stream, cursor, rejected, error)

    try:
        from stepring.otlp import Delivery

        return Delivery(config.run_path, config.destinations, report)
    except Exception as error:  # the journal must go on
        # Not the message, which could quote a header.
        return _NoDelivery(flusher, f"the exporter could not start: {type(error).__name__}")


def _start_watchdog(
    flusher: _core.Flusher,
    config: FlusherConfig,
    warnings: WarningFile,
    delivery: "Delivery | _NoDelivery | None",
    publisher: "Publisher | None",
) -> "Watchdog | None":
    if not config.aborts:
        return None

    def deliver(timeout: float) -> None:
        deadline = time.monotonic() + timeout
        if publisher is not None:
            publisher.begin_last_round()
        if delivery is not None:
            delivery.wake()
            while not delivery.caught_up() and time.monotonic() < deadline:
                time.sleep(0.01)
        if publisher is not None:
            publisher.wait(max(deadline - time.monotonic(), 0))

    try:
        from stepring.flusher.watchdog import Watchdog

        return Watchdog(flusher, config, deliver, partial(warnings.warn, "watchdog"))
    except Exception as error:  # the journal must go on
        warnings.warn("watchdog", f"a hang will only be reported: {type(error).__name__}.")
        return None


def _relay(
    flusher: _core.Flusher,
    delivery: "Delivery | _NoDelivery | None",
    publisher: "Publisher | None",
    timeout: float,
    sampler: "Sampler | None" = None,
) -> None:
    streams, urgent = flusher.wait(timeout)
    if sampler is not None:
        for stream in streams:
            sampler.follow(stream)
    if delivery is not None:
        for stream in streams:
            delivery.follow(stream)
        if urgent:
            delivery.wake()
    if publisher is not None and urgent:
        publisher.wake()


def _keep_freed_memory() -> None:
    """Spare each request its page faults.

    glibc gives freed memory back to the kernel past twice the largest block that it has yet freed.
    """
    bytes(_LARGEST_BLOCK_BYTES)


def serve_until_unneeded(flusher: _core.Flusher, config: FlusherConfig) -> None:
    """A helper's life: until its writers are gone, and their events are sent or cannot be."""
    _keep_freed_memory()
    warnings = WarningFile(config.warnings_path)
    publisher = _start_publisher(config, warnings, inline=False)
    delivery = _start_delivery(flusher, config, publisher)
    sampler = _start_sampler(config, warnings, publisher)
    watchdog = _start_watchdog(flusher, config, warnings, delivery, publisher)
    if delivery is not None:
        with contextlib.suppress(OSError):  # the rings are announced in any case
            for stream in _core.list_streams(config.run_path):
                if stream.startswith(stream_prefix(config.key)):  # an earlier flusher's
                    delivery.follow(stream)
    idle_since: float | None = None
    last_round_since: float | None = None
    while True:
        if not flusher.idle():
            idle_since = last_round_since = None
            _relay(flusher, delivery, publisher, 5.0, sampler)
            continue
        _relay(flusher, delivery, publisher, 0.0 if idle_since is None else 0.02, sampler)
        if idle_since is None:
            idle_since = time.monotonic()
            if sampler is not None:
                sampler.ranks_ended()
        if delivery is not None and not delivery.caught_up():
            waited = time.monotonic() - max(idle_since, delivery.last_success)
            if waited < config.linger:
                continue
        if publisher is not None:  # after the delivery, so that the last lag is the true one
            if last_round_since is None:
                last_round_since = time.monotonic()
                publisher.begin_last_round()
            waited = time.monotonic() - last_round_since
            # A collector that has just used up the delivery's time gets little more.
            hopeful = delivery is None or delivery.caught_up()
            if not publisher.wait(0.02) and waited < max(config.linger * hopeful, 0.5):
                continue
        if flusher.retire():
            break
    if watchdog is not None:
        watchdog.stop()
    if sampler is not None:
        sampler.stop()
    warnings.remove()
    if publisher is not None:
        publisher.stop()
    if delivery is not None:
        delivery.stop()


class InlineHost:
    """Runs the flusher inside the training process."""

    @classmethod
    def start(cls, config: FlusherConfig) -> "InlineHost | None":
        """None if the place has a flusher already."""
        flusher = _core.Flusher.serve(config.directory, config.key, None)
        return None if flusher is None else cls(flusher, config)

    def __init__(self, flusher: _core.Flusher, config: FlusherConfig) -> None:
        self._flusher = flusher
        self._stopping = False
        warnings = WarningFile(config.warnings_path)
        self._publisher = _start_publisher(config, warnings, inline=True)
        self._delivery = _start_delivery(flusher, config, self._publisher)
        if self._delivery is not None or self._publisher is not None:
            threading.Thread(target=self._run, name="stepring-host", daemon=True).start()

    def _run(self) -> None:
        while not self._stopping:
            try:
                _relay(self._flusher, self._delivery, self._publisher, 1.0)
            except Exception as error:
                warn_once("inline host", f"the export is held up: {error!r}")

    def stop(self, timeout: float) -> None:
        """`timeout` is what is left of `shutdown_timeout`, for the last metrics."""
        self._stopping = True
        if self._publisher is not None:
            self._publisher.finish(max(timeout, _LEAST_METRICS_WAIT_S))
        if self._delivery is not None:
            self._delivery.stop()
        self._flusher.stop(_STOP_TIMEOUT_S)
