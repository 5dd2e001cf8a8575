"""What the Lightning callback adds to a batch.

A real batch varies by more than the whole gate. So this makes the calls of one batch, in
Lightning's order, on a real Trainer whose training and optimizer steps do nothing.
"""

import lightning

from benchmarks.gates import Gate, Work
from stepring.adapters.lightning import StepringCallback

BATCHES = 50_000


class IdleStrategy(lightning.pytorch.strategies.SingleDeviceStrategy):
    def training_step(self, batch):
        pass

    def optimizer_step(self, optimizer, closure):
        closure()


def batches_with(name, callback):
    module = lightning.LightningModule()
    trainer = lightning.Trainer(
        strategy=IdleStrategy(),
        accelerator="cpu",
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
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


def test_callback(recorder, journalled, measure, sdk_span):
    empty, _ = batches_with("empty callback", lightning.Callback())
    work, tear_down = batches_with("Lightning callback, a batch", StepringCallback())
    try:
        done = measure(work, Gate(sdk_span, 1 / 4), over=empty)
    finally:
        tear_down()

    counts = {row["name"]: row["count"] for row in journalled()["spans"]}
    names = ("DATA", "BATCH", "FORWARD", "BACKWARD", "OPTIMIZER")
    assert {name: counts.get(name) for name in names} == dict.fromkeys(names, done)
