"""A contrastive loss whose negatives come from all ranks: python examples/contrastive.py --ranks 3

Each rank embeds its rows of a batch, which need not divide evenly. `cat` joins them and keeps them in the graph, so
any number of ranks has the losses of one process.
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from fabric_pg import TorchCollective

BATCH, FEATURES, STEPS, TEMPERATURE = 50, 16, 60, 0.1


def train(fabric):
    collective = fabric.collective
    torch.manual_seed(0)
    encoder = fabric.setup(nn.Sequential(nn.Linear(FEATURES, 64), nn.Tanh(), nn.Linear(64, 8)))
    optimizer = torch.optim.SGD(encoder.parameters(), lr=0.2)

    for step in range(STEPS + 1):
        # Two noisy views of each sample. Only the first half of the features tells them from other samples.
        noise = torch.randn(BATCH, 2, FEATURES) * torch.tensor([0.1, 3.0]).repeat_interleave(FEATURES // 2)
        views = (torch.randn(BATCH, 1, FEATURES) + noise).tensor_split(collective.world_size)[collective.rank]

        first, second = collective.cat(F.normalize(encoder(views), dim=-1)).unbind(1)
        loss = F.cross_entropy(first @ second.T / TEMPERATURE, torch.arange(BATCH))

        optimizer.zero_grad()
        # The backward pass of `cat` adds up the ranks' equal losses, and DDP divides by their number.
        fabric.backward(loss)
        optimizer.step()
        if step % 20 == 0:
            fabric.print(f"step {step}: loss {loss:.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=3)
    L.Fabric(accelerator="cpu", devices=parser.parse_args().ranks, plugins=[TorchCollective()]).launch(train)
