"""AMD GPUs, through AMD SMI."""

import contextlib
import os
from typing import Any

from stepring._words import clause
from stepring.devices._fields import Fields, Query
from stepring.devices._source import Device, Reading, Source, Warn, gpu_device

_PERMANENT = (2, 3, 10)  # amdsmi_status_t: not supported, not implemented, no permission
# The bindings turn only some of the library's all-ones values into "N/A".
_BLANK = (2**16 - 1, 2**32 - 1, 2**64 - 1)
_LIMITS = ("ppt", "prochot", "socket_thm", "vr_thm", "hbm_thm")  # power, and four of heat


def open_amd(warn: Warn, _driver: str = "/dev/kfd") -> "Amd | None":
    if not os.path.exists(_driver):
        return None
    try:
        import amdsmi
    except ImportError:
        problem = "that needs stepring's `amd` extra: pip install amdsmi"
    except (AttributeError, KeyError, OSError):  # it binds each function as it is imported
        problem = (
            "amdsmi found no libamd_smi.so of its own version. Set ROCM_PATH, or take the bindings"
            " that came with ROCm: pip install /opt/rocm/share/amd_smi"
        )
    else:
        try:
            return Amd(amdsmi, warn)
        except amdsmi.AmdSmiException as error:
            problem = f"AMD SMI did not start ({clause(error)}). See whether amd-smi works"
    warn(f"AMD GPUs are not sampled: {problem}")
    return None


def _is_permanent(error: Exception) -> bool:
    return getattr(error, "err_code", None) in _PERMANENT


def _given(*candidates: object) -> float | None:
    numbers = (each for each in candidates if isinstance(each, int | float))
    return next((each for each in numbers if each not in _BLANK), None)


class Amd(Source):
    def __init__(self, smi: Any, warn: Warn) -> None:
        self._smi = smi
        self._gpus: list[_Gpu] = []
        smi.amdsmi_init()
        try:
            handles = smi.amdsmi_get_processor_handles()
        except smi.AmdSmiException:
            self.close()
            raise
        for place, handle in enumerate(handles):
            try:
                self._gpus.append(_Gpu(smi, handle, place))
            except smi.AmdSmiException as error:
                warn(f"AMD GPU {place} is not sampled ({clause(error)}). See amd-smi")

    def read(self) -> list[Reading]:
        readings = (Reading(gpu.device, gpu.fields.read()[0]) for gpu in self._gpus)
        return [reading for reading in readings if reading.values]

    def close(self) -> None:
        self._gpus = []
        with contextlib.suppress(self._smi.AmdSmiException):
            self._smi.amdsmi_shut_down()


class _Gpu:
    def __init__(self, smi: Any, handle: Any, place: int) -> None:
        self._smi = smi
        self._handle = handle
        self._held: tuple[int, dict[str, int]] | None = None
        index, model = None, ""
        with contextlib.suppress(AttributeError, smi.AmdSmiException):
            # HIP's numbering, which the variables use, is not the order of the handles.
            index = _given(smi.amdsmi_get_gpu_enumeration_info(handle)["hip_id"])
        with contextlib.suppress(smi.AmdSmiException):
            model = smi.amdsmi_get_gpu_asic_info(handle)["market_name"]
        uuid = smi.amdsmi_get_gpu_device_uuid(handle)
        self.device: Device = gpu_device("amd", str(place if index is None else index), uuid, model)
        queries: dict[str, Query | list[Query]] = {
            "amd_power": self._power,
            "amd_energy_consumption": self._energy,
            "amd_activity": self._activity,
            "amd_memory_used": self._memory,
            "amd_temperature": self._temperature,
            "amd_ecc_uncorrectable": lambda: _given(
                smi.amdsmi_get_gpu_total_ecc_count(handle)["uncorrectable_count"]
            ),
            "amd_throttle_status": self._throttled,
        }
        self.fields = Fields(queries, smi.AmdSmiException, _is_permanent)

    def _power(self) -> float | None:
        power = self._smi.amdsmi_get_power_info(self._handle)
        return _given(power.get("current_socket_power"), power.get("average_socket_power"))

    def _energy(self) -> float | None:
        energy = self._smi.amdsmi_get_energy_count(self._handle)
        count, microjoules = _given(energy["energy_accumulator"]), energy["counter_resolution"]
        return count * microjoules / 1e12 if count and _given(microjoules) else None

    def _activity(self) -> dict[str, float | None]:
        activity = self._smi.amdsmi_get_gpu_activity(self._handle)
        engines = ("gfx_activity", "umc_activity", "mm_activity")
        return {f"amd_{engine}": _given(activity.get(engine)) for engine in engines}

    def _memory(self) -> float | None:
        smi = self._smi
        used = _given(smi.amdsmi_get_gpu_memory_usage(self._handle, smi.AmdSmiMemoryType.VRAM))
        return None if used is None else used / 1e9

    def _temperature(self) -> float | None:
        smi, sensors = self._smi, self._smi.AmdSmiTemperatureType
        current = smi.AmdSmiTemperatureMetric.CURRENT
        try:
            answer = smi.amdsmi_get_temp_metric(self._handle, sensors.JUNCTION, current)
        except (AttributeError, smi.AmdSmiException):
            answer = smi.amdsmi_get_temp_metric(self._handle, sensors.HOTSPOT, current)
        degrees = _given(answer)
        # Some versions give thousandths. The size tells, as no GPU runs at 1 °C or at 1,000.
        return degrees / 1000 if degrees and degrees >= 1000 else degrees

    def _throttled(self) -> float | None:
        metrics = self._smi.amdsmi_get_gpu_metrics_info(self._handle)
        # From MI300 on there is no status, only counts of the firmware's ticks under each limit.
        # amdsmi_get_violation_status compares two readings of them, as here, but sleeps in between.
        counts = {limit: metrics.get(f"{limit}_residency_acc") for limit in _LIMITS}
        held = {limit: count for limit, count in counts.items() if isinstance(count, int)}
        if not (held and isinstance(ticks := metrics.get("accumulation_counter"), int)):
            status = _given(metrics.get("throttle_status"), metrics.get("indep_throttle_status"))
            return None if status is None else float(status != 0)
        earlier, self._held = self._held, (ticks, held)
        if earlier is None or ticks <= earlier[0]:
            return None
        most = max(count - earlier[1].get(limit, count) for limit, count in held.items())
        return float(100 * most >= ticks - earlier[0])  # AMD, too, calls under 1% none
