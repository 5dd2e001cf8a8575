"""`stepring demo`: launches the two ranks of a job, as a cluster's launcher would."""

import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console

from stepring.cli._demo_job import KILL_AT, SLOW_FROM
from stepring.cli._reports import print_report
from stepring.config import make_run_directory, new_run_name, resolve_settings


def run_demo() -> None:
    """Run the job, and print its report."""
    say = functools.partial(Console(highlight=False, markup=False).print, style="dim")
    name = new_run_name("demo")
    directory = resolve_settings({}, os.environ).options.dir
    path = make_run_directory(os.path.join(directory, name))
    say(f"Training a small network on two ranks, into {os.path.relpath(path)}")
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = os.path.join(scratch, "checkpoint.npz")
        say(f"Rank 1's loader slows down at step {SLOW_FROM}, and it is killed at step {KILL_AT}.")
        _expect(_launch(path, checkpoint), [1, -signal.SIGKILL])
        say("Resuming from the last checkpoint.")
        _expect(_launch(path, checkpoint), [0, 0])
    say()
    print_report(Path(path))


def _expect(codes: list[int], expected: list[int]) -> None:
    if codes != expected:
        raise ChildProcessError(f"the demo's ranks exited with {codes}, and not {expected}")


def _launch(path: str, checkpoint: str) -> list[int]:
    ranks = []
    for rank, wire in enumerate(socket.socketpair()):
        environment = {
            **os.environ,
            "STEPRING_DIR": os.path.dirname(path),
            "STEPRING_RUN": os.path.basename(path),
            "STEPRING_RANK": str(rank),
            "OPENBLAS_NUM_THREADS": "1",
        }
        arguments = [str(rank), str(wire.fileno()), checkpoint]
        command = [sys.executable, "-P", "-m", "stepring.cli._demo_job", *arguments]
        with wire:
            ranks.append(subprocess.Popen(command, env=environment, pass_fds=[wire.fileno()]))
    return [process.wait() for process in ranks]
