"""with_fabric.py STRATEGY ENDING: a Fabric script for the launchers that need a file."""

import atexit
import os
import signal
import sys
import time

import lightning as L
import torch

from fabric_pg import CollectiveError, TorchCollective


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
    if ending in ("kill", "freeze") and rank == 1:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL if ending == "kill" else signal.SIGSTOP)
    if ending == "kill":
        try:
            fabric.barrier()
        except CollectiveError as error:
            # Longer than a round of Lightning's observer.
            time.sleep(6)
            say(f"rank {rank} has cleaned up after {type(error).__name__} of {error.ranks}")
            raise
    if ending == "freeze":
        fabric.barrier()
    if ending == "hang":
        collective.barrier(timeout=1) if rank else time.sleep(1000)
    if ending == "raise-late" and rank == 1:
        time.sleep(3)
        raise KeyError("no such batch")
    if ending in ("kill-late", "freeze-late") and rank == 1:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL if ending == "kill-late" else signal.SIGSTOP)
    if ending == "late" and rank == 1:
        time.sleep(4)
        say(f"rank 1 made {collective.groups.create('own', [1])}")
    if ending == "pending" and rank == 0:
        collective.barrier(async_op=True)
    if ending == "pending" and rank == 1:
        time.sleep(5)


if __name__ == "__main__":
    strategy, ending = sys.argv[1:]
    atexit.register(say, f"the user's exit hook ran on rank {os.environ.get('LOCAL_RANK', 0)}")
    limits = {"kill": {"teardown_timeout": 30}, "freeze": {"heartbeat_timeout": 3}}.get(
        ending.removesuffix("-late"), {}
    )
    plugin = TorchCollective(mesh={"dp": -1}, on_abort=note_abort, **{"teardown_timeout": 2, **limits})
    if "LT_CLI_USED" in os.environ:
        work(L.Fabric(plugins=[plugin]), ending)
    elif strategy == "ddp" and ending != "kill-late":
        fabric = L.Fabric(accelerator="cpu", devices=2, plugins=[plugin])
        fabric.launch()
        work(fabric, ending)
    else:
        L.Fabric(accelerator="cpu", devices=2, strategy=strategy, plugins=[plugin]).launch(work, ending)
