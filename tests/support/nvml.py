"""GPUs for the real NVML bindings to find, through a stand-in for the driver's library.

gpus = StandInGpus(tmp_path, count=2)
job = start_script(source, env=gpus.env)
gpus.set(1, temperature=91, reasons=THERMAL_SLOWDOWN, thermal_ns=Rising(1e9))
gpus.set(0, everything=Error(GPU_IS_LOST))
"""

import os
import time
from pathlib import Path
from typing import NamedTuple

from support.processes import require_program, run_command

NOT_SUPPORTED, NO_PERMISSION, TIMEOUT, FUNCTION_NOT_FOUND, GPU_IS_LOST = 3, 4, 10, 13, 15
IDLE, POWER_CAP, THERMAL_SLOWDOWN = 0x01, 0x04, 0x20


class Error(NamedTuple):
    code: int


class Rising(NamedTuple):
    """A counter that goes on from where it is."""

    per_second: float


HEALTHY = {
    "milliwatts": 300_000,
    "millijoules": Rising(300_000),
    "memory_bytes": 40e9,
    "busy": 97,
    "memory_busy": 41,
    "encoder": 1,
    "decoder": 2,
    "jpg": 3,
    "temperature": 60,
    "sm_clock": 1980,
    "reasons": 0,
    "power_ns": 0,
    "thermal_ns": 0,
    "gpm": 1,
    "gpm_sm": 83.5,
    "process_sm": 30,
    "pcie_replays": 0,
    **{f"field_{nvlink_errors}": 0 for nvlink_errors in (38, 45, 52, 59)},
}


def uuid_of(index):
    return f"GPU-{index:08x}-5a5a-5a5a-5a5a-5a5a5a5a5a5a"


def build_library(source, path, *more):
    compiler = require_program("cc")
    run_command([compiler, "-shared", "-fPIC", "-o", path, Path(__file__).with_name(source), *more])
    return path


class StandInGpus:
    def __init__(self, directory, count=2):
        directory = Path(directory, "nvml")
        directory.mkdir()
        self.library = build_library("nvml.c", directory / "libnvidia-ml.so.1")
        self._path = directory / "state"
        search = filter(None, (str(directory), os.environ.get("LD_LIBRARY_PATH")))
        self.env = {"LD_LIBRARY_PATH": ":".join(search), "NVML_STAND_IN": str(self._path)}
        self.reset(count)

    def reset(self, count):
        self._state = {}
        self.set(-1, count=count)
        for index in range(count):
            self.set(index, handle=index + 1, **HEALTHY)

    def set(self, index, **fields):
        """Each field is a number in NVML's unit, `Rising` or `Error`."""
        now = time.time()
        for key, to in fields.items():
            _, value, rate, since = self._state.get((index, key), (0, 0, 0, now))
            if isinstance(to, Error):
                self._state[index, key] = (to.code, value, rate, since)
            elif isinstance(to, Rising):
                self._state[index, key] = (0, value + rate * (now - since), to.per_second, now)
            else:
                self._state[index, key] = (0, to, 0, now)
        lines = (" ".join(map(str, (*key, *row))) for key, row in self._state.items())
        draft = self._path.with_suffix(".new")
        draft.write_text("\n".join(lines))
        draft.replace(self._path)
