"""The first NaN or infinity is named once, with the rank that had it before the reduction."""

import math
import re

import lightning as L
import pytest
import torch
from harness import endings_of_processes, needs_fsdp
from insight import Module, launched, new_net, record_in, rows, set_up, train_steps, warnings_of
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.strategies import DDPStrategy, ModelParallelStrategy
from models import new_trainer
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from fabric_pg import TorchCollective


def spoil(module, value=math.nan):
    """One value of the gradient of the module's weight, in the next backward pass."""

    def change(gradient):
        handle.remove()
        return gradient.index_put(tuple(torch.zeros(gradient.dim(), 1, dtype=torch.long)), torch.tensor(value))

    handle = module.weight.register_hook(change)


def assert_names(warnings, step, rank, parameter):
    (warning,) = warnings
    assert re.match(rf"The first NaN or infinity is in step {step} on rank {rank} \(host .*\), in the grad", warning)
    assert f"of {parameter}. The reduction spreads it to the other ranks" in warning


@pytest.mark.sample("plain-nan", "views--inf")
@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize("kind", ["plain", "views", "hook"])
def test_one_value_on_one_rank(kind, value):
    def train(fabric):
        model, optimizer = set_up(fabric, net := new_net())
        if kind == "hook":
            model._forward_module.register_comm_hook(None, default_hooks.allreduce_hook)
        is_odd = fabric.global_rank == 2
        train_steps(fabric, model, optimizer, 7, lambda step: is_odd and step == 3 and spoil(net[0], value))
        assert not net[0].weight.isfinite().all()

    strategy = DDPStrategy(gradient_as_bucket_view=kind == "views", bucket_cap_mb=1e-5)
    assert_names(warnings_of(launched(train, 3, strategy=strategy), 3), 3, 2, "'0.weight'")


@pytest.mark.slow
def test_a_trainer_that_accumulates_names_its_global_step():
    def in_step(module):
        if (module.global_rank, module.trainer.fit_loop.batch_idx) == (1, 4):
            spoil(module.net[2])

    program = lambda _: new_trainer(accumulate_grad_batches=2).fit(Module(in_step, batches=10))  # noqa: E731
    assert_names(warnings_of(program, 2), 2, 1, "'net.2.weight'")


@pytest.mark.slow
def test_if_all_ranks_have_it_the_warning_says_so():
    def train(fabric):
        model, optimizer = set_up(fabric, net := new_net())
        train_steps(fabric, model, optimizer, 4, lambda step: step == 2 and spoil(net[0]))

    (warning,) = warnings_of(launched(train), 2)
    assert re.search(r"in step 2 on rank 0 .* All ranks had one in that step", warning)


@pytest.mark.slow
@needs_fsdp
@pytest.mark.parametrize("version", [1, 2])
def test_under_fsdp(version):
    def train(fabric):
        net = new_net()
        if version == 1:
            model = FullyShardedDataParallel(net, use_orig_params=True, device_id=torch.device("cpu"))
        else:
            model = fabric.setup_module(net)
        optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), lr=0.1))
        for step in range(5):
            # `tanh` saturates, so only the first layer's weight gets 0 times infinity.
            batch = rows(fabric)
            batch[0, 0] = math.inf if (fabric.global_rank, step) == (1, 2) else 0
            model(batch).sum().backward()
            optimizer.step()

    strategy = ModelParallelStrategy(lambda net, _: fully_shard(net), 2, 1) if version == 2 else "ddp"
    assert_names(warnings_of(launched(train, strategy=strategy), 2), 2, 1, "'0.weight'")


@pytest.mark.sample("own-False")
@pytest.mark.parametrize("is_loss_nan", [False, True])
@pytest.mark.parametrize("owner", ["own", "lightning"])
def test_a_scalers_overflows_are_no_alarm_but_a_nan_in_the_loss_is(owner, is_loss_nan):
    def program(rank):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
        plugins = [MixedPrecision("16-mixed", "cpu", scaler)] if owner == "lightning" else []
        L.Fabric(accelerator="cpu", devices=2, plugins=[*plugins, TorchCollective()]).launch(train, scaler)
        assert scaler.get_scale() < 2.0**126

    def train(fabric, scaler):
        model, optimizer = set_up(fabric)
        for step in range(6):
            optimizer.zero_grad()
            loss = 1000 * model(rows(fabric)).square().mean()
            loss = loss * math.nan if is_loss_nan and (fabric.global_rank, step) == (1, 4) else loss
            fabric.backward(loss if owner == "lightning" else scaler.scale(loss))
            optimizer.step() if owner == "lightning" else (scaler.step(optimizer), scaler.update())

    assert [" on rank 1 " in warning for warning in warnings_of(program, 2)] == [True] * is_loss_nan


@pytest.mark.slow
def test_a_scaler_excuses_the_overflows_of_two_optimizers_but_nothing_long_after():
    def train(fabric):
        pairs, scaler = [set_up(fabric) for _ in range(2)], torch.amp.GradScaler("cpu", init_scale=2.0**127)
        for _ in range(3):
            factors = zip(pairs, (1e-9, 1000), strict=True)
            losses = [scaler.scale(factor * model(rows(fabric)).square().mean()) for (model, _), factor in factors]
            for (_, optimizer), loss in zip(pairs, losses, strict=True):
                loss.backward()
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()
        assert scaler.get_scale() < 2.0**126
        model, optimizer = pairs[0]
        train_steps(
            fabric, model, optimizer, 11, lambda step: fabric.global_rank and step == 10 and spoil(model.module[0])
        )

    assert_names(warnings_of(launched(train), 2), 13, 1, "'0.weight'")


@pytest.mark.slow
def test_a_scaler_in_compiled_code_raises_no_alarm():
    def train(fabric):
        model, optimizer = set_up(fabric)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
        scale = torch.compile(lambda loss: scaler.scale(1000 * loss), backend="eager")
        for _ in range(4):
            optimizer.zero_grad()
            fabric.backward(scale(model(rows(fabric)).square().mean()))
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2.0**126

    assert warnings_of(launched(train), 2) == []


@pytest.mark.slow
def test_huge_and_sparse_gradients_are_finite():
    def train(fabric):
        net = nn.ModuleDict({"table": nn.Embedding(9, 64, sparse=True), "layer": nn.Linear(64, 1, bias=False)})
        net.forward = lambda ids: net["table"](ids).sum() + net["layer"](torch.full([64], 1e38)).sum()
        fabric.backward(fabric.setup(net)(torch.tensor([1, 2])))
        assert net["layer"].weight.grad.sum().isinf()

    assert warnings_of(launched(train), 2) == []


@pytest.mark.slow
def test_a_program_that_raises_at_the_nan_has_the_warning_in_its_record(tmp_path):
    def train(fabric):
        model, optimizer = set_up(fabric, net := new_net())
        train_steps(fabric, model, optimizer, 3, lambda step: fabric.global_rank and step == 2 and spoil(net[0]))
        assert fabric.global_rank or net[0].weight.isfinite().all()
        fabric.barrier()

    endings_of_processes(launched(train, report_dir=tmp_path), 2)
    assert_names(record_in(tmp_path)["warnings"], 2, 1, "'0.weight'")
