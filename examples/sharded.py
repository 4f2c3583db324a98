"""FSDP and tensor parallelism on the collective's mesh: python examples/sharded.py

`collective.device_mesh` is a `DeviceMesh` on the named groups, so torch's calls on it are aborted with the job.
It runs on the CPU, where FSDP works in torch 2.13 but not yet in 2.8.
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from fabric_pg import TorchCollective


def train(fabric):
    mesh, dp = fabric.collective.device_mesh, fabric.collective["dp"]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8), nn.Tanh())
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    # In place of `fabric.setup(model)`, which would wrap it in DDP.
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    for step in range(31):
        x = torch.randn(32, 8).chunk(dp.world_size)[dp.rank]
        loss = F.mse_loss(model(x), x.flip(1).tanh())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            fabric.print(f"step {step}: loss {dp.mean(loss.item()):.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dp", type=int, default=2, choices=[1, 2, 4])
    parser.add_argument("--tp", type=int, default=2, choices=[1, 2, 4])
    args = parser.parse_args()
    plugin = TorchCollective(mesh={"dp": args.dp, "tp": args.tp})
    L.Fabric(accelerator="cpu", devices=args.dp * args.tp, plugins=[plugin]).launch(train)
