"""For machines with a GPU: `pytest -m gpu`. Elsewhere these are skipped, in CI too."""

import contextlib
import os

import pytest

from stepring.devices._amd import open_amd
from stepring.devices._nvml import open_nvml
from stepring.model._gpu_mapping import gpus_of
from support.processes import run_command, run_script

pytestmark = pytest.mark.gpu
nvidia = pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="no NVIDIA GPU")
amd = pytest.mark.skipif(not os.path.exists("/dev/kfd"), reason="no AMD GPU")


def read(opener):
    with contextlib.closing(opener(pytest.fail)) as source:
        return [(dict(device.labels), values) for device, values in source.read()]


@nvidia
def test_nvml_agrees_with_nvidia_smi():
    query = ["nvidia-smi", "--query-gpu=uuid,temperature.gpu", "--format=csv,noheader"]
    theirs = dict(line.split(", ") for line in run_command(query).stdout.splitlines())
    ours = {labels["gpu_uuid"]: values["nvidia_temperature"] for labels, values in read(open_nvml)}
    assert ours == pytest.approx({uuid: float(each) for uuid, each in theirs.items()}, abs=10)


@nvidia
def test_a_rank_is_mapped_to_the_gpu_that_cuda_gives_it():
    gpus = [labels for labels, _ in read(open_nvml)]
    last = gpus[-1]["gpu_index"]
    script = """
        import ctypes, uuid
        cuda, found = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(16)
        assert (cuda.cuInit(0), cuda.cuDeviceGetUuid(found, 0)) == (0, 0)
        print(f"GPU-{uuid.UUID(bytes=found.raw)}")
    """
    used = run_script(script, env={"CUDA_VISIBLE_DEVICES": last}).stdout.split()
    assert gpus_of({"stepring.visible_devices": last}, gpus) == used


@amd
def test_amd_smi_gives_figures_in_their_units():
    (_, values), *_ = read(open_amd)
    assert 5 < values["amd_temperature"] < 120
    assert 1 < values["amd_power"] < 2500
