"""NVIDIA GPUs, through the driver's management library."""

import contextlib
import ctypes
import os
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from stepring.devices._fields import Fields, Query
from stepring.devices._nvidia import CounterSum, throttle_status
from stepring.devices._source import Device, Reading, Source, Warn, gpu_device

# nvmlReturn_t: not supported, no permission, no such function, no such version, deprecated.
_PERMANENT = (3, 4, 13, 25, 26)
_NO_DRIVER = 9
_EVERY_LINK = 2**32 - 1  # as a field's scope
_NVLINK_ERRORS: tuple[int | tuple[int, int], ...] = (
    *(38, 45, 52, 59),  # up to NVLink 4: the totals of two kinds of CRC error, replays, recoveries
    # NVLink 5: seven kinds of error, and recoveries, which 213 and 214 only divide by outcome.
    *((field, _EVERY_LINK) for field in (*range(206, 213), 215)),
)
_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # by nvmlValueType_t


OnRead = Callable[[list[Reading]], None]


def open_nvml(
    warn: Warn, on_read: OnRead | None = None, _driver: str = "/dev/nvidiactl"
) -> "Nvml | None":
    """`on_read` is given each round's readings. Raises OSError for a failure that may pass."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")  # first, as the bindings are slow to import
    except OSError:
        problem = (
            "libnvidia-ml.so.1 cannot be loaded. It comes with the driver; a container needs"
            " `utility` in NVIDIA_DRIVER_CAPABILITIES"
        )
    else:
        try:
            import pynvml
        except ImportError:
            problem = "that needs stepring's `devices` extra: pip install nvidia-ml-py"
        else:
            try:
                return Nvml(pynvml, warn, on_read)
            except pynvml.NVMLError as error:
                problem = f"NVML did not start ({error}). See whether nvidia-smi works"
                absent = error.value == _NO_DRIVER and not os.path.exists(_driver)
                if not absent and not _is_permanent(error):
                    raise OSError(problem) from None
    if os.path.exists(_driver):
        warn(f"NVIDIA GPUs are not sampled: {problem}")
    return None


def _is_permanent(error: Exception) -> bool:
    return getattr(error, "value", None) in _PERMANENT


class Nvml(Source):
    def __init__(self, nvml: Any, warn: Warn, on_read: OnRead | None = None) -> None:
        self._nvml = nvml
        self._warn = warn
        self._on_read = on_read
        self._gpus: dict[int, _Gpu] = {}
        self._failed: set[int] = set()
        nvml.nvmlInit()
        try:
            self._count = nvml.nvmlDeviceGetCount()
        except nvml.NVMLError:
            self.close()
            raise

    def read(self) -> list[Reading]:
        readings = []
        for index in range(self._count):
            try:
                if index not in self._gpus:
                    self._gpus[index] = _Gpu(self._nvml, index)
            except self._nvml.NVMLError as error:
                if not _is_permanent(error):  # or it is another job's
                    self._fail(index, error)
                continue
            gpu = self._gpus[index]
            values, failure = gpu.fields.read()
            if values:
                readings.append(Reading(gpu.device, values))
            elif failure:
                self._fail(index, failure)
        if self._on_read:
            self._on_read(readings)
        return readings

    def close(self) -> None:
        for gpu in self._gpus.values():
            gpu.activity.close()
        self._gpus, self._count = {}, 0
        with contextlib.suppress(self._nvml.NVMLError):
            self._nvml.nvmlShutdown()

    def _fail(self, index: int, error: Exception) -> None:
        if index not in self._failed:
            self._failed.add(index)
            self._warn(f"NVIDIA GPU {index} gives no readings ({error}). See nvidia-smi")


class _Gpu:
    def __init__(self, nvml: Any, index: int) -> None:
        self._nvml = nvml
        self._handle = gpu = nvml.nvmlDeviceGetHandleByIndex(index)
        uuid, model = nvml.nvmlDeviceGetUUID(gpu), nvml.nvmlDeviceGetName(gpu)
        self.device: Device = gpu_device("nvidia", str(index), uuid, model)
        self.activity = _SmActivity(nvml, gpu)
        self._nvlink = CounterSum()
        queries: dict[str, Query | list[Query]] = {
            "power_usage": lambda: nvml.nvmlDeviceGetPowerUsage(gpu) / 1e3,
            "energy_consumption": self._energy,
            "utilization": self._utilization,
            "memory_used": [  # version 1 counts what the driver reserves too
                lambda: nvml.nvmlDeviceGetMemoryInfo(gpu, nvml.nvmlMemory_v2).used / 1e9,
                lambda: nvml.nvmlDeviceGetMemoryInfo(gpu).used / 1e9,
            ],
            "temperature": [
                lambda: nvml.nvmlDeviceGetTemperatureV(gpu, nvml.NVML_TEMPERATURE_GPU),
                lambda: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
            ],
            "sm_utilization": self.activity.read,
            "sm_clock": lambda: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM),
            "encoder_utilization": lambda: nvml.nvmlDeviceGetEncoderUtilization(gpu)[0],
            "decoder_utilization": lambda: nvml.nvmlDeviceGetDecoderUtilization(gpu)[0],
            "jpg_utilization": lambda: nvml.nvmlDeviceGetJpgUtilization(gpu)[0],
            "power_violation": self._violation("PERF_POLICY_POWER"),
            "thermal_violation": self._violation("PERF_POLICY_THERMAL"),
            "throttle_status": [
                lambda: throttle_status(nvml.nvmlDeviceGetCurrentClocksEventReasons(gpu)),
                lambda: throttle_status(nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)),
            ],
            "pcie_replay_counter": lambda: nvml.nvmlDeviceGetPcieReplayCounter(gpu),
            "nvlink_errors": lambda: self._nvlink.of(self._field_values(_NVLINK_ERRORS)),
        }
        named = {f"nvidia_{name}": query for name, query in queries.items()}
        self.fields = Fields(named, nvml.NVMLError, _is_permanent)

    def _energy(self) -> float | None:
        """0 is a failed reading, from which the next would seem to rise by the whole total."""
        millijoules = self._nvml.nvmlDeviceGetTotalEnergyConsumption(self._handle)
        return millijoules / 1e9 if millijoules else None

    def _utilization(self) -> dict[str, int]:
        rates = self._nvml.nvmlDeviceGetUtilizationRates(self._handle)
        return {"nvidia_gpu_utilization": rates.gpu, "nvidia_memory_utilization": rates.memory}

    def _violation(self, policy: str) -> list[Query]:
        nvml, gpu = self._nvml, self._handle

        def from_field() -> float:
            (nanoseconds,) = self._field_values([getattr(nvml, f"NVML_FI_DEV_{policy}")]).values()
            return nanoseconds / 1e3

        def from_status() -> float:
            status = nvml.nvmlDeviceGetViolationStatus(gpu, getattr(nvml, f"NVML_{policy}"))
            return float(status.violationTime / 1e3)

        return [from_field, from_status]

    def _field_values(self, wanted: Sequence[int | tuple[int, int]]) -> dict[Hashable, float]:
        """Those that answer, by id. If none does, raises an error that may pass, if any may."""
        fields = self._nvml.nvmlDeviceGetFieldValues(self._handle, wanted)
        if not (given := [field for field in fields if field.nvmlReturn == 0]):
            codes = (field.nvmlReturn for field in fields)
            raise self._nvml.NVMLError(min(codes, key=lambda code: code in _PERMANENT))
        return {field.fieldId: getattr(field.value, _MEMBERS[field.valueType]) for field in given}


class _SmActivity:
    """From GPM (Hopper and later), which compares two samples; or else the sum over processes."""

    def __init__(self, nvml: Any, handle: Any) -> None:
        self._nvml = nvml
        self._handle = handle
        self._samples: list[Any] = []
        self._has_earlier = False
        self._seen_us = time.time_ns() // 1000 - 1_000_000
        try:
            if nvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
                self._request = nvml.c_nvmlGpmMetricsGet_t()
                for _ in range(2):
                    self._samples.append(nvml.nvmlGpmSampleAlloc())
        except (AttributeError, nvml.NVMLError):
            self.close()

    def read(self) -> float | None:
        if self._samples:
            try:
                return self._from_gpm()
            except self._nvml.NVMLError as error:
                if not _is_permanent(error):
                    raise
                self.close()
        return self._from_processes()

    def close(self) -> None:
        while self._samples:
            with contextlib.suppress(self._nvml.NVMLError):
                self._nvml.nvmlGpmSampleFree(self._samples.pop())

    def _from_gpm(self) -> float | None:
        nvml, request = self._nvml, self._request
        had_earlier, self._has_earlier = self._has_earlier, False
        self._samples.reverse()
        nvml.nvmlGpmSampleGet(self._handle, self._samples[1])
        self._has_earlier = True
        if not had_earlier:
            return None
        request.version, request.numMetrics = nvml.NVML_GPM_METRICS_GET_VERSION, 1
        request.sample1, request.sample2 = self._samples
        metric = request.metrics[0]
        metric.metricId = nvml.NVML_GPM_METRIC_SM_UTIL
        nvml.nvmlGpmMetricsGet(request)
        if metric.nvmlReturn:
            raise nvml.NVMLError(metric.nvmlReturn)
        return float(metric.value)

    def _from_processes(self) -> float | None:
        samples = self._nvml.nvmlDeviceGetProcessUtilization(self._handle, self._seen_us)
        if not samples:
            return None
        samples = sorted(samples, key=lambda sample: sample.timeStamp)
        self._seen_us = samples[-1].timeStamp
        latest = {sample.pid: sample.smUtil for sample in samples}
        return float(min(100, sum(latest.values())))
