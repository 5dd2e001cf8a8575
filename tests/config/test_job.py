"""Slurm's variables here are as Slurm 22.05 sets them. tests/cluster has a real one."""

import os

import pytest

import stepring
from stepring.config import _job
from stepring.config._job import describe_job, placed
from support.collector import Collector
from support.processes import json_lines, run_script, run_stepring
from support.serving import serve_process

BATCH = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_PARTITION": "train",
    "SLURMD_NODENAME": "node1",
    "SLURM_NTASKS": "4",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}
STEP = BATCH | {"SLURM_STEP_ID": "2", "SLURM_STEP_NUM_TASKS": "4"}
PLACE = {"slurm.job.id": "7", "slurm.partition": "train", "slurm.node": "node1"}


def resources_of(*run):
    lines = json_lines(run_stepring("export", *run, "--format=jsonl", "--output=-").stdout)
    return [line["resource"] for line in lines if "resource" in line]


@pytest.mark.parametrize(
    ("environ", "size", "local_rank"),
    [
        ({}, None, None),
        (BATCH, None, "0"),
        (STEP, "4", "0"),
        (STEP | {"WORLD_SIZE": "32", "LOCAL_RANK": "5"}, "32", "5"),
        (STEP | {"OMPI_COMM_WORLD_SIZE": "16", "OMPI_COMM_WORLD_LOCAL_RANK": "3"}, "16", "3"),
        (STEP | {"SLURM_PTY_PORT": "42999"}, None, "0"),
        (STEP | {"SLURM_NTASKS": "1"}, None, "0"),
        (STEP | {"WORLD_SIZE": "many", "LOCAL_RANK": "-1"}, "4", "0"),
    ],
    ids=["alone", "batch", "srun", "torchrun", "mpirun", "shell", "resubmitted", "nonsense"],
)
def test_the_size_and_local_rank_are_the_innermost_launchers(environ, size, local_rank):
    about = describe_job(environ)
    assert about.get("stepring.world_size") == size
    assert about.get("stepring.local_rank") == local_rank


def test_ranks_that_a_task_spawns_do_not_take_its_size_or_local_rank():
    run_script(
        """
        import multiprocessing, stepring
        rank = multiprocessing.get_context("fork").Process(target=lambda: stepring.start(rank=1))
        rank.start()
        rank.join()
        """,
        env=STEP,
    )
    (resource,) = resources_of()
    assert resource.items() >= PLACE.items()
    assert not resource.keys() & {"stepring.world_size", "stepring.local_rank"}


@pytest.mark.parametrize(
    ("environ", "devices"),
    [
        ({}, None),
        ({"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": "1"}, ""),
        ({"CUDA_VISIBLE_DEVICES": "123456," * 1000}, ",".join(["123456"] * 428)),
    ],
    ids=["unset", "hidden", "too long"],
)
def test_visible_devices_are_whole_entries(environ, devices):
    assert describe_job(environ).get("stepring.visible_devices") == devices


@pytest.mark.parametrize(
    ("vendor", "lists", "devices"),
    [
        ("amd", {"ROCR": "2,3"}, "2,3"),
        ("amd", {"ROCR": "4,5,6", "HIP": "2, 0"}, "6,4"),
        ("amd", {"ROCR": "4,5", "CUDA": "1,2,0"}, "5"),
        ("amd", {"HIP": "1", "CUDA": "0"}, "1"),
        ("nvidia", {"ROCR": "2,3", "CUDA": "2,3"}, "2,3"),
        ("nvidia", {"ROCR": "2,3"}, None),
    ],
)
def test_hips_list_picks_from_rocrs(monkeypatch, vendor, lists, devices):
    monkeypatch.setattr(_job, "_DRIVERS", {vendor: os.devnull})
    environ = {f"{name}_VISIBLE_DEVICES": listed for name, listed in lists.items()}
    assert describe_job(environ).get("stepring.visible_devices") == devices


@pytest.mark.parametrize(
    "name", ["MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK", "JSM_NAMESPACE_LOCAL_RANK"]
)
def test_an_mpis_local_rank_beats_that_of_the_slurm_task_around_it(name):
    assert describe_job(STEP | {name: "3"})["stepring.local_rank"] == "3"


@pytest.mark.parametrize(
    ("binding", "tasks", "devices", "device"),
    [
        ({"SLURM_GPUS_PER_TASK": "1"}, "4", "0", "unknown"),
        ({"SLURM_TRES_PER_TASK": "cpu=2,gres/gpu=1"}, "1,2(x3)", "0", "unknown"),
        ({"SLURM_GPUS_PER_TASK": "1"}, "4", "GPU-aa11", "0"),
        ({"SLURM_GPUS_PER_TASK": "2"}, "1(x4)", "0,1", "0"),
        ({"SLURM_TRES_PER_TASK": "cpu=2"}, "4", "0,1", "0"),
    ],
)
def test_a_task_that_numbers_its_own_gpus_has_no_known_device(binding, tasks, devices, device):
    environ = STEP | binding | {"SLURM_STEP_TASKS_PER_NODE": tasks, "CUDA_VISIBLE_DEVICES": devices}
    with placed(device=0):
        assert describe_job(environ)["stepring.device"] == device


def test_a_frameworks_placement_beats_the_environments_while_it_lasts():
    os.environ.update(STEP)
    with placed(local_rank=1, device=3):
        stepring.start().close()
    (resource,) = resources_of()
    told = [resource[f"stepring.{key}"] for key in ("local_rank", "device", "world_size")]
    assert told == ["1", "3", "4"]
    assert "stepring.device" not in describe_job(STEP)


@pytest.mark.parametrize(("nodes", "partition"), [("node2", "gpu"), ("node[1-2]", "cpu,gpu")])
def test_a_step_across_components_is_not_all_put_in_the_last_ones_partition(nodes, partition):
    environ = STEP | {
        "SLURM_JOB_NODELIST": nodes,
        "SLURM_JOB_NODELIST_HET_GROUP_0": "node1",
        "SLURM_JOB_NODELIST_HET_GROUP_1": "node2",
        "SLURM_JOB_PARTITION": "gpu",
        "SLURM_JOB_PARTITION_HET_GROUP_0": "cpu",
        "SLURM_JOB_PARTITION_HET_GROUP_1": "gpu",
    }
    assert describe_job(environ)["slurm.partition"] == partition


def test_outside_a_job_there_is_no_slurm_attribute():
    assert not any("slurm" in key for key in describe_job({"SLURM_CLUSTER_NAME": "login"}))


def test_huge_or_undecodable_variables_stop_no_recording_and_the_users_attributes_win():
    junk = "\udcff" * 30_000
    os.environ.update(STEP, SLURMD_NODENAME=junk, CUDA_VISIBLE_DEVICES=f"0,{junk}")
    os.environ["OTEL_RESOURCE_ATTRIBUTES"] = "slurm.job.id=5_2"
    stepring.start().close()
    (resource,) = resources_of()
    assert resource["slurm.node"] == "?" * 128
    assert resource["stepring.visible_devices"] == "0"
    assert resource["slurm.job.id"] == "5_2"
    assert resource["stepring.pid_namespace"] == os.readlink("/proc/self/ns/pid")


def test_the_attributes_arrive_through_serve():
    os.environ.update(STEP)
    with serve_process() as server:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = server.http
        os.environ["OTEL_EXPORTER_OTLP_PROTOCOL"] = "http/protobuf"
        stepring.start().close()
        (resource,) = resources_of("served/slurm-7")
    assert resource.items() >= PLACE.items()


def test_metrics_keep_their_resource_across_requeues_steps_and_ranks():
    later = {"SLURM_RESTART_COUNT": "1", "SLURM_STEP_ID": "3", "SLURM_LOCALID": "1"}
    resources = []
    for environ in (STEP, STEP | later | {"CUDA_VISIBLE_DEVICES": "1"}):
        with Collector("http/protobuf") as collector:
            run_script("import stepring; stepring.start()", env=environ | collector.environ)
            resources.append(collector.wait_for(lambda: collector.metrics)[-1].resource)
    assert resources[0] == resources[1]
    assert resources[0].items() >= PLACE.items()
