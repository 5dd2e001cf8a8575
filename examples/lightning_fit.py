"""Lightning, with one more callback. Run it, then `stepring report`."""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from stepring.adapters.lightning import StepringCallback


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 1)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return torch.nn.functional.mse_loss(self.layer(x), y)

    def validation_step(self, batch, batch_idx):
        return self.training_step(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def loader(size):
    inputs = torch.randn(size, 16)
    return DataLoader(TensorDataset(inputs, inputs.sum(dim=1, keepdim=True)), batch_size=32)


trainer = lightning.Trainer(max_epochs=3, logger=False, callbacks=[StepringCallback()])
trainer.fit(Regression(), loader(320), loader(64))
