"""A trainer's end of the process that makes its reports, which is cli/_reporter.py."""

import json
import select
import socket
import subprocess
from typing import NamedTuple

from stepring.recording.process import python_command

_LONGEST_ANSWER = 1 << 17
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"), "1")


class Figures(NamedTuple):
    numbers: dict[str, float]
    verdict: str | None  # None if it says the same things as the last
    final: bool
    cost_s: float  # of making them
    error: str | None  # why there are none


class Reporter:
    """No call waits unless it is told to. Each raises OSError if the process is gone."""

    def __init__(self, run_path: str, stream: str, rules: str | None) -> None:
        command = python_command("stepring.cli._reporter", run_path, stream, rules or "")
        if command is None:
            raise OSError("this program has no Python interpreter to start")
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        with theirs:  # it ends when our end is closed, and Ctrl-C is not for it
            self._process = subprocess.Popen(
                command[0],
                env=command[1] | _ONE_THREAD,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def ask(self, *, final: bool = False, error: str | None = None) -> None:
        self._socket.send(json.dumps([final, error]).encode(), socket.MSG_NOSIGNAL)

    def answer(self, timeout: float = 0) -> Figures | None:
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        if not poll.poll(max(timeout, 0) * 1000):
            return None
        if not (data := self._socket.recv(_LONGEST_ANSWER)):
            raise OSError("the process that makes them has ended")
        return Figures(**json.loads(data))

    def close(self) -> None:
        self._socket.close()
        self._process.kill()  # it only reads
        try:
            self._process.wait(1)
        except subprocess.TimeoutExpired:  # on a file system that hangs
            return
