"""How a trainer starts the helper process."""

import json
import os
import sys
from typing import TypedDict

from stepring.recording._destinations import Destination
from stepring.recording._metrics_plan import MetricsPlan, SamplingPlan
from stepring.recording._places import absolute

# Not an argument, since it holds the export's headers and anyone can list a process's arguments.
ASSIGNMENT_VARIABLE = "_STEPRING_FLUSHER"
CLAIM_DESCRIPTOR = 3

# It lets go of the trainer's files, and forks so as to be nobody's child, before anything slow.
_BOOT = f"""import os, sys
os.closerange({CLAIM_DESCRIPTOR + 1}, min(os.sysconf("SC_OPEN_MAX"), 1 << 20))
os.fork() and os._exit(0)
sys.path += [p for p in os.environ["_STEPRING_PATH"].split(":") if p not in sys.path]
from stepring.flusher._helper import main
main()"""


class Assignment(TypedDict):
    """What the host of a flusher is to do."""

    directory: str
    key: str
    run_path: str
    destinations: dict[str, Destination]
    metrics: MetricsPlan | None
    sampling: SamplingPlan | None  # only a helper samples: a trainer must load no GPU library
    linger: float  # how long to keep trying to export once the writers are gone


def helper_command(assignment: Assignment) -> tuple[list[bytes], list[bytes]] | None:
    """The helper's arguments and environment, or None if there is no interpreter to run it."""
    name = os.path.basename(sys.executable or "")
    # In a frozen or embedding program, sys.executable would start the training over again.
    if getattr(sys, "frozen", False) or "python" not in name.lower():
        return None
    environment = {
        **os.environ,
        ASSIGNMENT_VARIABLE: json.dumps(assignment),
        "_STEPRING_PATH": ":".join(absolute(p) for p in sys.path if isinstance(p, str)),
        "STEPRING_DISABLED": "true",  # for start-up hooks that instrument every interpreter
    }
    arguments = [sys.executable, "-P", "-c", _BOOT, "stepring-flusher", assignment["run_path"]]
    return (
        [os.fsencode(argument) for argument in arguments],
        [os.fsencode(f"{key}={value}") for key, value in environment.items()],
    )
