"""On two nodes: `under_torchrun.py HOW WHEN`. The worker of NODE=1 dies in its first attempt."""

import os
import signal
import sys
import time
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist

from fabric_pg import TorchCollective

how, when = sys.argv[1:]
node = os.environ["NODE"]
is_first_attempt = not Path(f"started-{node}").exists()
Path(f"started-{node}").touch()


def strike(moment):
    if is_first_attempt and moment == when:
        if node == "1":
            time.sleep(3)
            os.kill(os.getpid(), signal.SIGKILL)
        elif moment == "computing":
            # Until its agent ends it, which does not count as a failure of this node.
            time.sleep(100)


strike("starting")
collective = TorchCollective(timeout=60, teardown_timeout=1)
if how == "fabric":
    L.Fabric(accelerator="cpu", devices=1, num_nodes=2, strategy="ddp", plugins=[collective]).launch()
else:
    collective.setup(backend="gloo")
collective.barrier()
strike("computing")
dist.all_reduce(total := torch.ones(1), group=dist.new_group([0, 1]))
print(f"node {node} has counted {collective.sum(1)} and {int(total)}", flush=True)
