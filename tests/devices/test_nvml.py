"""NVIDIA's own bindings, over a stand-in for the driver's library."""

import ctypes
import ctypes.util
import os

import pynvml
import pytest

from stepring.devices._nvml import Nvml, open_nvml
from stepring.model._device_metrics import METRICS
from support import nvml
from support.nvml import Error
from support.processes import run_script

OPEN = """
    import sys
    from stepring.devices._nvml import open_nvml

    if sys.argv[1:]:
        sys.modules["pynvml"] = None
    source = open_nvml(print, _driver="/dev/null")
    print(source and len(source.read()))
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return nvml.StandInGpus(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def gpus(built, monkeypatch):
    built.reset(2)
    monkeypatch.setenv("NVML_STAND_IN", built.env["NVML_STAND_IN"])
    # Loaded by its path, so that no later test in this process finds it by name.
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(built.library))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return built


@pytest.fixture
def complaints():
    return []


@pytest.fixture
def source(gpus, complaints):
    source = Nvml(pynvml, complaints.append)
    yield source
    source.close()
    assert ctypes.c_int.in_dll(pynvml.nvmlLib, "held").value == 0


def first(source, name):
    return source.read()[0].values.get(f"nvidia_{name}")


def test_each_field_is_given_in_its_unit(gpus, source):
    gpus.set(1, millijoules=7e9, power_ns=5e6, thermal_ns=2e3, pcie_replays=4)
    gpus.set(1, field_38=1, field_45=2, field_52=4, field_59=8)
    source.read()
    device, values = source.read()[1]
    assert dict(device.labels) == {
        "platform": "nvidia",
        "gpu_index": "1",
        "gpu_uuid": nvml.uuid_of(1),
        "gpu_model_name": "NVIDIA Stand-in",
        "hostname": os.uname().nodename,
    }
    assert values.keys() <= METRICS.keys()
    assert {name.removeprefix("nvidia_"): value for name, value in values.items()} == {
        "power_usage": 300,
        "energy_consumption": 7,
        "gpu_utilization": 97,
        "memory_utilization": 41,
        "memory_used": 40,
        "temperature": 60,
        "sm_utilization": 83.5,
        "sm_clock": 1980,
        "encoder_utilization": 1,
        "decoder_utilization": 2,
        "jpg_utilization": 3,
        "power_violation": 5000,
        "thermal_violation": 2,
        "throttle_status": 0,
        "pcie_replay_counter": 4,
        "nvlink_errors": 15,
    }


@pytest.mark.parametrize(
    ("reasons", "status"), [(nvml.IDLE, 0), (nvml.POWER_CAP, 1), (nvml.THERMAL_SLOWDOWN, 1)]
)
def test_only_a_slowdown_is_throttling_in_new_and_old_drivers(gpus, source, reasons, status):
    gpus.set(0, reasons=reasons)
    gpus.set(1, reasons=Error(nvml.FUNCTION_NOT_FOUND), old_reasons=reasons)
    assert [each.values["nvidia_throttle_status"] for each in source.read()] == [status] * 2


@pytest.mark.parametrize(
    ("code", "later"),
    [(nvml.NOT_SUPPORTED, None), (nvml.NO_PERMISSION, None), (nvml.TIMEOUT, 70), (999, 70)],
)
def test_a_failed_field_is_a_gap_and_is_asked_for_again_only_if_it_can_mend(
    gpus, source, code, later
):
    gpus.set(0, temperature=Error(code))
    assert first(source, "temperature") is None
    gpus.set(0, temperature=70)
    assert first(source, "temperature") == later
    assert first(source, "power_usage") == 300


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_lost_gpu_is_named_once_and_the_others_go_on(gpus, source, complaints, from_the_start):
    if not from_the_start:
        source.read()
    gpus.set(0, everything=Error(nvml.GPU_IS_LOST))
    for _ in range(2):
        assert [dict(each.device.labels)["gpu_index"] for each in source.read()] == ["1"]
    assert complaints == ["NVIDIA GPU 0 gives no readings (GPU is lost). See nvidia-smi"]
    gpus.set(0, everything=0)
    assert len(source.read()) == 2


def test_gpm_needs_two_samples_and_its_nan_is_a_gap(gpus, source):
    assert [first(source, "sm_utilization") for _ in range(3)] == [None, 83.5, 83.5]
    gpus.set(0, gpm_sm="nan")
    assert first(source, "sm_utilization") is None


@pytest.mark.parametrize("lack", [{"gpm": 0}, {"gpm": Error(13)}, {"gpm_sm": Error(3)}])
def test_without_gpm_the_processes_are_summed_up_to_100(gpus, source, lack):
    gpus.set(0, **lack)
    source.read()
    for each, total in [(30, 60), (0, None), (70, 100)]:
        gpus.set(0, process_sm=each)
        assert first(source, "sm_utilization") == total


def test_nvlink_errors_do_not_dip_when_one_of_their_counters_fails(gpus, source):
    gpus.set(0, field_38=5, field_52=2, field_45=Error(nvml.NOT_SUPPORTED))
    assert first(source, "nvlink_errors") == 7
    gpus.set(0, field_38=Error(nvml.TIMEOUT))
    assert first(source, "nvlink_errors") is None


def test_nvlink_5s_errors_are_summed_over_its_links_and_a_recovery_counts_once(gpus, source):
    gpus.set(0, **{f"field_{old}": Error(nvml.NOT_SUPPORTED) for old in (38, 45, 52, 59)})
    gpus.set(0, **{f"field_{206 + bit}": 1 << bit for bit in range(7)})
    gpus.set(0, field_202=1e9, field_213=100, field_214=28, field_215=128)
    assert first(source, "nvlink_errors") == 255


@pytest.mark.parametrize("lack", [nvml.FUNCTION_NOT_FOUND, nvml.NOT_SUPPORTED, "bindings"])
def test_deprecated_calls_are_made_only_where_the_new_ones_are_lacking(
    gpus, source, monkeypatch, lack
):
    gpus.set(0, old_memory_bytes=41e9, old_temperature=61, old_power_ns=1e3, old_thermal_ns=2e3)
    names = ("memory_used", "temperature", "power_violation", "thermal_violation")
    assert [first(source, name) for name in names] == [40, 60, 0, 0]
    if lack == "bindings":
        for name in ("nvmlMemory_v2", "nvmlDeviceGetTemperatureV", "nvmlDeviceGetFieldValues"):
            monkeypatch.delattr(pynvml, name)
    else:
        new = ("memory_bytes", "temperature", "power_ns", "thermal_ns")
        gpus.set(0, **dict.fromkeys(new, Error(lack)))
    assert [first(source, name) for name in names] == [41, 61, 1, 2]


def test_the_library_is_found_by_name_and_what_is_missing_is_said(gpus):
    assert run_script(OPEN, env=gpus.env).stdout == "2\n"
    assert "pip install nvidia-ml-py\nNone" in run_script(OPEN, "bare", env=gpus.env).stdout
    gpus.set(-1, count=Error(nvml.NO_PERMISSION))
    assert "(Insufficient Permissions)" in run_script(OPEN, env=gpus.env).stdout


def test_a_start_that_may_yet_succeed_is_an_error_and_a_host_without_a_driver_is_not(gpus):
    script = """
        from stepring.devices._nvml import open_nvml

        for driver in ("absent", "/dev/null"):
            try:
                print(open_nvml(print, _driver=driver))
            except OSError as error:
                print(repr(error))
    """
    gpus.set(-1, count=Error(pynvml.NVML_ERROR_DRIVER_NOT_LOADED))
    output = run_script(script, env=gpus.env).stdout
    assert output.startswith("None\nOSError('NVML did not start (Driver Not Loaded)")


def test_an_energy_total_of_0_is_a_gap(gpus, source):
    for millijoules, megajoules in [(0, None), (7e9, 7)]:
        gpus.set(0, millijoules=millijoules)
        assert first(source, "energy_consumption") == megajoules


def test_no_library_matters_only_where_there_is_a_driver(complaints):
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("NVIDIA's driver is installed")
    assert open_nvml(complaints.append, _driver="absent") is None
    assert complaints == []
    assert open_nvml(complaints.append, _driver="/dev/null") is None
    assert "libnvidia-ml.so.1 cannot be loaded" in complaints[0]
