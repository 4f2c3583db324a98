"""What the tests of stragglers, replicas, gradients and records share."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys

import lightning as L
import torch
from harness import free_port, in_processes
from models import new_fabric
from running import python
from torch import nn
from torch.utils.data import DataLoader

from fabric_pg._process.clock import Deadline


@contextlib.contextmanager
def warnings_logged():
    texts = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: texts.append(handler.format(record))
    logging.getLogger("fabric_pg").addHandler(handler)
    try:
        yield texts
    finally:
        logging.getLogger("fabric_pg").removeHandler(handler)


def warnings_of(program, size):
    """Of all ranks together. `program` gets the rank."""

    def main(rank):
        with warnings_logged() as texts:
            program(rank)
        return texts

    return [text for texts in in_processes(main, size) for text in texts]


def launched(train, size=2, **arguments):
    return lambda _: new_fabric(size, **arguments).launch(train)


def new_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3))


def rows(fabric, count=4):
    return torch.rand(count, 4, device=fabric.device) + fabric.global_rank


def train_steps(fabric, model, optimizer, count, before=lambda step: None):
    for step in range(count):
        before(step)
        optimizer.zero_grad()
        fabric.backward(model(rows(fabric)).square().mean())
        optimizer.step()


def set_up(fabric, net=None):
    net = net or new_net()
    return fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.01))


class Module(L.LightningModule):
    """`in_step` gets the module, and may return a term for the loss."""

    def __init__(self, in_step=lambda module: None, batches=6):
        super().__init__()
        self.net, self.in_step, self.batches = new_net(), in_step, batches

    def training_step(self, batch):
        extra = self.in_step(self)
        return self.net(batch).square().mean() + (0 if extra is None else extra)

    def train_dataloader(self):
        return DataLoader(torch.rand(self.batches * self.trainer.world_size, 4))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def record_in(folder):
    (path,) = folder.rglob("failure.json")
    return json.loads(path.read_text())


def command(*arguments, cwd, **environment):
    """`fabric-pg`, as a program."""
    return python("-m", "fabric_pg", *arguments, cwd=cwd, timeout=60, **environment)


@contextlib.contextmanager
def in_background(*arguments, cwd, **environment):
    """A Python program, whose output goes to the file `process.log`. It ends with the block, and so do its ranks."""
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "MASTER_PORT": str(free_port()), **environment}
    log = cwd / f"{len(list(cwd.glob('*.log')))}.log"
    with log.open("w") as file:
        streams = {"stdout": file, "stderr": file, "start_new_session": True}
        process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=cwd, env=variables, **streams)
    process.log = log
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until(condition, seconds=90):
    assert Deadline(seconds).poll_until(lambda: bool(condition())), "it never happened"
