"""Keeps the failure of a command whose ranks all ended their records normally."""

import contextlib
import os
from collections.abc import Iterable

from stepring.run._processes import Process

_FOLDER = "failed"  # with an empty file for each stream


def note_failed_command(run_path: str, streams: Iterable[str]) -> None:
    os.makedirs(os.path.join(run_path, _FOLDER), exist_ok=True)
    for stream in streams:
        open(os.path.join(run_path, _FOLDER, stream), "wb").close()


def mark_failed_commands(run_path: str, processes: Iterable[Process]) -> None:
    with contextlib.suppress(OSError):
        streams = set(os.listdir(os.path.join(run_path, _FOLDER)))
        for process in processes:
            process.command_failed = process.stream in streams
