"""A tiny Lightning job, for tests in this process and for the scripts that they start."""

import functools
import os
import time
from importlib import import_module

import torch
from torch.utils.data import DataLoader, Dataset

pl = import_module(os.environ.get("TEST_LIGHTNING_PACKAGE", "lightning.pytorch"))

# Each new Trainer would read the metadata of every installed package again.
_registry = import_module(
    pl.trainer.connectors.callback_connector._load_external_callbacks.__module__
)
_registry.entry_points = functools.cache(_registry.entry_points)


class Rows(Dataset):
    def __init__(self, count, delay=0.0):
        self.count, self.delay = count, delay

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.delay:
            time.sleep(self.delay)
        return torch.full((2,), index / self.count)


def loader(batches, delay=0.0):
    return DataLoader(Rows(batches, delay))


class Model(pl.LightningModule):
    def __init__(self, fail_at=None):
        """`fail_at` is a (rank, batch index)."""
        super().__init__()
        self.fail_at = fail_at
        self.layer = torch.nn.Linear(2, 1)

    def forward(self, batch):
        return self.layer(batch).square().mean()

    def training_step(self, batch, batch_idx):
        if self.fail_at == (self.global_rank, batch_idx):
            raise RuntimeError("bad batch")
        return self(batch)

    def validation_step(self, batch, batch_idx):
        return self(batch)

    def test_step(self, batch, batch_idx):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class At(pl.Callback):
    """Calls `action(trainer)` when the batch with this index ends."""

    def __init__(self, index, action):
        self.index, self.action = index, action

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == self.index:
            self.action(trainer)


def trainer(*callbacks, **options):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(c, pl.callbacks.Checkpoint) for c in callbacks),
    }
    return pl.Trainer(**{"callbacks": list(callbacks)} | defaults | options)
