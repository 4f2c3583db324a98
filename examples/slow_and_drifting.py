"""A job that ends with exit code 0, although rank 2 has a slow data loader and the replicas drift apart.

python examples/slow_and_drifting.py            # about 10 s
python examples/slow_and_drifting.py --steps 600 & sleep 10; fabric-pg top
python examples/slow_and_drifting.py --on-divergence raise; fabric-pg report
"""

import argparse
import time

import lightning as L
import torch
from torch.utils.data import DataLoader, Dataset

from fabric_pg import TorchCollective


class Samples(Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if torch.distributed.get_rank() == 2:
            time.sleep(0.01)  # a bad disk
        return torch.randn(64, generator=torch.Generator().manual_seed(index))


class Autoencoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = torch.nn.Linear(64, 16), torch.nn.Linear(16, 64)

    def training_step(self, batch):
        time.sleep(0.03)  # stands in for a larger model
        return (self.decoder(self.encoder(batch)) - batch).square().mean()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        # A schedule that only one rank follows, as happens when it is written next to the logging.
        if self.global_step == 40 and self.trainer.is_global_zero:
            self.optimizers().param_groups[0]["lr"] /= 10

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--on-divergence", default="warn", choices=["warn", "raise", "ignore"])
    options = parser.parse_args()
    trainer = L.Trainer(
        accelerator="cpu",
        devices=4,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        plugins=[TorchCollective(on_divergence=options.on_divergence)],
    )
    trainer.fit(Autoencoder(), DataLoader(Samples(16 * options.steps), batch_size=4))
    report = trainer.collective.report()
    if trainer.is_global_zero:
        print(report)


if __name__ == "__main__":
    main()
