"""What a process can tell of its job from the environment, as resource attributes."""

import os
import re
from collections.abc import Iterable, Mapping

from stepring.recording._identity import SIZE_VARIABLES, namespace

_DRIVERS = {"nvidia": "/dev/nvidiactl", "amd": "/dev/kfd"}
_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")
_MAX_DEVICES_BYTES = 3000  # 64 UUIDs fit


def describe_job(environ: Mapping[str, str]) -> dict[str, str]:
    about = {
        "stepring.world_size": _number(environ, SIZE_VARIABLES),
        "stepring.local_rank": _number(environ, _LOCAL_RANK_VARIABLES),
        "stepring.visible_devices": _visible_devices(environ),
        "stepring.accelerator": _accelerator(environ),
        "stepring.pid_namespace": namespace("pid") or None,
    }
    return {key: value for key, value in about.items() if value is not None}


def _number(environ: Mapping[str, str], names: Iterable[str]) -> str | None:
    values = (environ.get(name, "").strip() for name in names)
    return next((each for each in values if re.fullmatch(r"[0-9]{1,10}", each)), None)


def _printable(text: str) -> str:
    """A variable can hold bytes that are no UTF-8, which a ring would refuse."""
    return re.sub(r"[^ -~]", "?", text.strip())


def _visible_devices(environ: Mapping[str, str]) -> str | None:
    """Empty is not unset: it hides every device."""
    listed = next((environ[name] for name in _DEVICE_VARIABLES if name in environ), None)
    if listed is None:
        return None
    if len(listed) > _MAX_DEVICES_BYTES:  # half an entry could name another device
        listed = listed[:_MAX_DEVICES_BYTES].rpartition(",")[0]
    return _printable(listed)


def _accelerator(environ: Mapping[str, str]) -> str | None:
    if environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    return next((name for name, device in _DRIVERS.items() if os.path.exists(device)), None)
