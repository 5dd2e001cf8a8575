"""Chooses where a run directory and a ring go, falling back so that training can always start."""

import contextlib
import errno
import os
from collections.abc import Iterator

from stepring._warn import warn_once

# As the mount table has them: Mountpoint and BlobFuse2 as the source, the rest as fuse.<name>.
_CLIENTS = ("mountpoint-s3", "blobfuse2", "gcsfuse", "s3fs", "goofys", "rclone")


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


def object_store_trouble(directory: str) -> str | None:
    """What to tell the user if `directory`, which exists, is on a mounted bucket."""
    client = _client(directory)
    return client and (
        f"{directory} is on an object store ({client}), which may hide a file until it is closed"
        " and refuse to append to it, so events may be seen late or lost. Set STEPRING_DIR to a"
        " local disk or a shared file system, and copy the run to the bucket afterwards."
    )


def _client(directory: str) -> str | None:
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", encoding="latin-1") as table:
        device = os.stat(directory).st_dev
        number = f"{os.major(device)}:{os.minor(device)}"
        for line in table:
            mount, _, system = line.partition(" - ")
            if mount.split(" ")[2:3] == [number]:
                names = [name.removeprefix("fuse.") for name in system.split(" ")[:2]]
                return next((name for name in names if name in _CLIENTS), None)
    return None
