"""Jobs on a real Slurm cluster."""

import sys
from pathlib import Path

import pytest

import stepring
from support.collector import Collector
from support.processes import json_lines, run_stepring, torchrun, wait_until, write_script
from support.slurm import CLUSTER, NODE, PARTITION, slurm_cluster

STEPRING_RUN = f"{sys.executable} -m stepring run --"

# It saves after every fifth step. Unless it has resumed, it stays in step 8 until it is ended.
TRAINING = """
    import os, signal, sys, time, stepring
    from pathlib import Path

    if "--handle" in sys.argv:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    task = os.environ.get("RANK") or os.environ["SLURM_PROCID"]
    saved = Path(f"checkpoint-{os.environ['SLURM_JOB_ID']}-{task}")
    first = int(saved.read_text()) if saved.exists() else 0
    with stepring.start() as recorder:
        for step in range(first, 12):
            with recorder.span("BATCH", step=step):
                if step == 8 and first == 0 and "--finish" not in sys.argv:
                    Path(f"waiting-{task}").touch()
                    time.sleep(600)
            if step % 5 == 4:
                with recorder.checkpoint():
                    saved.write_text(str(step + 1))
    """


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture
def train(slurm):
    yield f"{sys.executable} {write_script(TRAINING)}"
    slurm.run("scancel", f"--partition={PARTITION}")
    slurm.wait()


def wait_for_step_8():
    wait_until(lambda: len(list(Path().glob("waiting-*"))) == 2, timeout=60)


def report(job):
    return stepring.open_run(f"stepring-runs/slurm-{job}").report()


def processes(run):
    """The first event line of each, which has its resource."""
    lines = run_stepring("export", run, "--format=jsonl", "--output=-").stdout
    return [line for line in json_lines(lines) if "resource" in line]


def test_a_requeued_job_is_one_run_of_two_attempts_with_its_lost_steps(slurm, train):
    with slurm.network(), Collector("http/protobuf") as collector:
        job = slurm.submit(f"srun {train}", "--ntasks=2", env=collector.environ)
        wait_for_step_8()
        collector.wait_for(lambda: collector.logs)
        slurm.requeue(job)
        slurm.wait()
        collector.wait_for(lambda: collector.metrics)

    assert [path.name for path in Path("stepring-runs").iterdir()] == [f"slurm-{job}"]
    found = report(job)
    assert (found["state"], found["uses"], found["attempts"]) == ("finished", 1, 2)
    assert [(row["rank"], row["batches"]) for row in found["per_rank"]] == [(0, 15), (1, 15)]
    assert found["complete"]
    (fault,) = found["faults"]
    assert (fault["kind"], fault["step"], fault["open_spans"]) == ("killed", 8, ["BATCH"])
    assert fault["lost_steps"] == 3  # 5, 6 and 7
    assert fault["downtime_s"] > 0

    lasting = {
        "slurm.cluster": CLUSTER,
        "slurm.job.id": job,
        "slurm.partition": PARTITION,
        "slurm.node": NODE,
    }
    for record in collector.logs + collector.spans + collector.metrics:
        assert record.resource.items() >= lasting.items()
    assert len({frozenset(each.resource.items()) for each in collector.metrics}) == 1
    keys = ("rank", "local_rank", "world_size", "slurm.restart_count")
    assert {tuple(log.resource[f"stepring.{key}"] for key in keys) for log in collector.logs} == {
        (rank, str(rank), "2", restarts) for rank in (0, 1) for restarts in "01"
    }


@pytest.mark.parametrize(
    ("launch", "ending"),
    [
        ("srun {train} --handle", "stopped"),
        pytest.param(f"{STEPRING_RUN} srun {{train}}", "killed", marks=pytest.mark.stress),
        pytest.param(f"srun {STEPRING_RUN} {{train}}", "killed", marks=pytest.mark.stress),
    ],
    ids=["handled", "run-srun", "srun-run"],
)
def test_a_cancelled_job_keeps_its_last_events(slurm, train, launch, ending):
    job = slurm.submit(launch.format(train=train), "--ntasks=2")
    wait_for_step_8()
    slurm.run("scancel", job)
    slurm.wait()
    found = report(job)
    assert [(row["state"], row["batches"]) for row in found["per_rank"]] == [(ending, 8)] * 2
    assert [fault["kind"] for fault in found["faults"]] == ["killed"] * (ending == "killed")
    assert found["complete"]


def test_each_task_of_an_array_is_a_run_and_a_lone_process_expects_no_peers(slurm, train):
    array = slurm.submit(f"{train} --finish", "--array=3,4", "--ntasks=2")
    slurm.wait()
    tasks = []
    for run in Path("stepring-runs").iterdir():
        (process,) = processes(run)
        resource = process["resource"]
        assert run.name == f"slurm-{resource['slurm.job.id']}"
        assert "stepring.world_size" not in resource
        tasks.append((resource["slurm.array.job.id"], resource["slurm.array.task.id"]))
    assert sorted(tasks) == [(array, "3"), (array, "4")]


def test_steps_are_attempts_if_they_resume_and_uses_if_they_begin_again(slurm, train):
    step = f"{train} --finish"
    script = f"srun -n1 {step}; rm checkpoint-*; {STEPRING_RUN} srun {step}; srun {step}"
    job = slurm.submit(script, "--ntasks=2")
    slurm.wait()
    found = report(job)
    assert (found["uses"], found["attempts"], found["faults"]) == (2, 2, [])
    assert Path("slurm.out").read_text().count(f"slurm-{job}") == 1  # the printed report
    resources = [each["resource"] for each in processes(f"stepring-runs/slurm-{job}")]
    sizes = {(each["stepring.slurm.step.id"], each["stepring.world_size"]) for each in resources}
    assert sizes == {("0", "1"), ("1", "2"), ("2", "2")}


@pytest.mark.stress
def test_torchrun_within_one_task_gives_the_ranks_and_their_number(slurm, train):
    job = slurm.submit(" ".join(["srun", *torchrun(train.split()[-1], "--finish")]), "--ntasks=1")
    slurm.wait()
    found = processes(f"stepring-runs/slurm-{job}")
    assert sorted(each["rank"] for each in found) == [0, 1]
    for each in found:
        assert each["resource"]["stepring.world_size"] == "2"
        assert each["resource"]["stepring.local_rank"] == str(each["rank"])
