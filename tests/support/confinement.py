"""Real limits for a job: a cgroup under this process's own, and a small file system."""

import contextlib
import os
import shutil
import subprocess
import time
from pathlib import Path

from stepring.devices._cgroups import Hierarchies

_FILES = {  # of version 2, and of version 1
    "memory": ("memory.max", "memory.limit_in_bytes"),
    "cpu": ("cpu.max", "cpu.cfs_quota_us"),
}


class UnavailableError(Exception):
    """This machine does not allow it, for the reason given."""


@contextlib.contextmanager
def cgroup(controller, limit):
    """Gives a command's prefix. `limit` is in bytes, or in microseconds of each 100 ms."""
    lineage = getattr(Hierarchies("/proc").place_of(os.getpid()), controller)
    try:
        group = Path(lineage[0], f"stepring-test-{os.urandom(4).hex()}")
        group.mkdir()
    except (IndexError, OSError) as error:
        raise UnavailableError(f"no {controller} cgroup can be made: {error}") from None
    try:
        if not (files := [group / each for each in _FILES[controller] if (group / each).exists()]):
            raise UnavailableError(f"the {controller} controller is not delegated")
        files[0].write_text(str(limit))
        if controller == "memory" and len(Path("/proc/swaps").read_text().splitlines()) > 1:
            raise UnavailableError("a job would swap, and not be killed")
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        deadline = time.monotonic() + 30
        while (group / "cgroup.procs").read_text() and time.monotonic() < deadline:
            time.sleep(0.02)  # for the job's helper to end
        group.rmdir()


def small_disk(folder, megabytes):
    """A command's prefix. The tmpfs at `folder` is that command's alone, and goes with it."""
    os.makedirs(folder, exist_ok=True)
    mount = f'mount -t tmpfs -o size={megabytes}m tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(folder)]
    if not shutil.which("unshare"):
        raise UnavailableError("there is no unshare")
    if (trial := subprocess.run([*prefix, "true"], capture_output=True, text=True)).returncode:
        raise UnavailableError(f"no tmpfs can be mounted: {trial.stderr.strip()}")
    return prefix
