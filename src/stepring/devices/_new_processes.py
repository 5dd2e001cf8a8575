"""Finds the processes that have started since the last look, without reading all of /proc."""

import os
import re
from collections.abc import Container, Iterable

from stepring.devices._kernel_files import read_start

_IDS = re.compile(rb"\nTgid:\s*(\d+)\n.*?\nPPid:\s*(\d+)\n", re.DOTALL)
_MOST_PROBES = 256  # past this, listing /proc is cheaper


class NewProcesses:
    """The kernel hands out pids in order, and /proc/loadavg ends with the latest."""

    def __init__(self) -> None:
        self._marks = (0, 0)

    def parents(self, known: Container[int], *, everyone: bool) -> dict[int, int]:
        """The parent of each new process that is not `known`, or of old ones too."""
        try:
            latest = int(read_start("/proc/loadavg").split()[-1])
        except (OSError, ValueError, IndexError):
            latest = 0
        # From the look before last, since a pid is taken a moment before its process appears.
        since = self._marks[0]
        self._marks = (self._marks[1] or latest, latest)
        pids: Iterable[int]
        if everyone or not since or not latest:
            pids = _listed()
        elif latest < since:
            pids = (pid for pid in _listed() if not latest < pid <= since)
        elif latest - since > _MOST_PROBES:
            pids = (pid for pid in _listed() if since < pid <= latest)
        else:
            pids = range(since + 1, latest + 1)
        found = ((pid, _parent(pid)) for pid in pids if pid not in known)
        return {pid: parent for pid, parent in found if parent}


def _listed() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _parent(pid: int) -> int | None:
    """None for a thread, whose figures are already in its process's."""
    try:
        ids = _IDS.search(read_start(f"/proc/{pid}/status"))
    except OSError:
        return None
    return int(ids[2]) if ids and int(ids[1]) == pid else None
