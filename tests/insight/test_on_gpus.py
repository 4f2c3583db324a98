"""Stragglers, diverged replicas and the first NaN under NCCL, where the host never waits."""

import math
import re
import time

import lightning as L
import pytest
import torch
from gpus import contexts, device_of, gpu_fabric, gpu_trainer, placement
from harness import in_processes
from insight import Module, new_net, rows, set_up, train_steps, warnings_of
from lightning.fabric.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from fabric_pg import TorchCollective
from fabric_pg._insight import gradients

pytestmark = pytest.mark.nccl

STRATEGIES = {
    "ddp": DDPStrategy,
    "views": lambda: DDPStrategy(gradient_as_bucket_view=True),
    "fsdp1": FSDPStrategy,
    "fsdp2": lambda: ModelParallelStrategy(lambda net, _: fully_shard(net), 2, 1),
}


def fabric_with(strategy):
    return L.Fabric(**placement(L.Fabric, 2, STRATEGIES[strategy]()), plugins=[TorchCollective()])


def set_up_apart(fabric):
    model = fabric.setup_module(new_net())
    return model, fabric.setup_optimizers(torch.optim.SGD(model.parameters(), lr=0.01))


@pytest.mark.parametrize(("strategy", "late"), [("ddp", "gpu"), ("ddp", "host"), ("fsdp2", "gpu"), ("fsdp1", "host")])
def test_a_slow_gpu_or_host_is_named(strategy, late):
    def train(fabric):
        def before(step):
            if fabric.global_rank == 1:
                torch.cuda._sleep(int(2e8)) if late == "gpu" else time.sleep(0.15)
            # As a program does that logs its loss.
            torch.cuda.synchronize() if step % 2 and not fabric.global_rank else None

        train_steps(fabric, *set_up_apart(fabric), 24, before)
        torch.cuda.synchronize()
        assert contexts() == {device_of(fabric.global_rank).index}
        return fabric.collective.report()

    report = in_processes(lambda _: fabric_with(strategy).launch(train), 2)[0]
    assert report.stragglers == (1,), report


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_first_nan(strategy):
    def train(fabric):
        model, optimizer = set_up_apart(fabric)
        for step in range(6):
            batch = rows(fabric)
            batch[0, 0] = math.inf if (fabric.global_rank, step) == (1, 3) else 0
            optimizer.zero_grad()
            fabric.backward(model(batch).sum())
            optimizer.step()

    (warning,) = warnings_of(lambda _: fabric_with(strategy).launch(train), 2)
    assert re.search(r"in step 3 on rank 1 .* of '0.weight'\. The reduction spreads", warning)


def test_reentrant_checkpointing_has_each_gradient_checked_once(monkeypatch):
    class Segments(torch.nn.Sequential):
        def forward(self, batch):
            for layer in self:
                batch = checkpoint(layer, batch, use_reentrant=True)
            return batch

    def train(fabric):
        model = fabric.setup(Segments(*(torch.nn.Linear(4, 4, bias=False) for _ in range(8))))
        for _ in range(4):
            counts.clear()
            model.zero_grad()
            fabric.backward(model(rows(fabric).requires_grad_()).sum())
        return sum(counts)

    counts, original = [], gradients.largest_magnitudes
    monkeypatch.setattr(gradients, "largest_magnitudes", lambda some: counts.append(len(some)) or original(some))
    assert in_processes(lambda _: gpu_fabric(strategy=DDPStrategy(bucket_cap_mb=1e-5)).launch(train), 2) == [8, 8]


def test_mixed_precision_overflows_without_an_alarm():
    def program(rank):
        trainer = gpu_trainer(precision="16-mixed")
        trainer.fit(Module(lambda module: 1e3 * module.net(torch.ones(4, device=module.device)).sum()))
        assert trainer.precision_plugin.scaler.get_scale() < 2**15

    assert warnings_of(program, 2) == []


def test_replicas_that_differ():
    def train(fabric):
        model, optimizer = set_up(fabric)
        is_odd = fabric.global_rank == 1
        train_steps(
            fabric, model, optimizer, 9, lambda step: is_odd and step == 5 and model.module[2].bias.data.add_(1)
        )

    (warning,) = warnings_of(lambda _: gpu_fabric().launch(train), 2)
    assert "diverged between step 4 and step 8" in warning
