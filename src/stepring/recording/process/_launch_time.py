"""When start-up began, for a process that `stepring run` started."""

import os
import sys

from stepring._ids import clock_attributes
from stepring.config import LAUNCHED_VARIABLE, Identity, launcher_rank, multiprocessing_parent

_LONGEST_LAUNCH_NS = 120_000_000_000  # a parent that is older than this does more than launch


def start_up_began_ns(identity: Identity) -> int:
    """By the monotonic clock, or 0 for now. Only a process's first recorder has a start-up."""
    began_ns: int = vars(sys).pop("_stepring_began_ns", 0)  # see sitecustomize.py
    if not began_ns or identity.child or "ipykernel" in sys.modules or hasattr(sys, "ps1"):
        return 0
    try:
        clock, launcher, launched = os.environ[LAUNCHED_VARIABLE].split()
        if (
            (identity.rank == 0 or os.environ.get("LOCAL_RANK") == "0")  # one for each node
            and clock == clock_attributes()["stepring.clock"]
            and 0 < began_ns - int(launched) < _LONGEST_LAUNCH_NS
            and _was_launched(int(launcher))
            and _is_first(identity, int(launched), began_ns)
        ):
            return int(launched)
    except (KeyError, ValueError, OSError):
        pass
    return began_ns


def _was_launched(launcher: int) -> bool:
    """Whether it is the command itself, or a rank that the command started."""
    as_rank = launcher_rank(os.environ) is not None or multiprocessing_parent() is not None
    return as_rank or os.getppid() == launcher


def _is_first(identity: Identity, launched_ns: int, began_ns: int) -> bool:
    """Whether no training of this launch came before this process."""
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    if restarts != "0" or identity.run != os.environ.get("STEPRING_RUN"):
        return False
    offset_ns = int(clock_attributes()["stepring.clock_offset_ns"])
    if not os.path.isdir(journal := os.path.join(identity.path, "journal")):
        return True
    with os.scandir(journal) as streams:
        return not any(
            launched_ns < each.stat().st_mtime_ns - offset_ns < began_ns for each in streams
        )
