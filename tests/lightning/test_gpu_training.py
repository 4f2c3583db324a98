"""Ordinary training on GPUs gives the same results with the plugin as without it, and stays on each rank's GPU."""

import json

import lightning as L
import pytest
import torch
import torchmetrics
from gpus import contexts, device_of, placement
from harness import ROOT, in_processes
from lightning.fabric.strategies import FSDPStrategy, ModelParallelStrategy
from models import QUIET
from running import python
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from fabric_pg import TorchCollective

pytestmark = pytest.mark.nccl

STEPS = 6


def new_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4))


def rows(count, seed):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))


def with_and_without_the_plugin(program, size):
    """What `program(plugins)` returns on each rank, which is the same both times."""

    def run(new_plugins):
        def main(rank):
            result = program(new_plugins())
            assert contexts() == {device_of(rank).index}
            return result

        return in_processes(main, size)

    stock, ours = run(list), run(lambda: [TorchCollective()])
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    return ours


def parallelize(net, mesh):
    if mesh["tensor_parallel"].size() > 1:
        parallelize_module(net, mesh["tensor_parallel"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if mesh["data_parallel"].size() > 1:
        for module in (net[0], net[2], net):
            fully_shard(module, mesh=mesh["data_parallel"])
    return net


def on_mesh(dp, tp):
    return ModelParallelStrategy(parallelize, data_parallel_size=dp, tensor_parallel_size=tp)


def train(model, optimizer, backward, batch_of):
    for step in range(STEPS):
        batch = batch_of(step)
        optimizer.zero_grad()
        backward((model(batch) - batch).square().mean())
        optimizer.step()


@pytest.mark.parametrize(
    ("new_strategy", "dp", "tp"),
    [
        (lambda: "ddp", 2, 1),
        (lambda: FSDPStrategy(auto_wrap_policy={nn.Linear}), 2, 1),
        (lambda: on_mesh(2, 1), 2, 1),
        (lambda: on_mesh(1, 2), 1, 2),
        (lambda: on_mesh(2, 2), 2, 2),
    ],
    ids=["ddp", "fsdp1", "fsdp2", "tensor-parallel", "fsdp2-and-tensor-parallel"],
)
def test_fabric(new_strategy, dp, tp):
    def fit(fabric):
        model = fabric.setup_module(new_net())
        optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False))
        replica = fabric.global_rank // tp
        train(model, optimizer, fabric.backward, lambda step: fabric.to_device(rows(8, step).chunk(dp)[replica]))
        with torch.no_grad():
            return torch.tensor(model(fabric.to_device(rows(3, STEPS))).cpu().tolist())

    def program(plugins):
        return L.Fabric(**placement(L.Fabric, dp * tp, new_strategy()), plugins=plugins).launch(fit)

    def on_one_cpu(_):
        net = new_net()
        train(
            net, torch.optim.SGD(net.parameters(), 0.1, momentum=0.9), torch.Tensor.backward, lambda step: rows(8, step)
        )
        return net(rows(3, STEPS)).detach()

    torch.testing.assert_close(with_and_without_the_plugin(program, dp * tp), in_processes(on_one_cpu, 1) * dp * tp)


class Autoencoder(L.LightningModule):
    def __init__(self, dtype):
        super().__init__()
        self.net, self.expected_dtype, self.mean_rank = new_net(), dtype, torchmetrics.MeanMetric()

    def training_step(self, batch):
        output = self.net(batch)
        assert output.dtype == self.expected_dtype
        loss = (output - batch).square().mean()
        self.mean_rank.update(self.global_rank)
        self.log("loss", loss, sync_dist=True)
        self.log("mean_rank", self.mean_rank, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


@pytest.mark.parametrize(("precision", "dtype"), [("16-mixed", torch.float16), ("bf16-mixed", torch.bfloat16)])
def test_a_trainer_with_mixed_precision(precision, dtype, tmp_path):
    def program(plugins):
        trainer = L.Trainer(**placement(L.Trainer, 2), plugins=plugins, precision=precision, max_epochs=2, **QUIET)
        trainer.fit(Autoencoder(dtype), DataLoader(rows(8 * STEPS, 0), batch_size=4))
        trainer.save_checkpoint(path := tmp_path / f"{len(plugins)}.ckpt")
        logged = {name: value.item() for name, value in trainer.callback_metrics.items()}
        return {**logged, **torch.load(path, map_location="cpu")["state_dict"]}

    first, second = with_and_without_the_plugin(program, 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["mean_rank"] == 0.5
    # A gradient scaler that found every step infinite would have left the weights as they were.
    assert (first["net.2.bias"] - new_net()[2].bias).abs().max() > 0.01


# The example takes the CPU if there are too few GPUs, so it has as many ranks as fit. This also checks where they ran.
EXAMPLE_ON_GPUS = """
import os, runpy
import gpus
runpy.run_path({example!r})["main"]()
assert gpus.contexts() == {{int(os.environ.get("LOCAL_RANK", 0))}}, gpus.contexts()
"""


def test_the_main_example_has_the_losses_of_one_cpu(tmp_path):
    example, on_gpus = ROOT / "examples/train.py", tmp_path / "on_gpus.py"
    on_gpus.write_text(EXAMPLE_ON_GPUS.format(example=str(example)))

    def losses(program, dp, tp, **environment):
        arguments = ["--steps=10", "--losses=losses.json", f"--dp={dp}", f"--tp={tp}"]
        code, output = python(program, *arguments, cwd=tmp_path, **environment)
        assert code == 0, output
        assert "The model writes" in output
        return json.loads((tmp_path / "losses.json").read_text())

    count = torch.cuda.device_count()
    mesh = (2 if count >= 4 else 1, 2 if count >= 2 else 1)
    expected = losses(example, 1, 1, CUDA_VISIBLE_DEVICES="")
    assert losses(on_gpus, *mesh, PYTHONPATH=str(ROOT / "tests/support")) == pytest.approx(expected, rel=1e-3)
    assert expected[-1] < expected[0]
