"""The Ray Train callback, on Ray's real worker and context. No cluster is ever started."""

import os
import threading
from types import SimpleNamespace

import pytest

import support.ray_import  # noqa: F401

# isort: split
import ray
import ray.train
from ray.train import CheckpointUploadMode
from ray.train.v2._internal.execution import callback as hooks
from ray.train.v2._internal.execution import context
from ray.train.v2._internal.metrics import base as run_tags
from ray.train.v2._internal.metrics import worker as worker_tags

import stepring
from stepring.adapters import ray as adapter
from stepring.adapters.ray import StepringCallback
from support.journal import events, own_events, spans
from support.ray_worker import Worker, without_a_cluster


@pytest.fixture(autouse=True)
def _no_cluster(monkeypatch):
    without_a_cluster(monkeypatch)


@pytest.fixture
def checkpoint(tmp_path):
    (tmp_path / "local").mkdir()
    (tmp_path / "local" / "weights").write_text("1")
    return ray.train.Checkpoint.from_directory(tmp_path / "local")


def outcomes(path):
    return sorted((name, status) for name, _, status in spans(path))


def named(path, name):
    return [event for event in own_events(path) if event["event"] == name]


def report(path):
    return stepring.open_run(path).report()


def fail(*_, **__):
    raise ValueError("broken")


def test_reports_give_rays_three_times_in_the_programs_recorder(tmp_path, checkpoint):
    def train():
        recorder = stepring.start()  # never closed, and Ray runs no exit handler
        for carried in (None, checkpoint):
            with recorder.span("BATCH"):
                pass
            ray.train.report({"loss": 1}, carried)

    worker = Worker(tmp_path, StepringCallback(), StepringCallback(), rank=3)
    assert worker.train(train) is None

    assert worker.path == str(tmp_path / "stepring-runs" / "tuning")
    assert spans(worker.path) == [
        ("BATCH", 0, "ok"),
        ("RAY_REPORT", 0, "ok"),
        ("RAY_CHECKPOINT_SYNC", 0, "ok"),
        ("BATCH", 1, "ok"),
        ("CHECKPOINT", 1, "ok"),
        ("RAY_REPORT", 1, "ok"),
        ("RAY_CHECKPOINT_SYNC", 1, "ok"),
        ("RAY_CHECKPOINT_TRANSFER", 1, "ok"),
    ]
    [saved] = named(worker.path, "CHECKPOINT_SAVED")
    assert os.listdir(saved["attributes"]["path"]) == ["weights"]
    assert (report(worker.path)["state"], report(worker.path)["ranks"]) == ("finished", [3])
    assert worker.reports.qsize() == 2


@pytest.mark.parametrize("actor", [None, "a1b2"])
def test_the_process_has_rays_tags(tmp_path, monkeypatch, actor):
    if actor is not None:
        runtime = SimpleNamespace(get_actor_id=lambda: actor)
        monkeypatch.setattr(ray, "get_runtime_context", lambda: runtime)
        monkeypatch.setattr(ray, "is_initialized", lambda: True)
    worker = Worker(tmp_path, StepringCallback(run="mine"), rank=1)
    with stepring.start() as recorder:
        resource = recorder._config.resource
    worker.train(lambda: None)

    assert os.path.basename(worker.path) == "mine"
    assert resource == {
        run_tags.RUN_NAME_TAG_KEY: "tuning",
        run_tags.RUN_ID_TAG_KEY: worker.run.run_id,
        worker_tags.WORKER_WORLD_RANK_TAG_KEY: "1",
    } | ({} if actor is None else {worker_tags.WORKER_ACTOR_ID_TAG_KEY: actor})


def test_the_process_has_the_contexts_local_rank_and_world_size(tmp_path):
    worker = Worker(tmp_path, StepringCallback(), rank=5, local_rank=1, world_size=8)
    worker.train(lambda: None)

    resource = events(worker.path)[0]["resource"]
    assert (resource["stepring.local_rank"], resource["stepring.world_size"]) == ("1", "8")


@pytest.mark.parametrize("workers_own", [False, True])
def test_the_directory_is_the_drivers_unless_the_worker_has_one(tmp_path, monkeypatch, workers_own):
    callback = StepringCallback()
    (tmp_path / "session").mkdir()
    monkeypatch.chdir(tmp_path / "session")
    if workers_own:
        monkeypatch.setenv("STEPRING_DIR", str(tmp_path / "own"))
    worker = Worker(tmp_path, callback)
    worker.train(lambda: None)

    assert worker.path == str(tmp_path / ("own" if workers_own else "stepring-runs") / "tuning")


@pytest.mark.parametrize("status", ["ok", "failed"])
def test_a_background_upload_outlasts_its_report(tmp_path, checkpoint, status):
    trained_on = threading.Event()

    def upload(local, name):
        assert trained_on.wait(60)
        if status == "failed":
            fail()
        return worker.context.storage_context.persist_current_checkpoint(local, name)

    def train():
        ray.train.report({}, checkpoint, None, CheckpointUploadMode.ASYNC, None, upload)
        stepring.start().emit("TRAINED_ON")
        trained_on.set()

    worker = Worker(tmp_path, StepringCallback())
    worker.train(train)

    assert outcomes(worker.path) == [
        ("CHECKPOINT", "ok"),
        ("CHECKPOINT_ASYNC", status),
        ("RAY_CHECKPOINT_SYNC", "ok"),
        ("RAY_CHECKPOINT_TRANSFER", status),
        ("RAY_REPORT", "ok"),
    ]
    order = ("CHECKPOINT_SYNC_END", "TRAINED_ON", "CHECKPOINT_ASYNC_END")
    times = [named(worker.path, name)[0]["time_ns"] for name in order]
    assert times == sorted(times)
    assert len(named(worker.path, "CHECKPOINT_SAVED")) == (status == "ok")
    assert report(worker.path)["state"] == ("finished" if status == "ok" else "failed")


def test_a_failed_upload_fails_its_checkpoint_and_reaches_ray(tmp_path, checkpoint):
    worker = Worker(tmp_path, StepringCallback())
    error = worker.train(lambda: ray.train.report({}, checkpoint, checkpoint_upload_fn=fail))

    assert "ValueError: broken" in str(error)
    failed = [name for name, status in outcomes(worker.path) if status == "failed"]
    assert failed == ["CHECKPOINT", "RAY_CHECKPOINT_TRANSFER", "RAY_REPORT"]
    assert len(named(worker.path, "EXCEPTION_DETECTED")) == 1
    assert named(worker.path, "CHECKPOINT_SAVED") == []


def test_a_report_that_ray_drops_is_a_skipped_checkpoint(tmp_path, checkpoint):
    def reset(**_):
        raise ray.exceptions.RayTaskError("sync", "", context.SynchronizationBarrierResetError())

    worker = Worker(tmp_path, StepringCallback(), barrier=reset)
    error = worker.train(lambda: ray.train.report({}, checkpoint, None, CheckpointUploadMode.ASYNC))

    assert error is None
    assert outcomes(worker.path) == [
        ("CHECKPOINT", "skipped"),
        ("RAY_CHECKPOINT_SYNC", "failed"),
        ("RAY_REPORT", "ok"),
    ]


def test_the_training_functions_exception_is_a_fault(tmp_path):
    worker = Worker(tmp_path, StepringCallback())
    worker.start(fail)
    worker.join()
    stepring.start().emit("POLLED")
    worker.actor.shutdown()

    assert [event["event"] for event in own_events(worker.path)] == ["EXCEPTION_DETECTED", "POLLED"]
    assert [fault["kind"] for fault in report(worker.path)["faults"]] == ["exception"]


def test_a_worker_shut_down_in_mid_training_is_stopped(tmp_path):
    killed = threading.Event()
    worker = Worker(tmp_path, StepringCallback())
    worker.start(lambda: killed.wait(60) and ray.train.report({}))
    worker.actor.shutdown()
    killed.set()
    worker.join()

    assert (report(worker.path)["state"], worker.runner.get_error()) == ("stopped", None)


def test_a_version_without_the_upload_method_gives_one_warning(tmp_path, monkeypatch, capsys):
    monkeypatch.delattr(context.TrainContext, "_upload_checkpoint")
    worker = Worker(tmp_path, StepringCallback())
    worker.train(lambda: ray.train.report({}, None, None, CheckpointUploadMode.NO_UPLOAD))

    assert capsys.readouterr().err.count("stepring: this version of Ray Train has no") == 1
    assert outcomes(worker.path) == [("RAY_CHECKPOINT_SYNC", "ok"), ("RAY_REPORT", "ok")]


def test_a_version_without_the_hooks_warns_and_is_still_a_callback(monkeypatch, capsys):
    monkeypatch.delattr(hooks, "TrainContextCallback")
    inert = type("Inert", adapter._ray_bases(), {})()

    assert ray.train.RunConfig(callbacks=[inert]).callbacks == [inert]
    assert capsys.readouterr().err.count("stepring: cannot record this version") == 1
