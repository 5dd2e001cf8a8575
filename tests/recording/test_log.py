"""`Recorder.log` takes any value, and never raises or waits."""

import gc
import json
import types
import weakref
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter

import stepring
from support.journal import own_events
from support.processes import run_script, warnings_in


def logged(recorder):
    recorder.flush()
    events = own_events(recorder.path)
    return [(each["step"], each["attributes"]) for each in events if each["event"] == "METRICS"]


def test_values_are_for_the_latest_batch_or_the_step_given():
    with stepring.start() as recorder:
        recorder.step = 7
        with recorder.span("BATCH"):
            recorder.log(samples=4)
        recorder.log(loss=0.5)
        recorder.log(3, loss=0.25)
        recorder.log(step=4, loss=1)
        recorder.log()
    assert logged(recorder) == [
        (7, {"samples": 4}),
        (7, {"loss": 0.5}),
        (3, {"loss": 0.25}),
        (4, {"loss": 1}),
    ]


class Subclass(torch.Tensor):
    pass


def test_every_kind_of_number_is_recorded_at_once(capfd):
    weight = torch.nn.Parameter(torch.tensor(2.0))
    values = [True, np.bool_(True), np.int8(3), np.float16(0.5), np.array([[4]]), np.array(1.5)]
    values += [Fraction(1, 4), Decimal("0.5"), 1 << 70, weight, weight * 2, torch.tensor([7])]
    values += [
        torch.tensor(True),
        torch.ones(1, dtype=torch.bfloat16),
        weight.as_subclass(Subclass),
    ]
    with stepring.start() as recorder:
        for value in values:
            recorder.log(x=value)
    numbers = [each["x"] for _, each in logged(recorder)]
    assert numbers == [1, 1, 3, 0.5, 4, 1.5, 0.25, 0.5, 2.0**70, 2, 4, 7, 1, 1, 2]
    assert not any(isinstance(each, bool) for each in numbers)
    assert capfd.readouterr().err == ""


def test_what_is_no_number_is_warned_of_once_and_counted(capfd):
    values = ["3", None, [1], 1j, object(), np.ones(2), np.array("a"), torch.ones(2), torch.ones(0)]
    values += [torch.ones((), device="meta"), torch.ones(1, dtype=torch.complex64)]
    with stepring.start() as recorder:
        for value in values * 2:
            recorder.log(bad=value, good=1)
        assert recorder.stats()["bad_attributes"] == 2 * len(values)
    assert [each for _, each in logged(recorder)] == [{"good": 1}] * 2 * len(values)
    (warning,) = warnings_in(capfd.readouterr().err)
    assert "'bad' given to log() was left out, as it is of type str" in warning


def test_a_value_that_is_left_out_is_not_kept_until_a_collection():
    with stepring.start() as recorder:
        losses = torch.ones(2, requires_grad=True) * 2
        kept = weakref.ref(losses)
        recorder.log(loss=losses)
        del losses
        assert kept() is None


def test_a_mode_that_refuses_to_read_a_tensor_raises_nothing():
    loss = torch.ones(())
    with stepring.start() as recorder:
        recorder.log(loss=loss)
        with torch._subclasses.FakeTensorMode():
            recorder.log(loss=loss)
        assert recorder.stats()["bad_attributes"] == 1


def test_a_loss_that_is_not_finite_leaves_the_json_valid():
    with stepring.start() as recorder:
        for loss in (2.0, float("inf"), 1.0, 10**400, torch.tensor(float("nan"))):
            with recorder.span("BATCH"):
                recorder.log(loss=loss, tokens=loss, huge=1.7e308)
    report = stepring.open_run(recorder.path).report()
    json.dumps(report, allow_nan=False)
    expected = {"first": 2, "last": None, "min": 1, "max": 2, "first_nonfinite_step": 1}
    assert (report["readings"]["loss"], report["throughput"]["tokens"]) == (expected, 3)


def test_a_closed_or_disabled_recorder_does_not_look_at_values(capfd):
    with stepring.start(disabled=True) as disabled:
        disabled.log(loss="text")
    assert capfd.readouterr().err == ""
    with stepring.start() as recorder:
        pass
    recorder.log(loss="text", samples=1)
    (warning,) = warnings_in(capfd.readouterr().err)
    assert "closed" in warning
    assert logged(recorder) == []


class OnDevice(torch.Tensor):
    """Stands for a CUDA tensor: it can only be copied in the background."""

    is_cpu, is_cuda = False, True

    def item(self):
        raise AssertionError("this would wait")

    def to(self, where, *, non_blocking):
        assert (where, non_blocking, self.requires_grad) == ("cpu", True, False)
        return self.as_subclass(torch.Tensor).clone()


@pytest.fixture
def device(monkeypatch):
    """Has `done` of the events that were recorded on it behind it."""
    state = types.SimpleNamespace(recorded=0, done=0, capturing=False)

    class Event:
        def record(self, stream):
            self.place = state.recorded = state.recorded + 1

        def query(self):
            assert not state.capturing
            return self.place <= state.done

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.capturing)
    return state


def test_a_value_on_a_device_is_read_later_under_the_step_that_made_it(device, capfd):
    weight = torch.ones((), requires_grad=True)
    with stepring.start() as recorder:
        for step in range(5):
            with recorder.span("BATCH"):
                loss = (weight * step).as_subclass(OnDevice)
                recorder.log(loss=loss)
            device.done = step - 1
        kept = weakref.ref(loss)
        del loss
        gc.collect()
        assert kept() is None
        assert logged(recorder) == [(0, {"loss": 0}), (1, {"loss": 1})]
        device.done = 4
    assert logged(recorder) == [(step, {"loss": step}) for step in range(4)]
    (warning,) = warnings_in(capfd.readouterr().err)
    assert warning.startswith("stepring: 1 of the values")


@pytest.mark.parametrize("kind", [torch.Tensor, OnDevice])
def test_what_is_logged_in_a_validation_is_kept_apart_from_training(kind, device):
    def log(tokens, loss):
        with recorder.span("BATCH"):
            values = {"tokens": torch.tensor(tokens), "loss": torch.tensor(loss)}
            device.done = device.recorded  # so each is read by the next call
            recorder.log(**{name: each.as_subclass(kind) for name, each in values.items()})

    with stepring.start() as recorder:
        for loss in (3.0, 2.0):
            log(10, loss)
            with recorder.span("VALIDATION"):
                for _ in range(6):
                    log(1000, float("nan") if loss == 2 else 9.0)
        device.done = device.recorded
    report = stepring.open_run(recorder.path).report()
    assert (report["throughput"]["tokens"], report["throughput"]["notes"]) == (20, [])
    readings = {name: (each["max"], each["last"]) for name, each in report["readings"].items()}
    assert readings == {"loss": (3, 2), "validation_loss": (9, None)}
    assert "diverged" not in [each["type"] for each in report["findings"]]


def test_nothing_is_asked_of_a_device_while_it_captures_a_graph(device, capfd):
    with stepring.start() as recorder:
        recorder.log(0, loss=torch.ones(1).as_subclass(OnDevice))
        device.capturing, device.done = True, 1
        recorder.log(1, loss=torch.ones(1).as_subclass(OnDevice))
        device.capturing = False
    assert (logged(recorder), device.recorded) == ([(0, {"loss": 1})], 1)
    assert "CUDA graph" in capfd.readouterr().err


def test_torch_compile_neither_breaks_a_graph_nor_compiles_again():
    torch.compiler.reset()
    counter = CompileCounter()
    with stepring.start() as recorder:

        def step(x):
            loss = x.sin().sum()
            recorder.log(loss=loss, samples=x.shape[0])
            return loss

        compiled = torch.compile(step, backend=counter, fullgraph=True)
        for number in range(3):
            with recorder.span("BATCH"):
                recorder.log(outside=compiled(torch.zeros(2)) + number)
    assert counter.frame_count == 1
    assert logged(recorder) == [(number, {"outside": number}) for number in range(3)]


def test_jax_arrays_and_dtensors_are_read_only_where_no_wait_is_needed():
    source = """
        import jax, stepring, torch, torch.distributed as dist
        from torch.distributed.tensor import DTensor, Partial, Replicate, init_device_mesh

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        mesh = init_device_mesh("cpu", (1,))
        with stepring.start(run="job") as recorder:
            recorder.log(0, whole=DTensor.from_local(torch.tensor(2.0), mesh, [Replicate()]))
            recorder.log(0, part=DTensor.from_local(torch.tensor(2.0), mesh, [Partial()]))
            recorder.log(1, array=jax.numpy.ones(()).block_until_ready(), many=jax.numpy.ones(2))
            jax.jit(lambda x: recorder.log(traced=x))(1.0)
            recorder.log(2, deleted=(array := jax.numpy.ones(())))
            array.delete()
            recorder.log(3, deleted=array)
            print(recorder.stats()["bad_attributes"])
        dist.destroy_process_group()
    """
    result = run_script(source, env={"JAX_PLATFORMS": "cpu"})
    (warning,) = warnings_in(result.stderr)
    assert "'part'" in warning
    readings = stepring.open_run("stepring-runs/job").report()["readings"]
    assert {name: each["last"] for name, each in readings.items()} == {"whole": 2, "array": 1}
    assert result.stdout == "5\n"
