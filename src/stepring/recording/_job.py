"""What a process can tell of its job from the environment, as resource attributes."""

import os
from collections.abc import Mapping

from stepring.recording._identity import SIZE_VARIABLES

_DRIVERS = {"nvidia": "/dev/nvidiactl", "amd": "/dev/kfd"}


def describe_job(environ: Mapping[str, str]) -> dict[str, str]:
    about = {}
    sizes = (environ.get(name, "").strip() for name in SIZE_VARIABLES)
    if size := next((each for each in sizes if each.isascii() and each.isdigit()), ""):
        about["stepring.world_size"] = size[:10]
    if environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        for platform, device in _DRIVERS.items():
            if os.path.exists(device):
                about.setdefault("stepring.accelerator", platform)
    return about
