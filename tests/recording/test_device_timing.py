"""The option `device_timing`. The stand-in has no call that synchronises, so none can be made."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import stepring
from support.cuda import Cuda
from support.ddp import Job
from support.journal import events
from support.processes import run_script


def train(recorder, cuda, steps, *, blocking=True):
    def loader():
        for _ in range(steps):
            if blocking:
                cuda.copy_to_device()
            yield

    for _ in recorder.iterate(loader()):
        with recorder.span("BATCH"):
            for phase, seconds in (("FORWARD", 0.01), ("BACKWARD", 0.02)):
                with recorder.span(phase):
                    cuda.launch(seconds)
    if blocking:
        cuda.copy_to_device()


def device_times(path):
    return {e["step"]: e["attributes"] for e in events(path) if e["event"] == "DEVICE_TIME"}


@pytest.mark.parametrize("timed", [False, True])
def test_queued_work_is_charged_to_its_own_phase_and_not_to_the_next_wait(monkeypatch, timed):
    cuda = Cuda().install(monkeypatch)
    with stepring.start(device_timing=timed) as recorder:
        train(recorder, cuda, 25)
    report = stepring.open_run().report()
    assert report["time_s"]["input"] > 0.5  # the host's time is kept
    assert ("input_bound" in {each["type"] for each in report["findings"]}) is not timed
    assert report["diagnosis"]["device_time"] is timed
    if timed:
        assert list(device_times(recorder.path)) == list(range(1, 25))
        device = report["per_rank"][0]["device_time"]
        assert device["steps"] == 24
        assert 0.02 <= device["backward_s"] / 24 < 0.025
        assert cuda.events_made < 30  # they are used again


def test_steps_that_the_device_has_not_finished_are_not_waited_for(monkeypatch):
    cuda = Cuda().install(monkeypatch)
    cuda.launch(3600)
    with stepring.start(device_timing=True) as recorder:
        train(recorder, cuda, 1000, blocking=False)
    assert device_times(recorder.path) == {}
    assert cuda.events_made < 1000 * 8 / 2


def test_nothing_is_recorded_into_a_graph_that_is_being_captured(monkeypatch):
    cuda = Cuda().install(monkeypatch)
    with stepring.start(device_timing=True) as recorder:
        for step in range(6):
            with recorder.span("BATCH"):
                cuda.capturing = step == 2
                with recorder.span("FORWARD"):
                    pass
                cuda.capturing = False
    assert cuda.recorded_while_capturing == 0
    assert list(device_times(recorder.path)) == [1, 3, 4, 5]


def test_batches_inside_validation_are_part_of_it(monkeypatch):
    cuda = Cuda().install(monkeypatch)
    with stepring.start(device_timing=True) as recorder:
        train(recorder, cuda, 1)
        with recorder.span("VALIDATION"):
            train(recorder, cuda, 2)
        train(recorder, cuda, 1)
    (step,) = device_times(recorder.path).values()
    assert step["validation_ns"] >= 0.059e9


def test_a_device_that_the_program_does_not_use_is_left_alone(monkeypatch, capfd):
    cuda = Cuda().install(monkeypatch)
    cuda.reserved = 0
    with stepring.start(device_timing=True) as recorder:
        train(recorder, cuda, 120, blocking=False)
    assert cuda.events_made == 0
    assert capfd.readouterr().err.count("device_timing is on, but") == 1


def test_an_error_from_cuda_stops_the_timing_and_not_the_training(monkeypatch, capfd):
    cuda = Cuda().install(monkeypatch)
    cuda.Event.record = lambda self: time.sleep(-1)
    with stepring.start(device_timing=True) as recorder:
        train(recorder, cuda, 5, blocking=False)
    assert stepring.open_run().report()["metrics"]["training_batch_count"] == 5
    assert capfd.readouterr().err.count("device timing has stopped") == 1


def test_an_exception_from_a_signal_handler_is_the_programs(monkeypatch):
    def pre_empt(*_):
        raise RuntimeError("pre-empted")

    cuda = Cuda().install(monkeypatch)
    cuda.Event.record = lambda self: signal.raise_signal(signal.SIGUSR1)
    before = signal.signal(signal.SIGUSR1, pre_empt)
    with stepring.start(device_timing=True) as recorder, pytest.raises(RuntimeError, match="pre-"):
        train(recorder, cuda, 5)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("closer", ["parent", "child"])
def test_no_event_is_freed_in_a_forked_child(closer):
    script = f"""
        import gc, os, sys, types, stepring
        sys.path.append({str(Path(__file__).parents[1])!r})
        from support.cuda import Cuda
        gc.disable()
        cuda, parent, leave = Cuda(), os.getpid(), os._exit
        cuda.Event.__del__ = lambda self, pid=os.getpid: pid() == parent or leave(9)
        sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
        recorder = stepring.start(device_timing=True)
        for _ in range(5):
            with recorder.span("BATCH"):
                pass
        if {closer == "parent"}:
            recorder.close()
        if os.fork() == 0:
            recorder.close()
            del recorder
            gc.collect()
            sys.exit()
        print(cuda.events_made > 0, os.wait()[1])
    """
    assert run_script(script).stdout.split() == ["True", "0"]


def test_when_device_times_stop_coming_the_diagnosis_goes_on_in_host_time(tmp_path):
    job = Job(tmp_path, 1)
    for step in range(100):
        job.train([step], lambda rank, step, phase: 30 * (step == 60 and phase == "DATA"))
        if step < 30:
            job.emit(0, "DEVICE_TIME", step, forward_ns=90_000_000)
    job.finish()
    finding = stepring.open_run(tmp_path).report()["findings"][0]
    assert (finding["type"], finding["step"]) == ("stall", 60)


ON_A_GPU = """
import stepring, torch
torch.cuda.set_sync_debug_mode("error")
matrix = torch.ones(4096, 4096, device="cuda")
with stepring.start(device_timing=True) as recorder:
    for _ in range(30):
        with recorder.span("BATCH"), recorder.span("FORWARD"):
            matrix @ matrix
    torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
"""


@pytest.mark.gpu
def test_on_a_gpu_the_device_time_is_that_of_the_kernels():
    if not stepring.config._job.describe_job({}).get("stepring.accelerator"):
        pytest.skip("there is no GPU")
    subprocess.run([sys.executable, "-c", ON_A_GPU], check=True)
    report = stepring.open_run().report()
    (forward,) = (row for row in report["spans"] if row["name"] == "FORWARD")
    device = report["per_rank"][0]["device_time"]
    assert device["steps"] == 29
    assert device["forward_s"] / 29 > forward["p50_s"]
