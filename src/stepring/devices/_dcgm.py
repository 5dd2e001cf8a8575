"""NVIDIA GPUs, through the page of a DCGM exporter."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from stepring.devices._dcgm_counters import field_named, read_counters
from stepring.devices._nvidia import CounterSum, throttle_status
from stepring.devices._scraper import Scraper
from stepring.devices._source import Device, Reading, Source, Warn, gpu_device
from stepring.model import DCGM_NVLINK_ERRORS, METRICS, OLD_NAMES

MAX_GPUS = 64
_FIELDS: dict[str, tuple[str, float]] = {  # our name, and the scale to our unit
    "DCGM_FI_DEV_POWER_USAGE": ("nvidia_power_usage", 1),
    "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": ("nvidia_energy_consumption", 1e-9),
    "DCGM_FI_DEV_GPU_UTIL": ("nvidia_gpu_utilization", 1),
    "DCGM_FI_DEV_MEM_COPY_UTIL": ("nvidia_memory_utilization", 1),
    "DCGM_FI_DEV_FB_USED": ("nvidia_memory_used", 1.048576e-3),
    "DCGM_FI_DEV_GPU_TEMP": ("nvidia_temperature", 1),
    "DCGM_FI_PROF_SM_ACTIVE": ("nvidia_sm_utilization", 100),
    "DCGM_FI_DEV_SM_CLOCK": ("nvidia_sm_clock", 1),
    "DCGM_FI_DEV_ENC_UTIL": ("nvidia_encoder_utilization", 1),
    "DCGM_FI_DEV_DEC_UTIL": ("nvidia_decoder_utilization", 1),
    "DCGM_FI_DEV_XID_ERRORS": ("nvidia_xid_errors", 1),
    # Nanoseconds, as in dcgm_fields.h, though the help text of older exporters says "us".
    "DCGM_FI_DEV_POWER_VIOLATION": ("nvidia_power_violation", 1e-3),
    "DCGM_FI_DEV_THERMAL_VIOLATION": ("nvidia_thermal_violation", 1e-3),
    "DCGM_FI_DEV_PCIE_REPLAY_COUNTER": ("nvidia_pcie_replay_counter", 1),
}
_REASONS = ("DCGM_FI_DEV_CLOCK_THROTTLE_REASONS", "DCGM_FI_DEV_CLOCKS_EVENT_REASONS")
# The exporter's own fields have a row for each value of one of these labels.
_PARTS = ("xid", "clock_event", "health_watch", "peer_gpu")
_NAME = re.compile(r"\s*(\w+)")


class _Series(NamedTuple):
    field: str
    gpu: Device
    instance: str  # of a GPU that MIG divides, or else empty
    part: str


def _is_reading(value: float) -> bool:
    """For what it cannot read, DCGM has 16 values each as int32, double and int64."""
    blank = 0 <= value - 0x7FFFFFF0 < 16 or 0 <= value - 2**47 < 16 or value >= 2**63
    return math.isfinite(value) and not blank


class Dcgm(Source):
    def __init__(
        self,
        url: str,
        counters: str | None,
        local: Callable[[], Mapping[str, Reading]],
        warn: Warn,
        _timeout_s: float = 2.0,
    ) -> None:
        """`local` gives a reading of each GPU that NVML shows to this job, by UUID."""
        self._scraper = Scraper(url, _timeout_s)
        self._find_local = local
        self._local: Mapping[str, Reading] = {}
        extras = read_counters(counters, _FIELDS, warn) if counters else {}
        self.units = {extra.name: extra.metric for extra in extras.values()}
        # Where two give one name, the later wins.
        self._fields: dict[str, tuple[str, float]] = {
            **{old: (new, 1) for old, new in OLD_NAMES.items()},
            **{name: (name, 1) for name in METRICS if name.startswith("nvidia_")},
            **{field: (extra.name, extra.scale) for field, extra in extras.items()},
            **_FIELDS,
        }
        self._wanted = {*self._fields, *_REASONS, *DCGM_NVLINK_ERRORS}
        self._series: dict[str, _Series | None] = {}
        self._nvlink: dict[Device, CounterSum] = {}

    def read(self) -> list[Reading]:
        if (local := self._find_local()) != self._local:
            self._local, self._series = local, {}
        rows: dict[Device, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
        # Pods that share a GPU each repeat its rows.
        for series, value in dict(self._rows(self._scraper.fetch())).items():
            instances = rows[series.gpu][series.field]
            if (before := instances.get(series.instance)) is not None:
                value = max(before, value) if series.field.endswith("_STATUS") else before + value
            instances[series.instance] = value
        if not rows:
            raise OSError(
                f"{self._scraper.shown} shows no GPU. Is dcgm_url a DCGM exporter's page?"
            )
        # The exporter sees the whole node, of which the job may have been given a part.
        ours = {each.device: each.values for each in self._local.values() if each.device in rows}
        gpus = ours or {gpu: {} for gpu in rows}
        if len(gpus) > MAX_GPUS:
            raise OSError(f"{self._scraper.shown} shows over {MAX_GPUS} GPUs. Give this node's own")
        self._nvlink = {gpu: self._nvlink.get(gpu) or CounterSum() for gpu in gpus}
        readings = []
        for gpu, from_nvml in gpus.items():
            values = self._values(gpu, rows[gpu])
            for name in from_nvml:
                if METRICS[name].kind == "counter":  # ours lags NVML's, and would seem a reset
                    values.pop(name, None)
            if values:
                readings.append(Reading(gpu, values))
        return readings

    def close(self) -> None:
        self._scraper.close()

    def _rows(self, page: str) -> Iterator[tuple[_Series, float]]:
        # Labels are slow to parse and seldom change. Line by line, a bad one costs only itself.
        earlier, self._series = self._series, {}
        for line in page.split("\n"):
            head, brace, tail = line.rpartition("}")
            if not brace:
                continue
            series = self._series[head] = earlier[head] if head in earlier else self._parse(head)
            if series:
                try:
                    yield series, float(tail.split()[0])
                except (IndexError, ValueError):
                    continue

    def _parse(self, head: str) -> _Series | None:
        name = found[1] if (found := _NAME.match(head)) else ""
        fields = (field_named(each) or each for each in (name, name.removesuffix("_total")))
        if (field := next(filter(self._wanted.__contains__, fields), None)) is None:
            return None
        try:
            labels = next(iter(text_string_to_metric_families(head + "} 0\n"))).samples[0].labels
        except (ValueError, IndexError, StopIteration):
            return None
        gpu = self._gpu(labels)
        part = ",".join(labels.get(key, "") for key in _PARTS) * field.startswith("DCGM_EXP_")
        return _Series(field, gpu, labels.get("GPU_I_ID", ""), part) if gpu else None

    def _gpu(self, labels: Mapping[str, str]) -> Device | None:
        def label(*names: str) -> str:
            return next((labels[name][:200] for name in names if labels.get(name)), "")

        uuid = label("UUID", "uuid", "gpu_uuid")
        if uuid in self._local:  # a container has its own host name, and its own numbering
            return self._local[uuid].device
        if not uuid:
            return None
        index, model = label("gpu", "gpu_index"), label("modelName", "gpu_model_name")
        return gpu_device("nvidia", index, uuid, model, label("Hostname", "hostname"))

    def _values(self, gpu: Device, rows: Mapping[str, dict[str, float]]) -> dict[str, float]:
        whole = {field: _of_whole_gpu(field, instances) for field, instances in rows.items()}
        raw = {field: value for field, value in whole.items() if _is_reading(value)}
        values = {
            name: raw[field] * scale
            for field, (name, scale) in self._fields.items()
            if field in raw
        }
        if values.get("nvidia_energy_consumption") == 0:  # a failed reading, as NVML's
            del values["nvidia_energy_consumption"]
        for field in _REASONS:
            if field in raw:
                values["nvidia_throttle_status"] = throttle_status(int(raw[field]))
        errors = self._nvlink[gpu].of({key: raw[key] for key in DCGM_NVLINK_ERRORS if key in raw})
        if errors is not None:
            values["nvidia_nvlink_errors"] = errors
        return values


def _of_whole_gpu(field: str, instances: dict[str, float]) -> float:
    """Under MIG each instance has a row, and most fields repeat the whole GPU's value in each."""
    if "" in instances:
        return instances[""]
    given = [value for value in instances.values() if _is_reading(value)]
    if field.startswith("DCGM_FI_DEV_FB_") and "PERCENT" not in field:
        return sum(given) if len(given) == len(instances) else math.nan
    if field.startswith(("DCGM_FI_PROF_", "DCGM_FI_DEV_FB_")):
        return math.nan  # shares of instances, whose sizes may differ
    return max(given, default=math.nan)
