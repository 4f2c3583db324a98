"""Plain Lightning programs on 2 ranks, with and without the plugin: python benchmarks/traffic.py

The plugin takes all calls of its process, so each contender has processes of its own, and they take turns.
With --nccl, it shows how much longer a call on CUDA tensors holds its caller.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

import lightning as L
import torch
import torch.distributed as dist
from lightning.fabric.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

import fabric_pg

PLUGINS = {
    "stock": list,
    "shared memory": lambda: [fabric_pg.TorchCollective()],
    "TCP": lambda: [fabric_pg.GlooCollective(transport="tcp")],
}
WIDTH, LAYERS, BATCH = 2048, 6, 8


def median_seconds(call, turns, calls=1, between=lambda: None):
    """Of one call, from turns of `calls` in a row."""
    times = []
    for _ in range(turns):
        between()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def calls(plugins):
    (fabric := L.Fabric(accelerator="cpu", devices=2, plugins=plugins)).launch()
    small, large = torch.zeros(1), torch.zeros(1 << 18)
    return {
        "`fabric.all_reduce`": median_seconds(lambda: fabric.all_reduce(small), 25, 40),
        "`fabric.barrier`": median_seconds(fabric.barrier, 25, 40),
        "`fabric.broadcast`": median_seconds(lambda: fabric.broadcast({"step": 1}), 25, 40),
        "`dist.all_reduce`, 4 B": median_seconds(lambda: dist.all_reduce(small), 25, 40),
        "`dist.all_reduce`, 1 MB": median_seconds(lambda: dist.all_reduce(large), 25, 10),
    }


def nccl(plugins):
    (fabric := L.Fabric(accelerator="cuda", devices=2, plugins=plugins)).launch()
    small = torch.zeros(1, device=fabric.device)
    return {"`dist.all_reduce`": median_seconds(lambda: dist.all_reduce(small), 1000, between=torch.cuda.synchronize)}


class Tiny(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.starts = nn.Linear(8, 1), []

    def training_step(self, batch):
        self.starts.append(time.perf_counter())
        self.log("loss", loss := self.layer(batch).square().mean(), sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def trainer(plugins):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    fit = L.Trainer(
        accelerator="cpu", devices=2, plugins=plugins, max_epochs=1, enable_model_summary=False, **quiet
    ).fit
    fit(model := Tiny(), torch.utils.data.DataLoader(torch.randn(800, 8)))
    return {
        "A Trainer step of a tiny model": statistics.median(
            torch.tensor(model.starts, dtype=torch.double).diff().tolist()
        )
    }


def step_seconds(plugins, strategy):
    (fabric := L.Fabric(accelerator="cpu", devices=2, strategy=strategy, plugins=plugins)).launch()
    layers = [part for _ in range(LAYERS) for part in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    model = fabric.setup_module(nn.Sequential(*layers))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(BATCH, WIDTH)

    def step():
        optimizer.zero_grad()
        fabric.backward(model(batch).square().mean())
        optimizer.step()

    return median_seconds(step, 9, between=fabric.barrier)


def ddp(plugins):
    return {"A DDP step of a 25M-parameter MLP": step_seconds(plugins, "ddp")}


def fsdp(plugins):
    def shard(model, mesh):
        for module in (*model[::2], model):
            fully_shard(module, mesh=mesh["data_parallel"])
        return model

    strategy = ModelParallelStrategy(shard, data_parallel_size=2, tensor_parallel_size=1)
    return {"An FSDP2 step of the same": step_seconds(plugins, strategy)}


PROGRAMS = {program.__name__: program for program in (calls, trainer, ddp, fsdp, nccl)}


def measure(program, contender):
    command = [sys.executable, __file__, "--as", program, contender]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    # Without the plugin, a Gloo process often aborts as it exits.
    must_succeed = contender != "stock"
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=must_succeed)
    assert done.stdout.endswith("}\n"), done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def compare(program, contenders, rounds):
    """By row, each contender's median over the rounds."""
    results = [[measure(program, contender) for contender in contenders] for _ in range(rounds)]
    for row in results[0][0]:
        yield row, [statistics.median(times[row] for times in column) for column in zip(*results, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=["calls", "trainer", "ddp", "fsdp"])
    parser.add_argument("--nccl", action="store_true")
    parser.add_argument("--as", dest="role", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.role:
        times = PROGRAMS[arguments.role[0]](PLUGINS[arguments.role[1]]())
        if dist.get_rank() == 0:
            print(json.dumps(times), flush=True)
    elif arguments.nccl:
        for row, (stock, ours) in compare("nccl", ["stock", "shared memory"], arguments.rounds):
            print(f"{row} holds its caller for {ours * 1e6:.0f} µs, and in stock for {stock * 1e6:.0f} µs.")
    else:
        print("| | Stock, µs | Times faster, shared memory | Times faster, TCP |\n|---|---|---|---|")
        for program in arguments.only:
            for row, (stock, shared, tcp) in compare(program, PLUGINS, arguments.rounds):
                print(f"| {row} | {stock * 1e6:,.0f} | {stock / shared:.1f} | {stock / tcp:.2f} |", flush=True)


if __name__ == "__main__":
    main()
