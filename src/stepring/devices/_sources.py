"""Lists the sources of device readings. Each library is loaded only by its source's opener."""

import os
from collections.abc import Callable

from stepring.config import SamplingConfig
from stepring.devices._amd import open_amd
from stepring.devices._job_gpus import JobGpus
from stepring.devices._links import open_links
from stepring.devices._nvml import open_nvml
from stepring.devices._source import Rank, Source, Warn


def source_openers(
    sampling: SamplingConfig, ranks: Callable[[], list[Rank]], warn: Warn
) -> list[tuple[str, Callable[[], Source | None]]]:
    """An opener gives None if its source is absent. It may block, or raise to be tried again."""
    job_gpus = JobGpus()
    return [
        ("nvml", lambda: _open_nvml(job_gpus, warn)),
        ("dcgm", lambda: _open_dcgm(sampling, job_gpus, warn)),
        ("amdsmi", lambda: open_amd(warn)),
        ("links", lambda: open_links(warn)),
        ("ranks", lambda: _open_ranks(ranks, warn)),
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


def _open_ranks(ranks: Callable[[], list[Rank]], warn: Warn) -> Source | None:
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            return None  # this /proc is another PID namespace's
        from stepring.devices._ranks import Ranks
    except (ImportError, OSError):  # every host has this source, so a plain install says nothing
        return None
    return Ranks(ranks, warn)
