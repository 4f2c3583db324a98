"""Use the collective in the hooks of a LightningModule: python examples/lightning_module.py

Each rank sees only its part of the data. Together they find the mean and spread of all of it, and the worst error.
"""

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset

from fabric_pg import TorchCollective

INPUTS = torch.linspace(100, 200, 256)[:, None]
DATA = TensorDataset(INPUTS, INPUTS / 50 - 3)


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(1, 1)
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("spread", torch.ones(()))

    def forward(self, x):
        return self.line((x - self.mean) / self.spread)

    def on_train_start(self):
        x = torch.cat([x for x, _ in self.trainer.train_dataloader]).double()
        count, total, squares = self.trainer.collective.sum([len(x), x.sum(), x.square().sum()])
        self.mean.fill_(total / count)
        self.spread.fill_((squares / count - (total / count) ** 2).sqrt())
        self.print(f"{count:.0f} samples, mean {self.mean:.1f}, spread {self.spread:.1f}")

    def on_train_epoch_start(self):
        self.worst = torch.zeros((), device=self.device)

    def training_step(self, batch):
        error = self(batch[0]) - batch[1]
        self.worst = torch.maximum(self.worst, error.detach().abs().max())
        return error.square().mean()

    def on_train_epoch_end(self):
        worst = self.trainer.collective.max(self.worst)
        self.print(f"epoch {self.current_epoch}: worst error {worst:.4f}")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    trainer = L.Trainer(accelerator="cpu", devices=2, max_epochs=5, barebones=True, plugins=[TorchCollective()])
    trainer.fit(Regression(), DataLoader(DATA, batch_size=8))
