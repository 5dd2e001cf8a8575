"""Gives each test a clean environment of its own, and fails one that leaves anything behind."""

import gc
import os
import shutil
import tempfile
import time
from pathlib import Path

import hypothesis
import pytest

from stepring import _warn
from stepring.recording import current_recorder
from support.processes import helpers

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

INHERITED = (
    *("STEPRING_", "_STEPRING_", "OTEL_", "HYPERPOD_", "SLURM_", "TORCHELASTIC_"),
    *("PBS_", "LSB_", "SGE_", "PET_", "PMIX_", "TRAINING_JOB_NAME", "JENKINS_URL"),
)
INHERITED_NAMES = ("JOB_NAME", "RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE")
SLOWEST_FIRST = (
    "test_keras",
    "test_abort",
    "test_stacks",
    "test_saves",
    "test_real_causes",
    "test_abort",
    "test_injection",
    "test_collectives",
    "test_auto_frameworks",
    "test_lightning_ranks",
    "test_real_jobs",
    "test_examples",
    "test_auto_torch",
    "test_torchrun",
    "test_packaging",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Slow files begin first, so that no worker is left with one at the end."""
    places = {name: place for place, name in enumerate(SLOWEST_FIRST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking, again and again, the frameworks that we import."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def shm_dir(tmp_path, monkeypatch):
    """The test's own shared-memory directory. Its working directory is `tmp_path`."""
    environment = dict(os.environ)
    for name in environment:
        if name.startswith(INHERITED) or name in INHERITED_NAMES:
            del os.environ[name]
    directory = Path(tempfile.mkdtemp(prefix="test-stepring-", dir="/dev/shm"))
    os.environ.update(STEPRING_SHM_DIR=str(directory), GLOO_SOCKET_IFNAME="lo")
    os.environ["STEPRING_PAUSES"] = "false"  # a collection can come at any time; see `pauses`
    os.environ["STEPRING_STACKS"] = "false"  # and so can a stall; see `stacks`
    # To fake stat, libfaketime takes a lock among processes, which one that exits can leave held.
    os.environ["NO_FAKE_STAT"] = "1"
    monkeypatch.chdir(tmp_path)
    _warn._given.clear()

    yield directory

    left_open = current_recorder()
    if left_open is not None:
        left_open._release(None, everyone=True)
    deadline = time.monotonic() + 12
    # A helper that is only just starting cannot be found yet, but its file can.
    while ((running := helpers(tmp_path)) or os.listdir(directory)) and time.monotonic() < deadline:
        time.sleep(0.02)
    for process in running:
        process.kill()
    files = os.listdir(directory)
    shutil.rmtree(directory)
    monkeypatch.undo()
    os.environ.clear()
    os.environ.update(environment)
    assert (left_open, running, files) == (None, [], []), "the test left these behind"


@pytest.fixture
def pauses(shm_dir):
    """Has collections and compiles recorded, as they are by default."""
    del os.environ["STEPRING_PAUSES"]


@pytest.fixture
def stacks(shm_dir):
    """Has Python stacks taken, as they are by default."""
    del os.environ["STEPRING_STACKS"]


@pytest.fixture(params=["grpc", "http/protobuf"])
def protocol(request):
    return request.param


@pytest.fixture
def collector(protocol):
    """A test that takes this runs once on each transport."""
    from support.collector import Collector

    with Collector(protocol) as collector:
        yield collector
