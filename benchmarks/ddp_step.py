"""A DDP step of a 25M-parameter MLP at batch 8 on 2 ranks, in turns with stock Fabric: python benchmarks/ddp_step.py"""

import statistics
import time

import lightning as L
import torch
from torch import nn

from fabric_pg import TorchCollective

WIDTH, LAYERS, BATCH, ROUNDS = 2048, 6, 8, 31


def timed_step(fabric, **options):
    fabric.strategy._ddp_kwargs.update(options)
    layers = [part for _ in range(LAYERS) for part in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    model = fabric.setup(nn.Sequential(*layers))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(BATCH, WIDTH)

    def step():
        fabric.barrier()
        start = time.perf_counter()
        optimizer.zero_grad()
        fabric.backward(model(batch).square().mean())
        optimizer.step()
        return time.perf_counter() - start

    return step


def measure(ours):
    torch.set_num_threads(1)
    (stock := L.Fabric(accelerator="cpu", devices=2)).launch()
    ours.print("| DDP | Stock, ms | Ours, ms | Times faster |\n|---|---|---|---|")
    for label, options in (("As it comes", {}), ("`gradient_as_bucket_view=True`", {"gradient_as_bucket_view": True})):
        steps = [timed_step(fabric, **options) for fabric in (stock, ours)]
        theirs, own = map(statistics.median, zip(*([step() for step in steps] for _ in range(ROUNDS)), strict=True))
        ours.print(f"| {label} | {theirs * 1e3:.0f} | {own * 1e3:.0f} | {theirs / own:.2f} |")


if __name__ == "__main__":
    L.Fabric(accelerator="cpu", devices=2, plugins=[TorchCollective()]).launch(measure)
