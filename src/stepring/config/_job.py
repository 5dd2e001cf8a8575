"""What a process can tell of its job, as resource attributes."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from itertools import takewhile

from stepring._ids import namespace, process_fingerprint
from stepring.config._identity import SIZE_VARIABLES, distributed_size, multiprocessing_parent

_DRIVERS = {"nvidia": "/dev/nvidiactl", "amd": "/dev/kfd"}
_LOCAL_RANK_VARIABLES = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "JSM_NAMESPACE_LOCAL_RANK",
    "SLURM_LOCALID",
)
_MAX_DEVICES_BYTES = 3000  # 64 UUIDs fit
_MAX_NAME_BYTES = 128

_SLURM = {
    "slurm.cluster": "SLURM_CLUSTER_NAME",
    "slurm.job.id": "SLURM_JOB_ID",
    "slurm.array.job.id": "SLURM_ARRAY_JOB_ID",
    "slurm.array.task.id": "SLURM_ARRAY_TASK_ID",
    "slurm.partition": "SLURM_JOB_PARTITION",
    "slurm.node": "SLURMD_NODENAME",
    # Metrics leave out keys that begin like these, which would start new series at a requeue.
    "stepring.slurm.step.id": "SLURM_STEP_ID",
    "stepring.slurm.restart_count": "SLURM_RESTART_COUNT",
}

_placement: ContextVar[Mapping[str, str]] = ContextVar("stepring_placement")


@contextlib.contextmanager
def placed(
    *, local_rank: int | None = None, world_size: int | None = None, device: int | None = None
) -> Iterator[None]:
    """A recorder that opens inside this takes a framework's word over the environment's.

    `device` is an index among the visible devices. A recorder that is already open is unchanged.
    """
    told = {"local_rank": local_rank, "world_size": world_size, "device": device}
    known = {f"stepring.{key}": str(value) for key, value in told.items() if value is not None}
    token = _placement.set({**_placement.get({}), **known})
    try:
        yield
    finally:
        _placement.reset(token)


def describe_job(environ: Mapping[str, str]) -> dict[str, str]:
    misleading = _misleading_variables(environ)
    environ = {name: value for name, value in environ.items() if name not in misleading}
    size = distributed_size()
    accelerator = _accelerator(environ)
    devices = _visible_devices(environ, accelerator)
    about = {
        "stepring.world_size": str(size) if size else _number(environ, SIZE_VARIABLES),
        "stepring.local_rank": _number(environ, _LOCAL_RANK_VARIABLES),
        "stepring.visible_devices": devices,
        "stepring.accelerator": accelerator,
        "stepring.pid_namespace": namespace("pid") or None,
        "stepring.os_process": process_fingerprint(os.getpid()),  # which an exec keeps
        **_placement.get({}),
    }
    if _has_own_gpu_numbers(environ) and not (devices or "").startswith(("GPU-", "MIG-")):
        about["stepring.device"] = "unknown"
    return {key: value for key, value in about.items() if value is not None} | _slurm(environ)


def _misleading_variables(environ: Mapping[str, str]) -> set[str]:
    """Those of Slurm's that this process has inherited, and that are not true of it."""
    names = set()
    tasks = environ.get("SLURM_STEP_NUM_TASKS")
    if environ.get("SLURM_NTASKS", tasks) != tasks:  # a batch job that was submitted from a step
        names |= {"SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"}
    if "SLURM_PTY_PORT" in environ:  # of the shells of `srun --pty`, only one runs anything
        names.add("SLURM_STEP_NUM_TASKS")
    if multiprocessing_parent() is not None:  # the task may have spawned several ranks
        names |= {"SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"}
    return names


def _slurm(environ: Mapping[str, str]) -> dict[str, str]:
    if not environ.get("SLURM_JOB_ID", "").strip():
        return {}
    # Slurm sets the count only from the first requeue.
    known = {"SLURM_RESTART_COUNT": "0", **environ, "SLURM_JOB_PARTITION": _partitions(environ)}
    about = {key: _printable(known.get(name, ""))[:_MAX_NAME_BYTES] for key, name in _SLURM.items()}
    return {key: value for key, value in about.items() if value}


def _partitions(environ: Mapping[str, str]) -> str:
    """A step across a heterogeneous job's components gives every task the last one's partition."""

    def of_components(name: str) -> list[str]:
        return [value for key, value in environ.items() if key.startswith(f"{name}_HET_GROUP_")]

    partitions = of_components("SLURM_JOB_PARTITION")
    if partitions and environ.get("SLURM_JOB_NODELIST") not in of_components("SLURM_JOB_NODELIST"):
        return ",".join(sorted(set(partitions)))
    return environ.get("SLURM_JOB_PARTITION", "")


def _number(environ: Mapping[str, str], names: Iterable[str]) -> str | None:
    values = (environ.get(name, "").strip() for name in names)
    return next((each for each in values if re.fullmatch(r"[0-9]{1,10}", each)), None)


def _printable(text: str) -> str:
    """A variable can hold bytes that are no UTF-8, which a ring would refuse."""
    return re.sub(r"[^ -~]", "?", text.strip())


def _has_own_gpu_numbers(environ: Mapping[str, str]) -> bool:
    """Slurm may hide the GPUs of a node's other tasks, and then each task's first is number 0."""
    bound = any(environ.get(name) for name in ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND")) or any(
        "gpu" in environ.get(name, "") for name in ("SLURM_TRES_PER_TASK", "SLURM_TRES_BIND")
    )
    counts = environ.get("SLURM_STEP_TASKS_PER_NODE", "1").split(",")  # such as "2(x3),1"
    return bound and any(count.partition("(")[0] != "1" for count in counts)


def _amd_devices(environ: Mapping[str, str]) -> str | None:
    """HIP's list, which also goes by CUDA's name, picks from those that ROCr's has left."""
    left = environ.get("ROCR_VISIBLE_DEVICES")
    picked = environ.get("HIP_VISIBLE_DEVICES", environ.get("CUDA_VISIBLE_DEVICES"))
    if left is None or picked is None:
        return picked if left is None else left
    entries = {str(index): entry for index, entry in enumerate(left.split(","))}
    indices = takewhile(entries.__contains__, map(str.strip, picked.split(",")))
    return ",".join(entries[index] for index in indices)


def _visible_devices(environ: Mapping[str, str], accelerator: str | None) -> str | None:
    """Empty is not unset: it hides every device."""
    listed = environ.get("CUDA_VISIBLE_DEVICES")
    if accelerator == "amd" or (accelerator is None and listed is None):
        listed = _amd_devices(environ)
    if listed is None:
        return None
    if len(listed) > _MAX_DEVICES_BYTES:  # half an entry could name another device
        listed = listed[:_MAX_DEVICES_BYTES].rpartition(",")[0]
    return _printable(listed)


def _accelerator(environ: Mapping[str, str]) -> str | None:
    if environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    return next((name for name, device in _DRIVERS.items() if os.path.exists(device)), None)
