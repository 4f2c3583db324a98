"""Evaluate a data set that does not divide evenly, and count each sample once: python examples/exact_evaluation.py

Lightning's sampler repeats samples until all ranks have equally many, which changes the result. Here the ranks take
shards of different lengths, make no collective call in their steps, and put their results together at the end.
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

from fabric_pg import TorchCollective


class Classifier(L.LightningModule):
    def __init__(self, samples):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)
        inputs = torch.randn(samples, 4)
        labels = self.layer(inputs + torch.randn(samples, 4)).squeeze(1) > 0
        self.data = list(zip(inputs, labels.long(), strict=True))
        self.metrics = MetricCollection({"accuracy": BinaryAccuracy(), "auroc": BinaryAUROC()})

    def setup(self, stage):
        self.trainer.collective.bind_metric(self.metrics)

    def test_dataloader(self):
        return DataLoader(self.data[self.global_rank :: self.trainer.world_size], batch_size=10)

    def on_test_epoch_start(self):
        self.metrics.reset()
        self.loss, self.count = 0.0, 0

    def test_step(self, batch):
        logits, labels = self.layer(batch[0]).squeeze(1), batch[1]
        self.metrics.update(logits.sigmoid(), labels)
        self.loss += F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="sum").item()
        self.count += len(labels)

    def on_test_epoch_end(self):
        loss, count = self.trainer.collective.sum((self.loss, self.count))
        results = {"loss": loss / count, **self.metrics.compute()}
        self.print(f"{count} samples: " + ", ".join(f"{name} {value:.4f}" for name, value in results.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--samples", type=int, default=91)
    args = parser.parse_args()
    trainer = L.Trainer(
        accelerator="cpu",
        devices=args.ranks,
        use_distributed_sampler=False,
        barebones=True,
        plugins=[TorchCollective()],
    )
    trainer.test(Classifier(args.samples), verbose=False)
