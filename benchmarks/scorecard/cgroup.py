"""A child of this process's own cgroup, with a CPU quota. It takes root, or a delegated group."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PERIOD_US = 100_000


class CpuGroup(NamedTuple):
    path: Path

    def join(self) -> None:
        (self.path / "cgroup.procs").write_text(str(os.getpid()))

    def limit(self, cores: float) -> None:
        quota_us = round(cores * _PERIOD_US)
        if (unified := self.path / "cpu.max").exists():
            unified.write_text(f"{quota_us} {_PERIOD_US}")
        else:
            (self.path / "cpu.cfs_quota_us").write_text(str(quota_us))


@contextlib.contextmanager
def cpu_group(name: str) -> Iterator[CpuGroup | None]:
    """None if the machine allows none. It begins with a quota of all the cores."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = {kind: line.split(":", 2)[2] for line in lines for kind in line.split(":")[1].split(",")}
    root = "/sys/fs/cgroup/cpu" + own["cpu"] if "cpu" in own else "/sys/fs/cgroup" + own.get("", "")
    group = CpuGroup(Path(root, f"stepring-{os.getpid()}-{name}"))
    try:
        group.path.mkdir()
    except OSError:
        yield None
        return
    try:
        usable = any((group.path / each).exists() for each in ("cpu.max", "cpu.cfs_quota_us"))
        if usable:
            group.limit(len(os.sched_getaffinity(0)))
        yield group if usable else None
    finally:
        deadline = time.monotonic() + 60  # a flusher outlives its ranks for a moment
        while (group.path / "cgroup.procs").read_text() and time.monotonic() < deadline:
            time.sleep(0.05)
        group.path.rmdir()
