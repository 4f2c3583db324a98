"""A plain LightningModule that trains on while its ranks are killed: python examples/survive.py

    python examples/survive.py --kills 40 90 140 --spares 3    # the same weights, bit for bit, as with no --kills
    python examples/survive.py --kills 40 --spares 0           # on one rank fewer, with the same global batches

The Trainer gets one plugin. Nothing in the module or the data knows of it.
"""

import argparse
import hashlib
import os
import signal

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fabric_pg import TorchCollective


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Dropout(0.05), nn.Linear(128, 1))

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True, prog_bar=True)
        return loss

    def train_dataloader(self):
        inputs = torch.randn(1920, 8, generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(inputs, inputs.sin().sum(1, keepdim=True)), batch_size=16, shuffle=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Saboteur(L.Callback):
    """The process that was launched as rank 1 dies in the first of these steps, rank 2 in the second, and so on."""

    def __init__(self, steps):
        self.steps = dict(enumerate(steps, start=1))

    def on_before_backward(self, trainer, module, loss):
        if trainer.global_step == self.steps.get(trainer.local_rank):
            os.kill(os.getpid(), signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--spares", type=int, default=1)
    parser.add_argument("--steps", type=int, default=180)
    parser.add_argument("--kills", type=int, nargs="*", default=[50], metavar="STEP")
    parser.add_argument("--folder", help="for a log of the loss")
    args = parser.parse_args()
    if len(args.kills) >= args.ranks:
        parser.error("give fewer --kills than --ranks")

    L.seed_everything(0, verbose=False)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=args.ranks + args.spares,
        plugins=[TorchCollective(max_restarts=3, spares=args.spares, commit_every=1)],
        max_steps=args.steps,
        callbacks=[Saboteur(args.kills)],
        logger=args.folder is not None and CSVLogger(args.folder),
        log_every_n_steps=1,
        enable_checkpointing=False,
    )
    trainer.fit(model := Regression())
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    if trainer.is_global_zero:
        digest = hashlib.sha256(weights).hexdigest()[:16]
        print(f"finished step {trainer.global_step} on {trainer.world_size} ranks with weights {digest}")


if __name__ == "__main__":
    main()
