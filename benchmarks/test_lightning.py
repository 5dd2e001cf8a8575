"""What the Lightning callback adds to a batch.

A real `fit` pays for dispatching to one more callback, so its yardstick is an empty callback. The
other test makes the calls of one batch, in Lightning's order, on a Trainer whose steps do nothing.
"""

import contextlib
import multiprocessing
import time

import lightning
import pytest
import torch

import stepring
from benchmarks.gates import Gate, Work, added_table, best_costs
from stepring.adapters.lightning import StepringCallback

BATCHES = 50_000
ROUNDS, BATCHES_IN_ROUND = 1500, 5
BATCHES_IN_TURN = BATCHES_IN_ROUND + 3  # the first ones warm the caches
LIMIT = 1.2  # times what an empty callback adds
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
    """It trains for a round at each turn that it is given, so that fits share the same noise."""

    def __init__(self, turns):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1, bias=False)
        self.turns, self.marks = turns, []

    def training_step(self, batch):
        marks = self.marks
        marks.append(time.perf_counter_ns())
        if len(marks) == BATCHES_IN_TURN:
            self.turns.send((marks[-1] - marks[-1 - BATCHES_IN_ROUND]) / BATCHES_IN_ROUND)
            marks.clear()
            self.turns.recv()
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-6)


def fit(turns, parents_end, callbacks):
    parents_end.close()  # so that the fit ends if the parent does
    torch.set_num_threads(1)
    rows = [torch.ones(1)] * BATCHES_IN_TURN * (ROUNDS + 1)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=callbacks, enable_model_summary=False, **QUIET
    )
    trainer.fit(OneWeight(turns), torch.utils.data.DataLoader(rows))


@contextlib.contextmanager
def fit_in_turns(*callbacks):
    """A timer that gives the nanoseconds of a batch, in the next round of a `fit`.

    Fits in one process would spoil each other's specialised bytecode.
    """
    ours, theirs = multiprocessing.Pipe()
    fork = multiprocessing.get_context("fork")
    process = fork.Process(target=fit, args=(theirs, ours, [*callbacks]), daemon=True)
    process.start()
    theirs.close()

    def time_one():
        ours.send(None)
        return ours.recv()

    ours.recv()
    yield time_one
    ours.send(None)
    process.join()
    assert process.exitcode == 0


def assert_recorded(batches):
    report = stepring.open_run().report()
    assert report["events"]["dropped"] == 0
    counts = {row["name"]: row["count"] for row in report["spans"]}
    names = ("DATA", "BATCH", "FORWARD", "BACKWARD", "OPTIMIZER")
    assert {name: counts.get(name) for name in names} == dict.fromkeys(names, batches)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_callback_through_the_trainer(clock_call, show):
    with (
        fit_in_turns() as bare,
        fit_in_turns() as control,
        fit_in_turns(lightning.Callback()) as empty,
        fit_in_turns(StepringCallback(on_full="wait")) as recorded,
    ):
        timers = {
            "no callback": bare,
            "none again (the control)": control,
            "an empty callback": empty,
            "StepringCallback": recorded,
        }
        read_ns, *best = best_costs(timers, clock_call, ROUNDS)
    ratio = (best[3] - best[0]) / (best[2] - best[0])
    show(*added_table("A real batch of Lightning's Trainer", timers, read_ns, *best))
    show(f"StepringCallback adds {ratio:.2f} times what an empty callback does")
    assert_recorded(BATCHES_IN_TURN * (ROUNDS + 1))
    assert ratio <= LIMIT


def test_callback_with_the_work_taken_out(recorder, measure, sdk_span, clock_call):
    empty, _ = batches_with("empty callback", lightning.Callback())
    work, tear_down = batches_with("Lightning callback, a batch with no work", StepringCallback())
    try:
        done = measure(work, Gate(sdk_span, 1 / 4), Gate(clock_call), over=empty)
    finally:
        tear_down()
    recorder.close()
    assert_recorded(done)
