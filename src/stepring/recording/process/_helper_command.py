"""How a trainer starts the helper process."""

import contextlib
import json
import os
import select
import sys
import time

from stepring.config import FLUSHER_VARIABLE, FlusherConfig, absolute

_LAUNCHER_ADOPTS = "_STEPRING_LAUNCHER_ADOPTS"  # see csrc/ring/helper.h
_WCLONE = -0x80000000  # has a wait see only children that have no exit signal
_RETIREMENT_S = 0.75

_BOOT = """import os, sys
sys.path += [p for p in os.environ["_STEPRING_PATH"].split(":") if p not in sys.path]
from {} import main
main()"""


def python_command(module: str, *arguments: str) -> tuple[list[str], dict[str, str]] | None:
    """The arguments and environment that run `module`'s `main`, or None with no interpreter."""
    name = os.path.basename(sys.executable or "")
    # In a frozen or embedding program, sys.executable would start the training over again.
    if getattr(sys, "frozen", False) or "python" not in name.lower():
        return None
    return [sys.executable, "-P", "-c", _BOOT.format(module), *arguments], {
        **os.environ,
        "_STEPRING_PATH": ":".join(absolute(p) for p in sys.path if isinstance(p, str)),
        "STEPRING_DISABLED": "true",  # for start-up hooks that instrument every interpreter
    }


def helper_command(config: FlusherConfig) -> tuple[list[bytes], list[bytes]] | None:
    command = python_command("stepring.flusher._helper", "stepring-flusher", config.run_path)
    if command is None:
        return None
    arguments, environment = command
    environment[FLUSHER_VARIABLE] = json.dumps(config)
    environment[_LAUNCHER_ADOPTS] = "1" if _launcher_adopts() else "0"
    return (
        [os.fsencode(argument) for argument in arguments],
        [os.fsencode(f"{key}={value}") for key, value in environment.items()],
    )


def _launcher_adopts() -> bool:
    """Whether PID 1 is a Python launcher, which unlike an init may not expect others' children."""
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun waits for its ranks by their ids
        return False
    try:
        return os.path.samefile("/proc/1/exe", "/proc/self/exe")
    except OSError:
        return False


def outlast_helper() -> None:
    """At exit, give a helper that such a launcher would adopt a moment to end first."""
    deadline = time.monotonic() + _RETIREMENT_S
    with contextlib.suppress(OSError):  # raised once there is no such child
        while _launcher_adopts() and time.monotonic() < deadline:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT | _WCLONE)
            select.select([], [], [], 0.005)
