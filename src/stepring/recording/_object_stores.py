"""Tells when a directory is on a mounted bucket, which cannot hold a journal that grows."""

import contextlib
import os

# As the mount table has them: Mountpoint and BlobFuse2 as the source, the rest as fuse.<name>.
_CLIENTS = ("mountpoint-s3", "blobfuse2", "gcsfuse", "s3fs", "goofys", "rclone")


def object_store_trouble(directory: str) -> str | None:
    """What to tell the user if `directory`, which exists, is on one."""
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
