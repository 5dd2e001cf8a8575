"""`stepring demo`: launches the two ranks of a job, as a cluster's launcher would."""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable

from stepring.recording._identity import new_run_name
from stepring.recording._options import resolve_settings
from stepring.recording._places import make_run_directory


def run_demo(say: Callable[[str], None]) -> str:
    """Run the job, and return its run directory."""
    name = new_run_name("demo")
    directory = resolve_settings({}, os.environ).options.dir
    path = make_run_directory(os.path.join(directory, name))
    say(f"Training a small network on two ranks, recorded in {os.path.relpath(path)}")
    with tempfile.TemporaryDirectory() as scratch:
        codes = _launch(path, os.path.join(scratch, "checkpoint.npz"))
    if any(codes):
        raise ChildProcessError(f"the demo's ranks exited with {codes}")
    return path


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
