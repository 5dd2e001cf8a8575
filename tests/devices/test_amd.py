"""AMD's own bindings, over a stand-in for their library."""

import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from stepring.devices._amd import open_amd
from support.nvml import build_library
from support.processes import missing, run_script

READ = """
    import json
    from stepring.devices._amd import open_amd

    complaints = []
    source = open_amd(complaints.append, _driver="/dev/null")
    readings = source.read() if source else []
    print(json.dumps([complaints, [(dict(gpu.labels), values) for gpu, values in readings]]))
"""


@pytest.fixture(scope="module")
def rocm(tmp_path_factory):
    package = find_spec("amdsmi") or missing("amdsmi is not installed")
    root = tmp_path_factory.mktemp("rocm")
    (root / "lib").mkdir()
    wrapper = Path(package.origin).with_name("amdsmi_wrapper.py").read_text()
    ours = (Path(__file__).parents[1] / "support" / "amd_smi.c").read_text()
    others = {*re.findall(r"\.so'\]\.(\w+)", wrapper)} - {*re.findall(r"int (\w+)\(", ours)}
    (root / "rest.c").write_text("".join(f"int {name}() {{ return 2; }}\n" for name in others))
    build_library("amd_smi.c", root / "lib" / "libamd_smi.so", root / "rest.c")
    return {"ROCM_HOME": str(root)}


def read(**env):
    return json.loads(run_script(READ, env=env).stdout.splitlines()[-1])


def test_fields_are_scaled_and_what_a_gpu_does_not_give_is_left_out(rocm):
    (complaint,), ((labels, new), (old_labels, old)) = read(**rocm)
    assert new == {
        "amd_power": 550,
        "amd_energy_consumption": 30.5,
        "amd_gfx_activity": 96,
        "amd_umc_activity": 35,
        "amd_mm_activity": 0,
        "amd_memory_used": 64,
        "amd_temperature": 71,
        "amd_ecc_uncorrectable": 2,
        "amd_throttle_status": 1,
    }
    assert old == {
        "amd_power": 410,
        "amd_gfx_activity": 96,
        "amd_umc_activity": 35,
        "amd_temperature": 68.5,
    }
    assert (labels["platform"], labels["gpu_model_name"]) == ("amd", "Instinct Stand-in")
    assert (labels["gpu_uuid"], labels["gpu_index"], old_labels["gpu_index"]) == ("amd-1", "1", "0")
    assert complaint.startswith("AMD GPU 2 is not sampled")


def test_an_mi300_is_throttled_while_its_time_under_a_limit_rises(rocm):
    script = """
        import os, sys
        from stepring.devices._amd import open_amd

        source = open_amd(list, _driver="/dev/null")
        for os.environ["AMD_STAND_IN_MI300"] in sys.argv[1:]:
            print(source.read()[0].values.get("amd_throttle_status"))
    """
    statuses = {
        "1000 0 500 0 0 0": "None",  # what came before the first reading is not the job's
        "2000 0 500 0 0 0": "0.0",
        "3000 0 900 0 0 0": "1.0",
        "4000 0 905 0 0 0": "0.0",
        "5000 0 905 0 0 10": "1.0",
        "100 0 0 0 0 0": "None",  # a reset
    }
    assert run_script(script, *statuses, env=rocm).stdout.split()[-6:] == [*statuses.values()]


def test_a_driver_that_is_not_loaded_is_named(rocm):
    (complaint,), readings = read(**rocm, AMD_STAND_IN_NO_DRIVER="1")
    assert "DRIVER_NOT_LOADED" in complaint
    assert readings == []


@pytest.mark.skipif(Path("/opt/rocm").exists(), reason="ROCm is installed")
@pytest.mark.usefixtures("rocm")
def test_bindings_without_their_library_say_where_to_find_it():
    (complaint,), _ = read()
    assert "no libamd_smi.so" in complaint


def test_missing_bindings_matter_only_where_there_is_a_driver(monkeypatch):
    monkeypatch.setitem(sys.modules, "amdsmi", None)
    complaints = []
    assert open_amd(complaints.append, _driver="absent") is None
    assert complaints == []
    assert open_amd(complaints.append, _driver="/dev/null") is None
    assert complaints[0].endswith("pip install amdsmi")
