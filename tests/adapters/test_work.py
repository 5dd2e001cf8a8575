"""Samples, tokens and the loss, with no code. Keras's are in test_keras.py."""

import weakref
from collections import UserDict

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader, TensorDataset

import stepring
from stepring import _auto
from stepring.adapters.lightning import StepringCallback as LightningCallback
from stepring.adapters.transformers import StepringCallback as TrainerCallback
from stepring.recording import size_of_batch
from support import lightning_job, transformers_job
from support.journal import own_events

ROWS = torch.arange(20.0).reshape(10, 2) / 20


def floats(*shape):
    return torch.empty(shape, device="meta")


def ids(*shape):
    return floats(*shape).long()


def holding_itself():
    batch = {}
    return batch | {"batch": batch.setdefault("batch", batch)}


@pytest.mark.parametrize(
    ("batch", "batch_size", "expected"),
    [
        (floats(8, 3), 0, (8, 0)),
        ([floats(8, 3), ids(8), floats(), "name"], 8, (8, 0)),
        ({"image": np.zeros((5, 3)), "label": np.zeros(5)}, 8, (5, 0)),
        (UserDict(labels=ids(4), input_ids=ids(4, 16)), 4, (4, 64)),
        (({"input_ids": ids(4, 16)}, ids(4)), 0, (4, 64)),
        ((ids(4, 16), ids(4, 16)), 0, (4, 64)),
        ((ids(4, 16), ids(4)), 0, (4, 0)),  # these may be categories
        ({"input_ids": ids(1, 64), "position_ids": ids(1, 64)}, 4, (0, 64)),  # packed
        ((ids(35, 4), ids(35, 4)), 4, (0, 140)),  # with the sequence first
        ((ids(3, 4), ids(3, 4)), 4, (0, 12)),
        ((floats(100, 3), ids(2, 400)), 0, (0, 0)),  # a graph
        ([floats(3, 8, 8)] * 4, 4, (0, 0)),  # a list of images
        ([[floats(3, 8)], [{"boxes": floats(2, 4)}]], 1, (0, 0)),
        *((each, 0, (0, 0)) for each in (None, "text", [], {}, holding_itself(), floats(0, 2))),
    ],
)
def test_a_size_is_read_from_shapes_unless_they_leave_a_doubt(batch, batch_size, expected):
    assert size_of_batch(batch, batch_size) == expected


def inferred(path, name):
    events = [each["attributes"] for each in own_events(path) if each["event"] == "METRICS"]
    return [each[name] for each in events if name in each]


def record(loop, device="cpu"):
    with stepring.start(auto_instrument=True) as recorder:
        _auto._hooks.loop._models.optimizers.clear()  # of earlier tests
        model = torch.nn.Linear(2, 1, device=device)
        losses = list(loop(model, torch.optim.SGD(model.parameters(), lr=0.1)))
    return recorder.path, losses


def throughput(path):
    return stepring.open_run(path).report()["throughput"]


def learn(model, optimizer, x, backward=torch.Tensor.backward):
    loss = model(x).square().mean()
    backward(loss)
    optimizer.step()
    return loss.item()


def test_a_plain_loop_counts_training_and_not_validation():
    def loop(model, optimizer):
        for _ in range(2):
            for (x,) in DataLoader(TensorDataset(ROWS), 4):
                yield learn(model.train(), optimizer, x)
            for x in DataLoader(ROWS, 5):
                torch.no_grad()(model.eval())(x)

    path, losses = record(loop)
    assert (inferred(path, "samples"), inferred(path, "loss")) == ([4, 4, 2] * 2, losses)
    assert [throughput(path)[key] for key in ("samples", "tokens")] == [20, None]


def test_with_no_loader_the_models_arguments_are_counted_and_no_device_is_read(capfd):
    def loop(model, optimizer):
        for _ in range(3):
            model(floats(6, 2)).sum().backward()
            optimizer.step()
        return ()

    path, _ = record(loop, "meta")
    assert (inferred(path, "samples"), inferred(path, "loss")) == ([6] * 3, [])
    assert "stepring:" not in capfd.readouterr().err


def test_the_programs_own_count_replaces_ours():
    def loop(model, optimizer):
        for x in DataLoader(ROWS, 2):
            yield learn(model, optimizer, x)
            with stepring.start() as recorder:
                recorder.log(samples=100)

    found = throughput(record(loop)[0])
    assert (found["samples"], found["inferred"]) == (500, [])


def test_a_loss_is_taken_before_it_is_scaled_and_is_not_kept():
    def loop(model, optimizer):
        scaler = torch.amp.GradScaler("cpu")
        for x in DataLoader(ROWS, 5):
            loss = model(x).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            yield loss.item()
            kept, loss = weakref.ref(loss), None
            assert kept() is None

    path, losses = record(loop)
    assert inferred(path, "loss") == losses


@pytest.fixture
def accelerator():
    """Accelerate's state is global."""
    AcceleratorState._reset_state(reset_partial_state=True)
    yield Accelerator(cpu=True, gradient_accumulation_steps=2)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def test_accelerate_looks_ahead_and_divides_the_loss(accelerator):
    def loop(model, optimizer):
        model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(ROWS, 3))
        for _ in range(2):
            for x in loader:
                with accelerator.accumulate(model):
                    yield learn(model, optimizer, x, accelerator.backward)

    path, losses = record(loop)
    assert (inferred(path, "samples"), inferred(path, "loss")) == ([3, 3, 3, 1] * 2, losses)


def zipped(model, optimizer):
    for x, y in zip(DataLoader(ROWS, 2), DataLoader(ROWS, 2), strict=True):
        yield learn(model, optimizer, x + y)


def reused(model, optimizer):
    for x in DataLoader(ROWS, 5):
        yield from (learn(model, optimizer, part) for part in x.split(1))


@pytest.mark.parametrize("loop", [zipped, reused])
def test_batches_that_are_not_one_item_of_a_loader_have_no_rate(loop):
    assert throughput(record(loop)[0])["samples_per_s"] is None


def test_models_that_train_in_turn_have_no_one_loss():
    def loop(model, optimizer):
        other = torch.nn.Linear(2, 1)
        second = torch.optim.SGD(other.parameters(), lr=0.1)
        for x in DataLoader(ROWS, 2):
            yield learn(model, optimizer, x) + learn(other, second, x)

    path, _ = record(loop)
    assert (inferred(path, "samples"), inferred(path, "loss")) == ([2] * 5, [])


def test_lightning_gives_what_training_step_returned():
    losses, callback = [], LightningCallback()

    class Model(lightning_job.Model):
        def training_step(self, batch, batch_idx):
            losses.append((loss := self(batch)).item())
            return loss

    trainer = lightning_job.trainer(callback, accumulate_grad_batches=2)
    trainer.fit(Model(), DataLoader(ROWS, 4), DataLoader(ROWS, 5))
    assert (inferred(callback.path, "samples"), inferred(callback.path, "loss")) == (
        [4, 4, 2],
        losses,
    )


def test_what_a_validation_logs_does_not_replace_what_is_inferred_of_training():
    callback = LightningCallback()

    class Model(lightning_job.Model):
        def validation_step(self, batch, batch_idx):
            with stepring.start() as recorder:
                recorder.log(samples=1000, loss=99)

    trainer = lightning_job.trainer(callback, max_epochs=2, num_sanity_val_steps=0)
    trainer.fit(Model(), DataLoader(ROWS, 4), DataLoader(ROWS, 5))
    report = stepring.open_run(callback.path).report()
    assert (report["throughput"]["samples"], len(inferred(callback.path, "loss"))) == (20, 6)
    assert report["readings"]["loss"]["max"] < report["readings"]["validation_loss"]["max"] == 99


def test_a_trainers_losses_are_those_of_its_log():
    callback = TrainerCallback()
    options = {"gradient_accumulation_steps": 2, "logging_strategy": "steps", "logging_steps": 1}
    trainer = transformers_job.make_trainer(
        callback, batches=6, per_device_train_batch_size=2, **options
    )
    trainer.train()
    shown = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    assert inferred(callback.path, "loss") == pytest.approx(shown, rel=1e-3)
    found = throughput(callback.path)
    assert (found["samples"], found["tokens"], found["inferred"]) == (6, 24, ["samples", "tokens"])
