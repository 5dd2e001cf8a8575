"""The room on the file systems that a rank writes to. Asking a remote one may block."""

import os
import time
from collections.abc import Callable

from stepring.devices._kernel_files import read_text
from stepring.devices._source import Rank, Reading, Source, rank_device
from stepring.model import checkpoint_note_path

_REPEAT_S = 10.0
_NOTABLE = 0.01  # of what was free
_MOURNED_S = 5.0


class Disks(Source):
    outlives_ranks = True

    def __init__(self, ranks: Callable[[], list[Rank]], run_path: str) -> None:
        self._ranks = ranks
        self._run_path = run_path
        self._folders: dict[int, tuple[float, str]] = {}  # when a rank was last seen, and its own
        self._given: dict[int, tuple[float, dict[str, float]]] = {}

    def read(self) -> list[Reading]:
        now = time.monotonic()
        for rank in self._ranks():
            try:
                self._folders[rank.rank] = now, os.readlink(f"/proc/{rank.pid}/cwd")
            except PermissionError:
                self._folders[rank.rank] = now, ""
            except OSError:  # it has ended
                continue
        shared = {"run": self._run_path, "shm": "/dev/shm"}
        shared["checkpoint"] = _nearest(read_text(checkpoint_note_path(self._run_path)))
        folders = {*shared.values(), *(own for _, own in self._folders.values())}
        free = {folder: room for folder in folders if (room := _free_gb(folder)) is not None}
        readings = []
        for number, (seen, own) in list(self._folders.items()):
            roles = (shared | {"cwd": own}).items()
            values = {f"rank_disk_free_{role}": free[each] for role, each in roles if each in free}
            then, before = self._given.get(number, (0.0, {}))
            if now - then >= _REPEAT_S or _differ(before, values):
                self._given[number] = now, values
                readings.append(Reading(rank_device(number), values))
            if now - seen > _MOURNED_S:
                del self._folders[number]
        return readings


def _nearest(folder: str) -> str:
    """An old checkpoint's directory may have been removed."""
    while not os.path.isdir(folder) and folder != (parent := os.path.dirname(folder)):
        folder = parent
    return folder


def _free_gb(folder: str) -> float | None:
    try:
        status = os.statvfs(folder)
    except (OSError, ValueError):
        return None
    if not status.f_blocks or status.f_flag & os.ST_RDONLY:  # it has no size, or is always full
        return None
    no_inodes = status.f_files and not status.f_favail
    return 0 if no_inodes else status.f_bavail * status.f_frsize / 1e9


def _differ(before: dict[str, float], now: dict[str, float]) -> bool:
    return before.keys() != now.keys() or any(
        abs(now[name] - free) > _NOTABLE * free for name, free in before.items()
    )
