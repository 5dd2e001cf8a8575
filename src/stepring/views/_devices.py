"""The report's devices in words, for the terminal and the page."""

from collections.abc import Iterator
from typing import Literal

from stepring._words import counted, percent, plain, ranges
from stepring.model import POWER, is_link_error
from stepring.model.report import Energy, Gpu, RankUsage, Report

# The vendors' names for much the same thing.
BUSY = ("nvidia_gpu_utilization", "amd_gfx_activity")
MEMORY = ("nvidia_memory_used", "amd_memory_used")
TEMPERATURE = ("nvidia_temperature", "amd_temperature")
THROTTLED = ("nvidia_throttle_status", "amd_throttle_status")
_ERRORS = {
    "nvidia_nvlink_errors": "NVLink",
    "nvidia_pcie_replay_counter": "PCIe",
    "amd_ecc_uncorrectable": "ECC",
}
_MOST_LINKS = 3
_Figure = Literal["avg", "max", "last", "total"]

GPU_HEADINGS = ("GPU", "Ranks", "Busy", "Top memory", "Power", "Hottest", "Throttled", "Errors")


def figure(row: Gpu | RankUsage, names: tuple[str, ...], key: _Figure, form: str) -> str:
    value = _value(row, names, key)
    return "-" if value is None else form.format(value)


def _value(row: Gpu | RankUsage, names: tuple[str, ...], key: _Figure) -> float | None:
    return next((getattr(row.metrics[name], key) for name in names if name in row.metrics), None)


def notable_gpus(report: Report, most: int) -> list[Gpu]:
    """In order. With too many, the job's own that had errors, were throttled or were hottest."""
    gpus = report.devices

    def concern(index: int) -> tuple[float, ...]:
        gpu = gpus[index]
        slowed, heat = _value(gpu, THROTTLED, "avg"), _value(gpu, TEMPERATURE, "max")
        return bool(gpu.ranks), any(_errors(gpu)), slowed or 0, heat or 0

    chosen = sorted(range(len(gpus)), key=concern, reverse=True)[:most]
    return [gpus[index] for index in sorted(chosen)]


def gpu_name(host: str | None, index: object) -> str:
    return plain(f"{host or ''}:{index}")


def gpu_cells(gpu: Gpu) -> list[str]:
    throttled = _value(gpu, THROTTLED, "avg")
    return [
        gpu_name(gpu.hostname, gpu.gpu_index),
        ranges(gpu.ranks) or "-",
        figure(gpu, BUSY, "avg", "{:.0f}%"),
        figure(gpu, MEMORY, "max", "{:.1f} GB"),
        figure(gpu, POWER, "avg", "{:,.0f} W"),
        figure(gpu, TEMPERATURE, "max", "{:.0f} C"),
        "-" if throttled is None else percent(throttled),
        ", ".join(_errors(gpu)) or "-",
    ]


def _errors(gpu: Gpu) -> Iterator[str]:
    if code := _value(gpu, ("nvidia_xid_errors",), "last"):
        yield f"XID {code:.0f}"
    for name, kind in _ERRORS.items():
        if count := _value(gpu, (name,), "total"):
            yield f"{count:,.0f} {kind}"


def device_sentences(report: Report) -> Iterator[str]:
    if (energy := report.energy) is not None:
        yield _energy_sentence(energy)
    rises = [
        (each.total, name, link)
        for link in report.links
        for name, each in link.metrics.items()
        if is_link_error(name) and each.total
    ]
    for rise, name, link in sorted(rises, key=lambda each: -each[0])[:_MOST_LINKS]:
        port = f"{link.device} port {link.port} of {link.hostname}"
        yield plain(f"{name} rose by {rise:,.0f} on {port}.")
    if more := rises[_MOST_LINKS:]:
        yield f"{counted(len(more), 'more error counter')} rose: see --json."


def _energy_sentence(energy: Energy) -> str:
    text = f"The job's {counted(energy.gpus, 'GPU')} used {_watt_hours(energy.used_j)}"
    text += _sampled(energy.sampled)
    if energy.lost_j is None:
        return f"{text}. What faults cost of that was not sampled."
    if energy.lost_sampled is None:
        return f"{text}."
    return f"{text}; faults cost {_watt_hours(energy.lost_j)}{_sampled(energy.lost_sampled)}."


def _sampled(share: float | None) -> str:
    return f" ({percent(share)} of the time was sampled)" if share and share < 0.99 else ""


def _watt_hours(joules: float) -> str:
    amount = joules / 3600
    for unit in ("Wh", "kWh"):
        if amount < 999.5:
            return f"{amount:.3g} {unit}"
        amount /= 1000
    return f"{amount:,.2f} MWh"
