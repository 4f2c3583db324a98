"""Importable by spawned workers and by LightningCLI."""

import lightning as L
import torch
from torch.utils.data import DataLoader

from fabric_pg import TorchCollective

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def new_fabric(devices=2, *, kind=L.Fabric, strategy="auto", **arguments):
    return kind(accelerator="cpu", devices=devices, strategy=strategy, plugins=[TorchCollective(**arguments)])


def new_trainer(devices=2, *, kind=L.Trainer, plugin=None, **arguments):
    plugins = [plugin or TorchCollective()]
    return kind(accelerator="cpu", devices=devices, plugins=plugins, **{**QUIET, "max_epochs": 1, **arguments})


class Hooks:
    """Sums a one over all ranks in each hook, and raises in the step of `failing_rank`."""

    def __init__(self, failing_rank: int = -1):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
        self.failing_rank = failing_rank
        self.totals = {}

    def count(self, hook):
        self.totals[hook] = self.trainer.collective["world"].all_reduce(torch.ones(1)).item()

    def setup(self, stage):
        self.count("setup")

    def training_step(self, batch):
        if self.global_rank == self.failing_rank:
            raise KeyError("no such batch")
        return self.layer(batch).sum()

    def on_train_epoch_end(self):
        self.count("on_train_epoch_end")

    def test_step(self, batch):
        self.count("test_step")

    def teardown(self, stage):
        self.count("teardown")
        assert set(self.totals.values()) == {self.trainer.world_size}
        print(f"rank {self.global_rank} counted {self.trainer.world_size} in {stage.value}\n", end="", flush=True)

    def train_dataloader(self):
        return DataLoader(torch.ones(8, 2), batch_size=2)

    test_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Model(Hooks, L.LightningModule):
    pass


class Remembering(Model):
    def __init__(self, collective, group):
        super().__init__()
        self.save_hyperparameters()
