"""Replicas that differ are named with their cause, and what is meant to differ is left alone."""

import re
import tempfile
import time

import pytest
import torch
from harness import endings_of_processes, error_of, in_processes, needs_fsdp
from insight import Module, launched, new_net, rows, set_up, train_steps, warnings_of
from lightning.fabric.strategies import ModelParallelStrategy
from models import new_fabric, new_trainer
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from fabric_pg import GlooCollective, MismatchError, TorchCollective
from fabric_pg._insight.replicas import _sum_of_bits, is_due


def nudge(parameter):
    """In the last bits of one value. The very last could be lost to the rounding of the next step."""
    with torch.no_grad():
        parameter.view(-1)[-1:].view(torch.int32).add_(64)


def drifting(at, steps):
    def train(fabric):
        model, optimizer = set_up(fabric)
        is_odd = fabric.global_rank == 1
        train_steps(fabric, model, optimizer, steps, lambda step: is_odd and step == at and nudge(model.module[2].bias))

    return train


@pytest.mark.sample("5-9")
@pytest.mark.parametrize(
    ("at", "steps", "when"),
    [(0, 9, "set-up and step 1"), (5, 9, "step 4 and step 8"), (9, 17, "step 8 and step 16")],
    ids=["0-9", "5-9", "9-17"],
)
def test_a_few_bits_on_one_rank_get_one_warning(at, steps, when):
    (warning,) = warnings_of(launched(drifting(at, steps), 3), 3)
    assert f"diverged between {when}, in '2.bias'" in warning
    assert "ranks 0, 2; rank 1.\nThe cause cannot be seen" in warning


def test_it_can_be_an_error_or_be_ignored():
    endings = endings_of_processes(launched(drifting(5, 9), 3, on_divergence="raise"), 3)
    assert [(type(ending.error), ending.error.ranks) for ending in endings] == [(MismatchError, (1,))] * 3
    assert warnings_of(launched(drifting(5, 9), on_divergence="ignore"), 2) == []


def test_as_an_error_it_keeps_the_weights_out_of_a_checkpoint(tmp_path):
    def train(fabric):
        model, optimizer = set_up(fabric)
        train_steps(fabric, model, optimizer, 5)
        fabric.save(tmp_path / "good.ckpt", {"model": model})
        if fabric.global_rank:
            nudge(model.module[0].weight)
        return str(error_of(lambda: fabric.save(tmp_path / "bad.ckpt", {"model": model}))[0])

    for message in in_processes(launched(train, on_divergence="raise"), 2):
        assert "diverged after step 5, in '0.weight'" in message
    assert [path.name for path in tmp_path.iterdir()] == ["good.ckpt"]


def test_a_trainer_compares_at_an_epochs_end_and_names_the_setting():
    def decay(module):
        if module.global_rank == 1 and module.global_step == 9:
            module.optimizers().param_groups[0]["lr"] = 0.001

    (warning,) = warnings_of(lambda _: new_trainer(max_epochs=3).fit(Module(decay, batches=11)), 2)
    assert "between step 8 and step 11, in 'net.0.weight'" in warning
    assert "settings differ between ranks:\n  rank 0  lr=0.01\n  rank 1  lr=0.001\n" in warning


@pytest.mark.slow
def test_with_fabric_an_epoch_ends_with_its_loader():
    def train(fabric):
        model, optimizer = set_up(fabric)
        for epoch in range(3):
            for index, _ in enumerate(DataLoader(range(11))):
                if (fabric.global_rank, epoch, index) == (1, 0, 9):
                    nudge(model.module[0].bias)
                train_steps(fabric, model, optimizer, 1)

    assert "between step 8 and step 11" in warnings_of(launched(train), 2)[0]


@pytest.mark.slow
def test_drift_after_uneven_inputs_is_found():
    def train(fabric):
        with_uneven_inputs(fabric, *(pair := set_up(fabric)))
        train_steps(
            fabric, *pair, 130, lambda step: fabric.global_rank and step == 20 and nudge(pair[0].module[0].bias)
        )

    assert "in '0.bias'" in warnings_of(launched(train), 2)[0]


@pytest.mark.slow
def test_a_step_that_one_rank_skips_is_found(tmp_path):
    def train(fabric):
        model, optimizer = set_up(fabric)
        for step in range(7):
            fabric.backward(model(rows(fabric)).square().mean())
            if (fabric.global_rank, step) != (1, 5):
                optimizer.step()
        fabric.save(tmp_path / "last.ckpt", {"model": model})

    assert "between step 4 and step 7" in warnings_of(launched(train), 2)[0]


@pytest.mark.slow
@pytest.mark.parametrize("on_divergence", ["warn", "raise"])
@pytest.mark.parametrize("steps", [(3, 4), (4, 3)], ids=str)
def test_nobody_waits_for_a_digest_that_some_ranks_never_take(steps, on_divergence, tmp_path, monkeypatch):
    for name in ("_VERDICT_SECONDS", "_VERDICT_SECONDS_TO_RAISE"):
        monkeypatch.setattr(f"fabric_pg._insight.insight.{name}", 3600)

    def train(fabric):
        model, optimizer = set_up(fabric)
        for epoch in range(2):
            with model._forward_module.join():
                train_steps(fabric, model, optimizer, steps[fabric.global_rank])
            if epoch == 0:
                fabric.save(tmp_path / "last.ckpt", {"model": model})

    assert warnings_of(launched(train, on_divergence=on_divergence), 2) == []


def unfrozen_later(fabric):
    (net := new_net())[0].requires_grad_(False)
    model, optimizer = set_up(fabric, net)
    train_steps(fabric, model, optimizer, 8, lambda step: net[0].requires_grad_(step > 4))


def outside_the_module(fabric):
    net, scale = new_net(), nn.Parameter(torch.ones(()))
    model, optimizer = fabric.setup(net, torch.optim.SGD([*net.parameters(), scale], lr=0.01))
    fabric.backward((scale * model(rows(fabric))).square().mean())
    optimizer.step()


@pytest.mark.sample("unfrozen")
@pytest.mark.parametrize(
    ("train", "cause"),
    [
        (unfrozen_later, "'0.weight', which is trained: it was frozen"),
        (outside_the_module, r"'parameter 4 of the optimizer, of shape \[\]', which is trained: it is in the opt"),
    ],
    ids=["unfrozen", "outside"],
)
def test_a_trained_parameter_that_ddp_does_not_reduce_is_the_cause(train, cause):
    (warning,) = warnings_of(launched(train), 2)
    assert re.search(f"DDP does not reduce the gradient of {cause}", warning)


@pytest.mark.sample("parameters")
@pytest.mark.parametrize("kind", ["parameters", "buffers"])
def test_another_order_is_found_at_set_up(kind):
    def train(fabric):
        net = new_net()
        for name in "ab" if fabric.global_rank else "ba":
            net.register_buffer(name, torch.ones(1)) if kind == "buffers" else net.add_module(name, nn.Linear(1, 1))
        return error_of(lambda: fabric.setup(net))[0]

    for error in in_processes(launched(train, on_divergence="raise"), 2):
        assert re.search(r"at position 4\n  rank 0  b\S*\n  rank 1  a\S*\nDDP pairs them by position", str(error))


def with_batch_norm_and_an_ignored_parameter(fabric):
    net = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["2.weight"])
    train_steps(fabric, *set_up(fabric, net), 5)


def with_zero(fabric):
    model = fabric.setup_module(new_net())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    train_steps(fabric, model, fabric.setup_optimizers(optimizer), 5)


def with_uneven_inputs(fabric, *pair):
    model, optimizer = pair or set_up(fabric)
    for _ in range(3):
        with model._forward_module.join():
            train_steps(fabric, model, optimizer, 3 + 2 * fabric.global_rank)


def with_an_optimizer_of_one_rank(fabric):
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net := new_net(), ["2.weight"])
    model, optimizer = set_up(fabric, net)
    own = fabric.setup_optimizers(torch.optim.SGD([nn.Parameter(torch.ones(1)), net[2].weight], lr=0.01))
    for _ in range(9):
        fabric.backward(model(rows(fabric)).square().mean())
        for one in [own, optimizer] if fabric.global_rank else [optimizer]:
            one.step()


def with_a_conversion_on_rank_0_after_the_training(fabric):
    fabric.kept = set_up(fabric)
    train_steps(fabric, *fabric.kept, 10)
    if fabric.global_rank == 0:
        fabric.kept[0].half()


def with_two_checkpoints_of_one_step(fabric):
    model, optimizer = set_up(fabric)
    train_steps(fabric, model, optimizer, 1)
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(3):
            fabric.save(f"{folder}/last.ckpt", {"model": model})
            nudge(model.module[0].weight)
            time.sleep(0.2 * fabric.global_rank)


def with_fsdp(fabric):
    model = fabric.setup_module(new_net())
    train_steps(fabric, model, fabric.setup_optimizers(torch.optim.SGD(model.parameters(), lr=0.1)), 5)


def with_shards_along_another_axis(fabric):
    net = new_net()
    nn.init.constant_(net[0].weight, fabric.collective["tp"].rank)
    train_steps(fabric, *set_up(fabric, net), 5)


@pytest.mark.sample("batch-norm")
@pytest.mark.parametrize(
    ("train", "size", "arguments"),
    [
        (with_batch_norm_and_an_ignored_parameter, 2, {}),
        (with_zero, 2, {}),
        (with_a_conversion_on_rank_0_after_the_training, 2, {}),
        (with_two_checkpoints_of_one_step, 2, {"mesh": {"dp": 2, "tp": 1}, "data_parallel": "dp"}),
        (with_uneven_inputs, 2, {}),
        (with_an_optimizer_of_one_rank, 2, {}),
        (with_shards_along_another_axis, 4, {"mesh": {"dp": 2, "tp": 2}, "data_parallel": "dp"}),
        pytest.param(
            with_fsdp, 2, {"strategy": ModelParallelStrategy(lambda net, _: fully_shard(net), 2, 1)}, marks=needs_fsdp
        ),
    ],
    ids=["batch-norm", "zero", "afterwards", "two-checkpoints", "join", "own-optimizer", "mesh", "fsdp"],
)
def test_what_is_meant_to_differ_is_no_alarm(train, size, arguments):
    assert warnings_of(launched(train, size, **arguments), size) == []


@pytest.mark.slow
def test_the_weights_are_those_of_stock():
    def weights(plugins):
        def main(rank):
            torch.manual_seed(rank)
            (trainer := new_trainer() if plugins else stock()).fit(module := Module())
            return trainer.global_step, module.state_dict(), torch.rand(1)

        return in_processes(main, 2)

    def stock():
        return type(new_trainer())(accelerator="cpu", devices=2, max_epochs=1, logger=False, enable_checkpointing=False)

    torch.testing.assert_close(weights(True), weights(False), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.uint8])
@pytest.mark.parametrize("length", [1, 3, 8, 13])
def test_a_digest_sees_every_value_wherever_the_tensor_lies(dtype, length):
    values = torch.arange(1, length + 2).to(dtype)[1:]
    assert _sum_of_bits(values) == _sum_of_bits(values.clone()) == _sum_of_bits(values.repeat_interleave(2)[::2])
    for index in range(length):
        (other := values.clone())[index] = 0
        assert _sum_of_bits(other) != _sum_of_bits(values)


def test_the_schedule():
    due = [step for step in range(1, 350) if is_due(step, calls=2 + 3 * step, calls_in_step=3)]
    assert due == [1, 2, 3, 4, 8, 16, 32, 64, 101, 202, 303]


@pytest.mark.parametrize("kind", [TorchCollective, GlooCollective])
def test_bad_arguments_are_named(kind):
    for name, value in [("on_divergence", "error"), ("on_divergence", True), ("report_dir", 3), ("report_dir", "")]:
        with pytest.raises((TypeError, ValueError), match=f"`{name}` must be"):
            kind(**{name: value})
    with pytest.raises(ValueError, match="local folder"):
        new_fabric(report_dir="s3://bucket/reports")
