"""Real limits for a job: a cgroup under this process's own, and a small file system."""

import contextlib
import os
import shutil
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from stepring.devices._cgroups import Hierarchies

_PERIOD_US = 100_000  # of a new group
_FILES = {  # of version 2, and of version 1
    "memory": ("memory.max", "memory.limit_in_bytes"),
    "cpu": ("cpu.max", "cpu.cfs_quota_us"),
}


class UnavailableError(Exception):
    """This machine does not allow it, for the reason given."""


class Cgroup(NamedTuple):
    limit_file: Path

    @property
    def members(self):
        return self.limit_file.with_name("cgroup.procs")

    @property
    def prefix(self):
        """For a command that is to run in it."""
        return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(self.members)]

    def join(self):
        self.members.write_text(str(os.getpid()))

    def limit(self, amount):
        """In bytes, or in cores."""
        scale = _PERIOD_US if self.limit_file.name in _FILES["cpu"] else 1
        self.limit_file.write_text(str(round(amount * scale)))


@contextlib.contextmanager
def cgroup(controller, limit):
    """It takes root, or a delegated group."""
    lineage = getattr(Hierarchies("/proc").place_of(os.getpid()), controller)
    try:
        group = Path(lineage[0], f"stepring-test-{os.urandom(4).hex()}")
        group.mkdir()
    except (IndexError, OSError) as error:
        raise UnavailableError(f"no {controller} cgroup can be made: {error}") from None
    try:
        if not (files := [group / each for each in _FILES[controller] if (group / each).exists()]):
            raise UnavailableError(f"the {controller} controller is not delegated")
        (made := Cgroup(files[0])).limit(limit)
        if controller == "memory" and len(Path("/proc/swaps").read_text().splitlines()) > 1:
            raise UnavailableError("a job would swap, and not be killed")
        yield made
    finally:
        deadline = time.monotonic() + 60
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
