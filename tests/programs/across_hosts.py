"""Trains on 2 hosts of 2 ranks, and prints what each rank has seen as a line of JSON."""

import json
import os
import socket
from pathlib import Path

import lightning as L
import torch

from fabric_pg import TorchCollective

RANKS = 4


def train(fabric):
    """With `fabric` None, one process trains on the data of all."""
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(3, 1), torch.randn(5, RANKS, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if fabric is not None:
        model, optimizer = fabric.setup(model, optimizer)
    for batch in inputs if fabric is None else inputs[:, fabric.global_rank]:
        optimizer.zero_grad()
        loss = (model(batch) - 1).square().mean()
        loss.backward() if fabric is None else fabric.backward(loss)
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


if __name__ == "__main__":
    fabric = L.Fabric(accelerator="cpu", devices=2, num_nodes=2, plugins=[TorchCollective()])
    fabric.launch()
    node = fabric.collective["node"]
    Path(f"/dev/shm/rank-{fabric.global_rank}").touch()
    with fabric.rank_zero_first():
        weights = train(None)
    seen = {
        "host": socket.gethostname(),
        "node": [node.ranks, node.all_reduce(torch.tensor(fabric.global_rank)).item(), sorted(os.listdir("/dev/shm"))],
        "error": max(abs(one - many) for one, many in zip(weights, train(fabric), strict=True)),
    }
    print(f"seen {json.dumps(seen)}\n", end="", flush=True)
