"""What the Lightning callback adds to a batch.

A real batch varies by more than the whole gate. So the gate is on the calls of one batch, in
Lightning's order, on a Trainer whose training and optimizer steps do nothing. A real `fit` also
pays for dispatching to one more callback, and gives a figure.
"""

import functools
import time

import lightning
import numpy as np
import pytest
import torch

from benchmarks.gates import Gate, Work, added_costs
from stepring.adapters.lightning import StepringCallback

BATCHES = 50_000
FITS, BATCHES_IN_FIT, BATCHES_IN_ROUND = 40, 200, 10
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


class IdleStrategy(lightning.pytorch.strategies.SingleDeviceStrategy):
    def training_step(self, batch):
        pass

    def optimizer_step(self, optimizer, closure):
        closure()


def batches_with(name, callback):
    module = lightning.LightningModule()
    trainer = lightning.Trainer(
        strategy=IdleStrategy(), accelerator="cpu", callbacks=[callback], **QUIET
    )
    strategy, epoch_loop = trainer.strategy, trainer.fit_loop.epoch_loop
    strategy.connect(module)
    epoch_loop.on_run_start = lambda: None  # there is no loader to start
    callback.setup(trainer, module, "fit")
    callback.on_train_start(trainer, module)
    epoch_loop.on_run_start()

    def closure():
        strategy.training_step(None)
        callback.on_before_backward(trainer, module, None)
        callback.on_after_backward(trainer, module)
        callback.on_before_optimizer_step(trainer, module, None)

    def loop(count):
        for index in range(count):
            epoch_loop._on_before_fetch()
            epoch_loop._on_after_fetch()
            callback.on_train_batch_start(trainer, module, None, index)
            strategy.optimizer_step(None, closure)
            callback.on_train_batch_end(trainer, module, None, None, index)
            epoch_loop.batch_progress.total.processed += 1

    return Work(name, loop, BATCHES), lambda: callback.teardown(trainer, module, "fit")


class OneWeight(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1, bias=False)
        self.times = []

    def training_step(self, batch):
        self.times.append(time.perf_counter_ns())
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-6)


def time_fit(*kinds):
    """The nanoseconds of a batch, in the best round of a `fit` with callbacks of these kinds."""
    module, callbacks = OneWeight(), [kind() for kind in kinds]
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=callbacks, enable_model_summary=False, **QUIET
    )
    trainer.fit(module, torch.utils.data.DataLoader([torch.ones(1)] * BATCHES_IN_FIT))
    return np.diff(module.times[::BATCHES_IN_ROUND]).min() / BATCHES_IN_ROUND


def assert_recorded(report, batches):
    counts = {row["name"]: row["count"] for row in report["spans"]}
    names = ("DATA", "BATCH", "FORWARD", "BACKWARD", "OPTIMIZER")
    assert {name: counts.get(name) for name in names} == dict.fromkeys(names, batches)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_callback_through_the_trainer(recorder, journalled, clock_call, show):
    timers = {
        "no callback": time_fit,
        "none again (the control)": time_fit,
        "an empty callback": functools.partial(time_fit, lightning.Callback),
        "StepringCallback": functools.partial(time_fit, StepringCallback),
    }
    show(*added_costs("A real batch of Lightning's Trainer", timers, clock_call, FITS))
    assert_recorded(journalled(), FITS * BATCHES_IN_FIT)


def test_callback_with_the_work_taken_out(recorder, journalled, measure, sdk_span, clock_call):
    empty, _ = batches_with("empty callback", lightning.Callback())
    work, tear_down = batches_with("Lightning callback, a batch with no work", StepringCallback())
    try:
        done = measure(work, Gate(sdk_span, 1 / 4), Gate(clock_call), over=empty)
    finally:
        tear_down()
    assert_recorded(journalled(), done)
