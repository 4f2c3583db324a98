"""Under any launcher: `restarts.py STRATEGY FAULT VICTIM`. The first attempt has the fault."""

import os
import signal
import sys
import threading
import time

import lightning as L
import torch
from lightning.fabric.utilities import rank_zero_only
from torch.utils.data import DataLoader

from fabric_pg import TorchCollective, restartable

attempts = []


def train(fabric, fault, victim):
    attempts.append(fabric.global_rank)
    model = fabric.setup(torch.nn.Linear(1, 1))
    if len(attempts) == 1 and fabric.global_rank == victim:
        if fault == "freeze":
            if os.fork() == 0:
                os.closerange(3, 4096)
                time.sleep(6)
                os.kill(os.getppid(), signal.SIGCONT)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGSTOP)
        elif fault.startswith("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        else:
            raise KeyError("no such batch")
    if fault != "raise":
        # Lightning's observer looks for dead children every 5 s.
        threading.Event().wait(7 * (len(attempts) == 1 + (fault == "freeze") and fabric.global_rank == 1))
    seen = []
    for batch in fabric.setup_dataloaders(DataLoader(torch.arange(6.0)[:, None], batch_size=1)):
        fabric.backward(model(batch).sum())
        seen.append(int(batch))
    if fault == "kill and fail":
        raise KeyError("again")
    everything = sorted(it for own in fabric.collective.collect(seen) for it in own)
    rank_zero_only(print)(f"finished on {fabric.world_size} ranks with {everything}\n", end="", flush=True)


if __name__ == "__main__":
    plugin = TorchCollective(heartbeat_timeout=3 if sys.argv[2] == "freeze" else 60, teardown_timeout=1)
    fabric = L.Fabric(accelerator="cpu", devices=3, strategy=sys.argv[1], plugins=[plugin])
    fabric.launch(restartable(train, max_restarts=1), sys.argv[2], int(sys.argv[3]))
