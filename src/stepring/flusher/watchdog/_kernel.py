"""What the kernel says of a rank that records nothing, and how to end it."""

import contextlib
import os
import re
import signal
import stat
from collections import defaultdict
from typing import NamedTuple

from stepring._ids import process_fingerprint, read_proc
from stepring.run import Process

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")


class Vitals(NamedTuple):
    """Of a rank and its descendants. The numbers are running totals."""

    held: bool  # one of them is stopped, or traced
    in_storage: bool  # one of them waits for a disk or a file server
    own_bytes: int  # that the rank's main thread read or wrote
    bytes: int
    page_faults: int
    children_cpu_s: float


class ProcessTable:
    """All that /proc lists, at one moment."""

    def __init__(self) -> None:
        self._stats: dict[int, list[str]] = {}
        self._children: dict[int, list[int]] = defaultdict(list)
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            if from_third := read_proc(f"/proc/{pid}/stat").rpartition(")")[2].split():
                self._stats[pid] = ["", "", "", *from_third]  # numbered as in proc(5)
                self._children[int(from_third[1])].append(pid)

    def vitals(self, process: Process) -> Vitals | None:
        """None if it is not to be seen from here."""
        if (pid := pid_of(process)) is None or pid not in self._stats:
            return None
        family = [pid]
        for each in family:  # a helper may be a rank's grandchild
            family += [c for c in self._children[each] if c != os.getpid() and c not in family]
        stats = [self._stats[each] for each in family]
        traced = (_field(f"/proc/{each}/status", "TracerPid") for each in family)
        ticks = sum(int(each[n]) for each in stats for n in (14, 15, 16, 17))
        return Vitals(
            held=any(each[3] in "Tt" for each in stats) or any(traced),
            in_storage=any(each[3] == "D" for each in stats),
            own_bytes=_field(f"/proc/{pid}/task/{pid}/io", "[rw]char"),
            bytes=sum(_field(f"/proc/{each}/io", "[rw]char") for each in family),
            page_faults=sum(int(each[n]) for each in stats for n in (10, 11, 12, 13)),
            children_cpu_s=(ticks - int(stats[0][14]) - int(stats[0][15])) / _TICKS_A_SECOND,
        )


def _field(path: str, name: str) -> int:
    return sum(map(int, re.findall(rf"^{name}:\s*(\d+)$", read_proc(path), re.MULTILINE)))


def pid_of(process: Process) -> int | None:
    """Only if that id, in this PID namespace, is still the process that was recorded."""
    about = process.facts["about"]
    pid = int(about["process.pid"])
    return pid if process_fingerprint(pid) == about.get("stepring.os_process") else None


def kill(process: Process) -> None:
    """SIGKILL needs no GIL, cannot be handled, and is a failure to every launcher."""
    pid = int(process.facts["about"]["process.pid"])
    try:
        # Opened before the check, so that the signal cannot go to a later owner of the id.
        handle = os.pidfd_open(pid)
    except (AttributeError, OSError):  # it is gone, or this Python or kernel has no pidfd
        handle = None
    try:
        with contextlib.suppress(ProcessLookupError):
            if pid_of(process) is None:
                return
            if handle is None:
                os.kill(pid, signal.SIGKILL)
            else:
                signal.pidfd_send_signal(handle, signal.SIGKILL)
    finally:
        if handle is not None:
            os.close(handle)


def say(process: Process, message: str) -> None:
    """On its standard error, since a helper has none, if that can take a line from outside."""
    if (pid := pid_of(process)) is None:
        return
    with contextlib.suppress(OSError):
        path = f"/proc/{pid}/fd/2"
        flags = re.search(r"^flags:\s*([0-7]+)", read_proc(f"/proc/{pid}/fdinfo/2"), re.MULTILINE)
        # Any other file would be written over from the process's own offset.
        if stat.S_ISREG(os.stat(path).st_mode) and not (flags and int(flags[1], 8) & os.O_APPEND):
            return
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            os.write(descriptor, f"stepring: {message}\n".encode(errors="replace"))
        finally:
            os.close(descriptor)
