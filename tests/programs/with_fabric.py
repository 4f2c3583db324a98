"""with_fabric.py STRATEGY ENDING: a Fabric script for the launchers that need a file."""

import os
import sys
import time

import lightning as L
import torch

from fabric_pg import TorchCollective


def say(text):
    print(f"{text}\n", end="", flush=True)


def note_abort(state):
    say(f"rank {state.rank} aborted for {type(state.cause).__name__} of {state.cause.ranks}")


def work(fabric, ending):
    collective, rank = fabric.collective, fabric.global_rank
    say(f"rank {rank} counted {collective['dp'].all_reduce(torch.ones(1)).item():.0f}")
    if ending == "raise":
        if rank == 0:
            raise KeyError("no such batch")
        fabric.barrier()
    if ending == "late" and rank == 1:
        time.sleep(4)
        say(f"rank 1 made {collective.groups.create('own', [1])}")
    if ending == "pending" and rank == 0:
        collective.barrier(async_op=True)
    if ending == "pending" and rank == 1:
        time.sleep(5)


if __name__ == "__main__":
    strategy, ending = sys.argv[1:]
    plugin = TorchCollective(mesh={"dp": -1}, on_abort=note_abort, teardown_timeout=2)
    if "LT_CLI_USED" in os.environ:
        work(L.Fabric(plugins=[plugin]), ending)
    elif strategy == "ddp":
        fabric = L.Fabric(accelerator="cpu", devices=2, plugins=[plugin])
        fabric.launch()
        work(fabric, ending)
    else:
        L.Fabric(accelerator="cpu", devices=2, strategy=strategy, plugins=[plugin]).launch(work, ending)
