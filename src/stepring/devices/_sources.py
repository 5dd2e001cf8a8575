"""Lists the sources of device readings. Each library is loaded only by its source's opener."""

import os
from collections.abc import Callable

from stepring.config import SamplingConfig
from stepring.devices._amd import open_amd
from stepring.devices._disks import Disks
from stepring.devices._host import Host
from stepring.devices._job_gpus import JobGpus
from stepring.devices._links import open_links
from stepring.devices._nvml import open_nvml
from stepring.devices._ranks import Ranks
from stepring.devices._source import Rank, Source, Warn


def source_openers(
    sampling: SamplingConfig, run_path: str, ranks: Callable[[], list[Rank]], warn: Warn
) -> list[tuple[str, Callable[[], Source | None]]]:
    """An opener gives None if its source is absent. It may block, or raise to be tried again."""
    job_gpus = JobGpus()
    return [
        ("nvml", lambda: _open_nvml(job_gpus, warn)),
        ("dcgm", lambda: _open_dcgm(sampling, job_gpus, warn)),
        ("amdsmi", lambda: open_amd(warn)),
        ("links", lambda: open_links(warn)),
        ("ranks", lambda: Ranks(ranks) if _has_own_proc() else None),
        ("host", lambda: Host(ranks, sampling.interval) if _has_own_proc() else None),
        ("disks", lambda: Disks(ranks, run_path) if _has_own_proc() else None),
    ]


def _open_nvml(job_gpus: JobGpus, warn: Warn) -> Source | None:
    if (nvml := open_nvml(warn, job_gpus.update)) is None:
        job_gpus.update([])
    return nvml


def _open_dcgm(sampling: SamplingConfig, job_gpus: JobGpus, warn: Warn) -> Source | None:
    if not (url := sampling.dcgm_url):
        return None
    try:
        from stepring.devices._dcgm import Dcgm
    except ImportError:
        warn("dcgm_url needs stepring's `devices` extra: pip install prometheus-client")
        return None
    try:
        return Dcgm(url, sampling.dcgm_counters, job_gpus.seen, warn)
    except ValueError as error:
        warn(str(error))
        return None


def _has_own_proc() -> bool:
    """If not, /proc is absent, or another PID namespace's."""
    try:
        return os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False
