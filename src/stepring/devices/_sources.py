"""Lists the sources of device readings. Each library is loaded only by its source's opener."""

import contextlib
import os
from collections.abc import Callable

from stepring.devices._amd import open_amd
from stepring.devices._links import open_links
from stepring.devices._nvml import open_nvml
from stepring.devices._source import Complain, Rank, Reading, Source
from stepring.recording._metrics_plan import SamplingPlan


def source_openers(
    plan: SamplingPlan, ranks: Callable[[], list[Rank]], complain: Complain
) -> list[tuple[str, Callable[[], Source | None]]]:
    """An opener gives None if its source is absent. It may block."""
    return [
        ("nvml", lambda: open_nvml(complain)),
        ("dcgm", lambda: _open_dcgm(plan, complain)),
        ("amdsmi", lambda: open_amd(complain)),
        ("links", lambda: open_links(complain)),
        ("ranks", lambda: _open_ranks(ranks, complain)),
    ]


def _open_dcgm(plan: SamplingPlan, complain: Complain) -> Source | None:
    if not (url := plan.dcgm_url):
        return None
    try:
        from stepring.devices._dcgm import Dcgm
    except ImportError:
        complain("dcgm_url needs stepring's `devices` extra: pip install prometheus-client")
        return None
    local: list[Reading] = []
    if nvml := open_nvml(lambda _: None):  # its own opener does the complaining
        with contextlib.closing(nvml):
            local = nvml.read()
    try:
        return Dcgm(url, plan.dcgm_counters, local, complain)
    except ValueError as error:
        complain(str(error))
        return None


def _open_ranks(ranks: Callable[[], list[Rank]], complain: Complain) -> Source | None:
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            return None  # this /proc is another PID namespace's
        from stepring.devices._ranks import Ranks
    except (ImportError, OSError):  # every host has this source, so a plain install says nothing
        return None
    return Ranks(ranks, complain)
