"""What the Transformers callback adds to a batch.

A real batch varies by more than the whole gate. So this makes the calls of one batch, in Trainer's
order, on a real Trainer whose work is taken out. Every batch has an optimizer step.
"""

import itertools

import torch
import transformers

from benchmarks.gates import Gate, Work
from stepring.adapters.transformers import StepringCallback

BATCHES = 50_000


class IdleTrainer(transformers.Trainer):
    def begin(self):
        self.accelerator.backward = lambda loss: None
        self.callback_handler.on_train_begin(self.args, self.state, self.control)

    def _get_num_items_in_batch(self, batches, device):
        pass

    def training_step(self, model, inputs, items):
        self.accelerator.backward(self.compute_loss(model, inputs, num_items_in_batch=items))

    def compute_loss(self, model, inputs, num_items_in_batch):
        pass

    def _clip_grad_norm(self, model):
        pass


def batches_with(name, callback):
    args = transformers.TrainingArguments(output_dir="out", use_cpu=True, report_to="none")
    trainer = IdleTrainer(model=torch.nn.Linear(1, 1), args=args)
    trainer.callback_handler.callbacks = [callback]
    trainer.begin()
    source = itertools.repeat(None)

    def loop(count):
        for _ in range(count):
            trainer.get_batch_samples(source, 1, None)
            trainer.training_step(None, None, None)
            trainer._clip_grad_norm(None)
            callback.on_pre_optimizer_step(args, None, None, model=None)
            callback.on_optimizer_step(args, None, None, model=None)
            callback.on_step_end(args, None, None, model=None)

    return Work(name, loop, BATCHES), lambda: callback.on_train_end(args, None, None)


def test_callback(recorder, journalled, measure, sdk_span):
    empty, _ = batches_with("empty callback", transformers.TrainerCallback())
    work, end = batches_with("Transformers callback, a batch", StepringCallback())
    try:
        done = measure(work, Gate(sdk_span, 1 / 4), over=empty)
    finally:
        end()

    counts = {row["name"]: row["count"] for row in journalled()["spans"]}
    names = ("DATA", "BATCH", "FORWARD", "BACKWARD", "OPTIMIZER")
    assert {name: counts.get(name) for name in names} == dict.fromkeys(names, done)
