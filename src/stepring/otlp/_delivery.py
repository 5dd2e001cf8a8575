"""Sends a run over OTLP: in the background while it is written, or all at once afterwards."""

import contextlib
import os
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from stepring import _core
from stepring._ids import stream_prefix
from stepring._warn import warn_once
from stepring.config import Destination
from stepring.otlp._cursors import Position
from stepring.otlp._exporter import Signal, SignalExporter
from stepring.otlp._progress import OnProgress, Progress
from stepring.otlp._sample_offer import SampleOffer, configured_choice
from stepring.otlp._sender import FailedAttempt, open_senders
from stepring.otlp._transport import Verdict

_SIGNALS: tuple[Signal, ...] = ("logs", "traces")

_INTERVAL_S = 2.0  # a request costs much the same whatever is in it; a flush or a death wakes us
_SHORTEST_PAUSE_S = 0.2  # however often ranks ask, a failing server gets this much rest
_PAUSE_AFTER_EXCEPTION_S = 2.0
_STOP_GRACE_S = 0.25
_LAST_SAMPLES_S = 2.0
_STREAMS_AT_ONCE = 16
_LONGEST_THROTTLE_S = 120.0
_DECLINED = "samples were left out: if `stepring serve` is behind this endpoint, add --samples"


class ExportError(OSError):
    """Part of a run was not sent. The cursors are stored, so a later call carries on."""


class Totals(NamedTuple):
    """Log records and spans dealt with by one call of `send_run`."""

    delivered: int
    rejected: int
    message: str  # why items were rejected or a signal was left out, or ""


class _Stopped(Exception):
    """Unwinds a thread out of its retries."""


class Delivery:
    """Follows streams and sends them, on a daemon thread for each signal.

    The samples of their flushers go with the logs, if the destination wants them.
    `on_progress(stream, cursor, rejected, error)` gets the lowest cursor over the signals, the
    items rejected so far, and what holds the stream up, else why items were rejected, else "".
    It is called by `follow` and by the threads, one call at a time, and never after `stop`.
    """

    def __init__(
        self, run_path: str, destinations: Mapping[str, Destination], on_progress: OnProgress
    ) -> None:
        self._pid = os.getpid()
        self._created = time.monotonic()
        self._progress = Progress(on_progress)
        self._exporters = _open_exporters(run_path, destinations, self._progress)
        self._offer = _offer_samples(run_path, self._exporters, configured_choice())
        self._prefixes: tuple[str, ...] = ()
        self._changed = threading.Condition()
        self._wakes = 0
        self._served = {
            exporter.signal: 0 for exporter in self._exporters
        }  # the last wake fully dealt with
        self._stopping = False
        self._threads = [
            threading.Thread(
                target=self._run, args=(exporter,), name=f"stepring-{exporter.signal}", daemon=True
            )
            for exporter in self._exporters
        ]
        for thread in self._threads:
            thread.start()

    @property
    def last_success(self) -> float:
        """The `time.monotonic()` of the last accepted request, or of construction."""
        return max(
            (exporter.sender.last_success for exporter in self._exporters), default=self._created
        )

    def follow(self, stream: str) -> None:
        """Send `stream` from its stored cursors on, unless that is already done or under way."""
        self._prefixes = tuple({*self._prefixes, stream_prefix(stream)})
        if _begin(stream, self._exporters, self._progress, again=False):
            self.wake()

    def wake(self) -> None:
        """Send now. This shortens our own back-off, but not a wait that the server asked for."""
        with self._changed:
            self._wakes += 1
            self._changed.notify_all()

    def caught_up(self) -> bool:
        """Whether all that the journal held at the last `wake` or `follow` is dealt with."""
        with self._changed:
            return all(served == self._wakes for served in self._served.values())

    def stop(self) -> None:
        """Stop without waiting for the server. Call this before the interpreter exits."""
        if os.getpid() != self._pid:  # a forked child has no threads, and shares the sockets
            return
        with self._changed:
            if self._stopping:
                return
            if self._offer and self._offer.taken and self.caught_up():
                self.wake()  # the sampler has gone on since the last rank's last event
                self._changed.wait_for(self.caught_up, _LAST_SAMPLES_S)
            self._stopping = True
            self._changed.notify_all()
        self._progress.close(_STOP_GRACE_S)
        for exporter in self._exporters:
            exporter.close(_STOP_GRACE_S)
        deadline = time.monotonic() + _STOP_GRACE_S
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _run(self, exporter: SignalExporter) -> None:
        with contextlib.suppress(_Stopped):
            while not self._stopping:
                try:
                    self._cycle(exporter)
                except Exception as error:
                    if self._stopping:
                        break
                    text = exporter.sender.explain_exception(error)
                    warn_once(f"export of {exporter.signal}", f"{text}; trying again")
                    exporter.rewind()
                    exporter.set_error(text)
                    self._pause(FailedAttempt(text, 0.0, _PAUSE_AFTER_EXCEPTION_S, 0.0))
        exporter.save()
        exporter.rewind()  # closes the journal's files

    def _cycle(self, exporter: SignalExporter) -> None:
        wakes = self._wakes  # before reading, so that the read covers what this wake was for
        if self._offer and exporter is self._offer.exporter:
            for stream in self._offer.new_streams(self._prefixes, self._pause):
                _begin(stream, [exporter], self._progress, again=False)
        batch = exporter.read()
        if self._stopping:
            raise _Stopped
        result = exporter.send(batch, self._pause)
        awaited = self._served[exporter.signal] != self._wakes
        exporter.commit(batch, result, save=awaited and not batch.full)
        if batch.full:
            return
        with self._changed:
            if not batch.read_error:
                self._served[exporter.signal] = wakes
                self._changed.notify_all()
            self._changed.wait_for(
                lambda: self._stopping or self._wakes != wakes,
                None if exporter.idle else _INTERVAL_S,
            )

    def _pause(self, failure: FailedAttempt) -> None:
        firm = max(failure.retry_after, _SHORTEST_PAUSE_S)
        with self._changed:
            wakes = self._wakes
            self._changed.wait_for(lambda: self._stopping, firm)
            self._changed.wait_for(
                lambda: self._stopping or self._wakes != wakes, max(0.0, failure.backoff - firm)
            )
            if self._stopping:
                raise _Stopped


def send_run(
    run_path: str,
    destinations: Mapping[str, Destination],
    on_progress: OnProgress,
    *,
    again: bool = False,
    samples: bool | None = None,
    retry_for: float = 15.0,
) -> Totals:
    """Send what the destinations have not yet had of a run; with `again`, all of it.

    `samples` is whether those go too. By default the environment says, or else the destination.
    Raises ExportError, once all that can be sent has been, if a request has failed for `retry_for`
    seconds, the credentials are refused, no signal is served, or a stream cannot be read.
    """
    try:
        streams = _core.list_streams(run_path)
    except OSError as error:
        raise ExportError(f"cannot read the run {run_path}: {error.strerror or error}") from error
    if not streams:
        raise ExportError(f"{run_path} is not a run directory: it has no journal")
    progress = Progress(on_progress)
    exporters = _open_exporters(run_path, destinations, progress)
    if not exporters:
        raise ExportError("nothing to send: neither logs nor traces have a destination")
    uploads = [_Upload(exporter, retry_for) for exporter in exporters]
    offer = _offer_samples(run_path, exporters, configured_choice() if samples is None else samples)

    def send(streams: list[str], uploads: list[_Upload]) -> None:
        for start in range(0, len(streams), _STREAMS_AT_ONCE):
            if all(upload.halted for upload in uploads):
                break
            for stream in streams[start : start + _STREAMS_AT_ONCE]:
                _begin(stream, [upload.exporter for upload in uploads], progress, again=again)
            for upload in uploads:
                upload.send_streams()

    try:
        send(streams, uploads)
        if offer and not (logs := uploads[0]).halted:
            send(offer.new_streams(("",), logs.pause), [logs])
    finally:
        for exporter in exporters:
            exporter.close(0)
    delivered = sum(upload.delivered for upload in uploads)
    errors = [upload.error for upload in uploads if upload.error]
    messages = [upload.message for upload in uploads if upload.message]
    if errors or all(upload.halted for upload in uploads):
        raise ExportError(f"{(errors or messages)[0]}; {delivered} items were delivered")
    if offer and offer.declined and delivered:
        messages.append(_DECLINED)
    return Totals(delivered, sum(upload.rejected for upload in uploads), "; ".join(messages))


class _Upload:
    """One signal's part of `send_run`.

    Somebody is there to correct a wrong token or address, so that halts the signal with its
    cursors in place, where `Delivery` would count the data as rejected and move on.
    """

    def __init__(self, exporter: SignalExporter, retry_for: float) -> None:
        self.exporter = exporter
        self._retry_for = retry_for
        self.delivered = 0
        self.rejected = 0
        self.message = ""
        self.error = ""
        self.halted = False

    def send_streams(self) -> None:
        """Send the streams that the exporter has, then let go of them."""
        try:
            while not self.halted and self._send_batch():
                pass
        except ExportError as error:
            self.error, self.halted = str(error), True
        finally:
            self.exporter.drop_streams()

    def _send_batch(self) -> bool:
        batch = self.exporter.read()
        result = self.exporter.send(batch, self.pause)
        if result.refusal is Verdict.DENIED:
            raise ExportError(result.message)
        if result.refusal or result.rejected or not self.message:
            self.message = result.message
        if result.refusal:
            self.halted = True
            return False
        self.exporter.commit(batch, result, save=False)
        self.delivered += batch.items - result.rejected
        self.rejected += result.rejected
        if not batch.full:  # the last pass, which has tried every stream
            self.error = self.error or batch.read_error
        return batch.full

    def pause(self, failure: FailedAttempt) -> None:
        if failure.retry_after > _LONGEST_THROTTLE_S:
            raise ExportError(f"{failure.error} (it asks for {failure.retry_after:.0f} s of rest)")
        remaining = self._retry_for - failure.failing_for
        if remaining <= 0:
            raise ExportError(f"{failure.error} (gave up after {failure.failing_for:.0f} s)")
        time.sleep(max(failure.retry_after, min(failure.backoff, remaining)))


def _open_exporters(
    run_path: str, destinations: Mapping[str, Destination], progress: Progress
) -> list[SignalExporter]:
    signals = [signal for signal in _SIGNALS if signal in destinations]
    senders = open_senders({signal: destinations[signal] for signal in signals})
    exporters = [
        SignalExporter(run_path, signal, sender, progress)
        for signal, sender in zip(signals, senders, strict=True)
    ]
    if exporters:
        exporters[0].counts_skipped = True
    return exporters


def _offer_samples(
    run_path: str, exporters: list[SignalExporter], wanted: bool | None
) -> SampleOffer | None:
    return (
        SampleOffer(run_path, exporters[0], wanted)
        if exporters and exporters[0].signal == "logs"
        else None
    )


def _begin(
    stream: str, exporters: list[SignalExporter], progress: Progress, *, again: bool
) -> bool:
    """Hand a stream to each exporter that has yet to send it, and say whether there was one."""

    def load() -> dict[str, Position]:
        return {
            exporter.signal: Position() if again else exporter.cursors.load(stream)
            for exporter in exporters
        }

    unfinished = progress.begin(stream, load)
    for exporter in exporters:
        if exporter.signal in unfinished:
            exporter.add(stream, unfinished[exporter.signal])
    return bool(unfinished)
