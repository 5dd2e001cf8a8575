"""DFAnalyzer's two ZeroMQ streams: trace lines in, and fact envelopes out."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from stepring._warn import warn_once
from stepring._words import counted
from stepring.config import new_run_name, safe_run_name
from stepring.serve._envelopes import envelope_frames
from stepring.serve._zeromq_store import TraceStore

if TYPE_CHECKING:
    import zmq

    from stepring.diagnosis import Fact
    from stepring.steps import Window

    Socket = zmq.Socket[bytes]

MAX_FRAME_BYTES = 32 << 20
MAX_RANKS = 100_000
QUEUED_ENVELOPES = 1000
_QUEUED_FRAMES = 8  # from each sender; the rest wait with the sender
_SAVE_EVERY_S = 0.25
_LINGER_S = 1.0  # at the end, for frames that have come and for envelopes that have not gone
_LOOPBACK = re.compile(r"ipc://|tcp://(127\.[0-9.]+|\[::1\]|lo):")


class ZeroMqStreams:
    """Call it with each window's facts, from any thread. It never waits."""

    def __init__(self) -> None:
        self.pull: str | None = None  # where it listens, with the port that it got
        self.push: str | None = None
        self.run_path: str | None = None
        self.dropped = 0  # envelopes
        self._socket: Socket | None = None
        self._lock = threading.Lock()

    def __call__(self, run: str, window: Window | None, facts: list[Fact]) -> None:
        with self._lock:
            if self._socket is None:
                return
            import zmq

            try:
                self._socket.send_multipart(envelope_frames(run, window, facts), zmq.DONTWAIT)
            except zmq.Again:
                self.dropped += 1
                warn_once(
                    "zeromq: dropping",
                    f"the consumer at {self.push} is absent or slow: envelopes are being dropped",
                )

    @contextlib.contextmanager
    def _pushing(self, context: zmq.Context[Socket], endpoint: str) -> Iterator[None]:
        import zmq

        with context.socket(zmq.PUSH) as socket:
            socket.sndhwm, socket.linger = QUEUED_ENVELOPES, round(_LINGER_S * 1000)
            socket.immediate = True  # what nobody is there for is counted, and not left to go stale
            with _explained("--zmq-out", endpoint, socket):
                socket.connect(endpoint)
            self._socket, self.push = socket, endpoint
            try:
                yield
            finally:
                with self._lock:
                    self._socket = None
                if self.dropped:
                    dropped = counted(self.dropped, "fact envelope")
                    warn_once("zeromq: dropped", f"{dropped} could not be sent to {endpoint}")


@contextlib.contextmanager
def serving_zeromq(
    directory: str,
    pull: str | None,
    push: str | None,
    run: str | None,
    ranks: int | None,
    max_journal_bytes: int,
) -> Iterator[ZeroMqStreams]:
    """Bind `pull` and connect to `push`, until the block ends. With neither, it does nothing.

    What it gives is a listener for a `Watch`. The caller holds the lock on `directory`.
    """
    streams = ZeroMqStreams()
    if pull is None and (run is not None or ranks is not None):
        raise ValueError("--zmq-run and --zmq-ranks describe what --zmq-in receives: give it too")
    if ranks is not None and not 1 <= ranks <= MAX_RANKS:
        raise ValueError(f"--zmq-ranks must be from 1 to {MAX_RANKS:,}")
    if pull is None and push is None:
        yield streams
        return
    try:
        import zmq
    except ImportError:
        raise ImportError("ZeroMQ needs stepring's `zeromq` extra: pip install pyzmq") from None

    with zmq.Context() as context, contextlib.ExitStack() as stack:
        if push is not None:
            stack.enter_context(streams._pushing(context, _endpoint("--zmq-out", push)))
        if pull is not None:
            name = safe_run_name(run) if run else new_run_name("dftracer")
            streams.run_path = os.path.join(directory, name)
            socket = stack.enter_context(context.socket(zmq.PULL))
            socket.maxmsgsize, socket.rcvhwm = MAX_FRAME_BYTES, _QUEUED_FRAMES
            with _explained("--zmq-in", endpoint := _endpoint("--zmq-in", pull), socket):
                socket.bind(endpoint)
            streams.pull = socket.getsockopt_string(zmq.LAST_ENDPOINT)
            if not _LOOPBACK.match(streams.pull):
                warn_once("zeromq: open", f"anyone who can connect to {endpoint} can add to a run")
            receiver = _Receiver(socket, streams.run_path, ranks, max_journal_bytes)
            receiver.start()
            stack.callback(receiver.stop)
        yield streams


def _endpoint(flag: str, given: str) -> str:
    text = given.strip()
    if text.startswith("ipc://"):
        return text
    found = re.fullmatch(r"(?:tcp://)?(?:(\[.+\]|[^:/]*):)?([0-9]{1,5})", text, re.IGNORECASE)
    if found is None or int(found[2]) > 65535:
        raise ValueError(f"{flag} must be PORT, tcp://HOST:PORT or ipc://PATH, not {given!r}")
    host = "127.0.0.1" if found[1] in (None, "", "localhost") else found[1]
    return f"tcp://{host}:{found[2]}"


@contextlib.contextmanager
def _explained(flag: str, endpoint: str, socket: Socket) -> Iterator[None]:
    import zmq

    socket.ipv6 = endpoint.startswith("tcp://[")
    try:
        yield
    except zmq.ZMQError as error:
        cause = zmq.strerror(error.errno or 0)
        raise OSError(f"cannot use {endpoint}: {cause}. Give another {flag}") from None


class _Receiver(threading.Thread):
    def __init__(self, socket: Socket, run_path: str, ranks: int | None, max_bytes: int) -> None:
        import zmq

        super().__init__(name="stepring-zeromq")
        self._socket, self._store_arguments = socket, (run_path, ranks, max_bytes)
        self._store: TraceStore | None = TraceStore(*self._store_arguments)
        self._hang_ups = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._hung_up = 0
        self._deadline = float("inf")

    def stop(self) -> None:
        self._deadline = time.monotonic() + _LINGER_S
        self.join()
        self._socket.disable_monitor()
        self._hang_ups.close()

    def run(self) -> None:
        last = False
        while not last:
            stopping = self._deadline != float("inf")
            try:
                store = self._store = self._store or TraceStore(*self._store_arguments)
                idle = self._receive(store, wait=not stopping)
                last = stopping and (idle or time.monotonic() > self._deadline)
                store.save(time.monotonic(), everything=last)
            except (OSError, ValueError) as error:
                warn_once("zeromq: store", f"cannot store trace lines, so some are lost: {error}")
                self._store, last = None, stopping  # its journals must be taken up afresh
                time.sleep(_SAVE_EVERY_S)

    def _receive(self, store: TraceStore, wait: bool) -> bool:
        """For a short while. Returns whether nothing came."""
        while self._hang_ups.poll(0):
            self._hang_ups.recv_multipart()
            self._hung_up += 1
        idle, until = True, time.monotonic() + _SAVE_EVERY_S
        while (left := until - time.monotonic()) > 0 and self._socket.poll(int(left * 1000 * wait)):
            store.add(self._socket.recv(), time.monotonic())
            idle = False
        if idle and self._hung_up > store.ended:  # ZeroMQ does not say why it hangs up
            warn_once(
                "zeromq: hung up",
                "a sender has gone before the end of its trace: it died, or it sent a frame of"
                f" over {MAX_FRAME_BYTES >> 20} MiB, which is refused",
            )
        return idle
