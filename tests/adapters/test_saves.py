"""Checkpoints and resumes of plain PyTorch, Accelerate and Fabric, under `stepring run`."""

import contextlib
import fcntl
import sys

import pytest

import stepring
from stepring.adapters.torch._saved import fingerprint
from support import saving_job
from support.journal import spans
from support.processes import run_command, warnings_in

RUN = (sys.executable, "-m", "stepring", "run", "--")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    env = {"GLOO_SOCKET_IFNAME": "lo", "STEPRING_SAMPLE_INTERVAL": "0"}
    with contextlib.chdir(folder):
        result = run_command([*RUN, sys.executable, saving_job.__file__], env=env)
    assert all("no training was recorded" in each for each in warnings_in(result.stderr))  # its own
    return folder / "stepring-runs"


def steps(path):
    return [step for name, step, status in spans(path) if (name, status) == ("BATCH", "ok")]


@pytest.mark.parametrize(
    "name",
    ["renamed", "several_files", "only_weights", "uploaded", "sharded", "accelerated", "on_fabric"],
)
def test_a_killed_job_resumes_at_the_step_of_its_checkpoint(runs, name):
    report = stepring.open_run(runs / name).report()
    assert steps(runs / name) == [*range(11), *range(8, 12)]
    assert [(f["kind"], f["lost_steps"]) for f in report["faults"]] == [("killed", 3)]
    assert report["time_s"]["reprocessing"] > 0
    assert report["metrics"]["training_checkpoint_count"] == 3
    assert report["metrics"]["training_checkpoint_saved_count"] == 3


def test_the_upload_of_a_buffer_is_part_of_its_checkpoint(runs):
    table = stepring.open_run(runs / "uploaded").spans()
    seconds = table["duration_ns"][table["name"] == "CHECKPOINT"] / 1e9
    assert [each >= saving_job.UPLOAD_S for each in seconds] == [True] * 3


def test_the_files_of_one_checkpoint_add_up(runs):
    run = stepring.open_run(runs / "several_files")
    table = run.spans()
    files = table["duration_ns"][table["name"] == "CHECKPOINT"]
    (row,) = [each for each in run.report()["spans"] if each["name"] == "CHECKPOINT"]
    assert (len(files), row["count"], row["total_s"]) == (7, 3, pytest.approx(files.sum() / 1e9))


def test_lost_steps_are_unknown_after_a_checkpoint_that_was_not_seen_saved(runs):
    report = stepring.open_run(runs / "unseen").report()
    assert [fault["lost_steps"] for fault in report["faults"]] == [3, None]
    assert report["metrics"]["training_lost_step_count"] is None
    assert report["faults"][1]["reprocessing_s"] == 0


def test_the_weights_of_a_finished_training_are_no_resume(runs):
    assert steps(runs / "pretrained") == list(range(12))


@pytest.mark.parametrize(("name", "count"), [("copies", 0), ("streamed", 4)])
def test_a_stream_takes_a_checkpoint_and_a_copy_is_none(runs, name, count):
    report = stepring.open_run(runs / name).report()
    assert report["metrics"]["training_checkpoint_count"] == count
    assert report["metrics"]["training_batch_count"] == 12


def test_a_stream_keeps_its_lock():
    take = "import fcntl; fcntl.lockf(open('last.pt', 'ab'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    with open("last.pt", "wb") as stream:
        assert fingerprint(stream) is not None
        fcntl.lockf(stream, fcntl.LOCK_EX)
        fingerprint(stream)
        assert "BlockingIOError" in run_command([sys.executable, "-c", take], code=1).stderr
