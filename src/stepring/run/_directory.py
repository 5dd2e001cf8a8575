"""Tells a run directory from any other, and finds the one that a user means."""

import os

from stepring.config import resolve_settings
from stepring.run._reader import RunError


def find_run(path: str | os.PathLike[str] | None) -> str:
    if path is None:
        try:
            directory = resolve_settings({}, os.environ).options.dir
        except ValueError as error:
            raise RunError(str(error)) from None
        if (latest := _latest_in(directory)) is None:
            raise RunError(
                f"there is no run in {directory}: give a run directory, or set STEPRING_DIR"
            )
        return latest

    given = os.fspath(path)
    if is_run(given):
        return os.path.abspath(given)
    if not os.path.exists(given):
        problem = "there is no such directory"
    elif not os.path.isdir(given):
        problem = "it is a file"
    elif not os.access(given, os.R_OK | os.X_OK):
        problem = "you may not read it"
    else:
        problem = "it has no journal"
    nearby = _latest_in(given) or os.path.join("stepring-runs", given)
    hint = f"Did you mean {nearby}?" if is_run(nearby) else "Give one such as stepring-runs/NAME."
    raise RunError(f"{given} is not a run directory: {problem}. {hint}")


def is_run(path: str) -> bool:
    return os.path.isdir(os.path.join(path, "journal"))


def _latest_in(directory: str) -> str | None:
    """The run in which a process most recently began."""
    try:
        runs = [entry.path for entry in os.scandir(directory) if is_run(entry.path)]
        return max(runs, key=lambda run: os.stat(f"{run}/journal").st_mtime_ns, default=None)
    except (OSError, ValueError):
        return None
