"""Chooses where a run directory and a ring go, falling back so that training can always start."""

import errno
import os
from collections.abc import Iterator

from stepring.recording._warn import warn_once


def absolute(path: str) -> str:
    """`os.path.abspath`, but under a deleted working directory, a path that cannot be made."""
    try:
        return os.path.abspath(path)
    except OSError:
        return os.path.join("/proc/self/cwd", path)


def _temporary_directory() -> str:
    import tempfile

    return tempfile.gettempdir()


def _prepare(run_path: str) -> None:
    journal = os.path.join(run_path, "journal")
    os.makedirs(journal, exist_ok=True)
    if not os.access(journal, os.W_OK | os.X_OK, effective_ids=True):
        raise PermissionError(errno.EACCES, "it is read-only")


def make_run_directory(path: str) -> str:
    """Make the run directory `path` or, failing that, one of the same name elsewhere."""
    try:
        _prepare(path)
    except OSError as error:
        reason = error.strerror
    else:
        return path

    base = os.path.join(_temporary_directory(), f"stepring-runs-{os.geteuid()}")
    os.makedirs(base, mode=0o700, exist_ok=True)
    if os.lstat(base).st_uid != os.geteuid():
        raise PermissionError(f"cannot write to {path} ({reason}), and {base} is another user's")
    fallback = os.path.join(base, os.path.basename(path))
    _prepare(fallback)
    warn_once(
        "run directory",
        f"cannot write to {path} ({reason}), so this run is recorded in {fallback}."
        " Set STEPRING_DIR to a writable directory.",
    )
    return fallback


def ring_directories(preferred: str) -> Iterator[str]:
    """Where to try making a ring, best first. A mapped file on disk works too, a little slower."""
    yield preferred
    if (temporary := _temporary_directory()) != preferred:
        yield temporary


def require_room(directory: str, ring_bytes: int) -> None:
    """Data loaders pass batches through shared memory, so a ring never takes the last of it."""
    space = os.statvfs(directory)
    if space.f_blocks and space.f_bavail * space.f_frsize < 2 * ring_bytes:
        raise OSError(errno.ENOSPC, "too little space is left")
