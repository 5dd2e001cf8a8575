"""The POSIX calls in DFTracer's traces, of ranks and of their loader workers."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stepring import _core
from stepring.run import Process
from stepring.steps._table import Records

READ, WRITE, METADATA = range(3)

_NAMES = {
    READ: "read pread readv preadv",
    WRITE: "write pwrite writev pwritev",
    METADATA: "open openat creat close lseek stat lstat fstat fstatat statx __xstat __lxstat"
    " __fxstat __fxstatat access faccessat opendir readdir closedir readlink readlinkat mkdir"
    " rmdir unlink remove rename link symlink chmod chown utime truncate ftruncate fcntl",
}
_KINDS = {
    name + bits: kind
    for kind, names in _NAMES.items()
    for name in names.split()
    for bits in ("", "64")
}
_ROW = np.dtype(  # of csrc/steps/file_calls.h
    [(name, "i8") for name in ("start_ns", "duration_ns", "result")]
    + [("thread", "u4"), ("kind", "u2"), ("during", "u2")]
)


class ProcessCalls(NamedTuple):
    process: Process
    rows: Records
    present_ns: int  # for how much of the stretch there is a record of it


class FileCalls:
    """Follows a run's processes. Stretches must be asked for in order, and may be repeated."""

    def __init__(self, run_path: str) -> None:
        self._path = run_path
        self._traced: list[Process] = []
        self._readers: dict[str, _core.FileCalls] = {}

    def follow(self, processes: Iterable[Process]) -> None:
        self._traced = [
            each
            for each in processes
            if (each.received or ".imported" in each.facts["about"])
            and not _KINDS.keys().isdisjoint(each.facts["spans"])
        ]

    def between(self, start_ns: int, end_ns: int) -> Iterator[ProcessCalls]:
        for process in self._traced:
            present_ns = min(process.last_ns, end_ns) - max(process.first_ns, start_ns)
            if present_ns <= 0:
                self._readers.pop(process.stream, None)  # there are new workers at each epoch
                continue
            if process.stream not in self._readers:
                self._readers[process.stream] = _core.FileCalls(self._path, process.stream, _KINDS)
            own = start_ns - process.shift_ns, end_ns - process.shift_ns
            rows = np.frombuffer(self._readers[process.stream].between(*own), _ROW)
            yield ProcessCalls(process, rows, present_ns)
