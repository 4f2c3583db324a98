"""`save_on_exception`, when one rank raises while the others are in the next step."""

import os
import time

import lightning as L
import pytest
import torch
import torch.distributed as dist
from gpus import gpu_trainer, placement
from harness import die, endings_of_processes, in_processes, needs, needs_fsdp, stay_away
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint, RichProgressBar
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from models import QUIET, new_trainer
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from fabric_pg import PeerFailedError, TorchCollective
from fabric_pg._lightning.exception_saves import _saves_on_exception

pytestmark = needs("lightning>=2.5.3", "`save_on_exception`")

STEPS = 3
STRATEGIES = {
    "ddp": lambda: "ddp",
    "fsdp1": lambda: FSDPStrategy(auto_wrap_policy={torch.nn.Linear}),
    "fsdp2": lambda: ModelParallelStrategy(2, 1, save_distributed_checkpoint=False),
}


class Net(L.LightningModule):
    """It has running statistics, and syncs a logged value and a metric in each step."""

    def __init__(self, fault=lambda: None, rank=1, hook="training_step"):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 2))
        self.register_buffer("average", torch.zeros(()))
        self.mean, self.fault, self.where = MeanMetric(dist_sync_on_step=True), fault, (hook, rank, STEPS)

    def configure_model(self):
        if self.device_mesh is not None:
            for layer in (self.net[0], self.net[2], self.net):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def strike(self, hook):
        if (hook, self.global_rank, self.global_step) == self.where:
            time.sleep(0.5)
            self.fault()

    def on_train_batch_start(self, batch, index):
        self.strike("on_train_batch_start")

    def training_step(self, batch):
        self.strike("training_step")
        loss = self.net(batch).square().mean()
        self.average = (self.average + loss.detach()) / 2
        self.strike("before the logs")
        self.log("loss", loss, sync_dist=True, on_epoch=True)
        self.mean(loss.detach())
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.strike("on_before_optimizer_step")

    def on_train_epoch_end(self):
        self.strike("on_train_epoch_end")

    def train_dataloader(self):
        batches = STEPS if self.where[0] == "on_train_epoch_end" else 2 * STEPS
        return DataLoader(torch.randn(8 * batches, 4, generator=torch.Generator().manual_seed(0)), batch_size=4)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def saving_in(folder):
    saver = ModelCheckpoint(folder, filename="{step}", save_on_exception=True, save_last=True)
    return {"callbacks": [saver], "enable_checkpointing": True}


def fit_until_fault(folder, strategy, *arguments, make_trainer=gpu_trainer):
    def work(rank):
        make_trainer(2, strategy=STRATEGIES[strategy](), **saving_in(folder)).fit(Net(*arguments))

    return [type(ending.error) for ending in endings_of_processes(work, 2)]


def assert_is_undisturbed(path, strategy, hook, place):
    """It must equal the checkpoint of a run without the plugin that has stopped before the fault."""

    def work(rank):
        trainer = L.Trainer(**place(STRATEGIES[strategy]()), max_steps=STEPS, **QUIET)
        trainer.fit(Net(hook=hook, rank=-1))
        trainer.save_checkpoint(path.with_name("stock.ckpt"))

    in_processes(work, 2)
    saved, stock = (torch.load(file, "cpu", weights_only=False) for file in (path, path.with_name("stock.ckpt")))
    assert saved["global_step"] == STEPS
    # As in stock, a forward pass that was not cut off has updated the running statistics.
    names = [
        name for name in stock["state_dict"] if hook != "before the logs" or not name.startswith(("net.1.", "average"))
    ]
    torch.testing.assert_close(*({name: state["state_dict"][name] for name in names} for state in (saved, stock)))
    torch.testing.assert_close(*(state["optimizer_states"][0]["state"] for state in (saved, stock)))


@pytest.mark.nccl
@pytest.mark.parametrize(
    ("strategy", "rank", "hook"),
    [
        ("ddp", 0, "training_step"),
        ("ddp", 1, "before the logs"),
        ("ddp", 1, "on_train_epoch_end"),
        ("fsdp1", 1, "on_train_batch_start"),
        ("fsdp1", 1, "training_step"),
        ("fsdp1", 0, "before the logs"),
        ("fsdp2", 1, "training_step"),
        ("fsdp2", 0, "on_train_epoch_end"),
    ],
)
def test_the_last_whole_step_is_saved(strategy, rank, hook, tmp_path):
    errors = fit_until_fault(tmp_path, strategy, lambda: 1 / 0, rank, hook)
    assert errors == [ZeroDivisionError if own == rank else PeerFailedError for own in range(2)]
    assert sorted(os.listdir(tmp_path)) == ["last.ckpt", f"step={STEPS}.ckpt"]
    hook = "before the logs" if (strategy, rank) == ("ddp", 1) and hook != "on_train_epoch_end" else hook
    assert_is_undisturbed(tmp_path / "last.ckpt", strategy, hook, lambda chosen: placement(L.Trainer, 2, chosen))


@needs_fsdp
@pytest.mark.slow
def test_a_sharded_model_on_the_cpu_is_saved(tmp_path):
    errors = fit_until_fault(tmp_path, "fsdp2", lambda: 1 / 0, make_trainer=new_trainer)
    assert errors == [PeerFailedError, ZeroDivisionError]
    place = {"accelerator": "cpu", "devices": 2}
    assert_is_undisturbed(tmp_path / "last.ckpt", "fsdp2", "", lambda chosen: place | {"strategy": chosen})


@pytest.mark.nccl
@pytest.mark.parametrize(("strategy", "files"), [("ddp", ["last.ckpt", f"step={STEPS}.ckpt"]), ("fsdp1", [])])
def test_a_kill_leaves_a_whole_checkpoint_or_none(strategy, files, tmp_path, either_link):
    assert fit_until_fault(tmp_path, strategy, die)[0] is PeerFailedError
    assert sorted(os.listdir(tmp_path)) == files


@pytest.mark.nccl
def test_weights_that_the_programs_own_call_may_have_spoilt_are_not_saved(tmp_path):
    class Averaging(Net):
        def training_step(self, batch):
            loss = super().training_step(batch)
            self.strike("before the average")
            dist.all_reduce(self.net[2].bias.data, dist.ReduceOp.AVG)
            return loss

    def work(rank):
        saver = ModelCheckpoint(tmp_path, "{step}", save_on_exception=True, save_last="link", every_n_train_steps=2)
        gpu_trainer(callbacks=[saver], enable_checkpointing=True).fit(
            Averaging(lambda: 1 / 0, hook="before the average")
        )

    assert [type(ending.error) for ending in endings_of_processes(work, 2)] == [PeerFailedError, ZeroDivisionError]
    assert (os.listdir(tmp_path).count("step=3.ckpt"), (tmp_path / "last.ckpt").resolve().name) == (0, "step=2.ckpt")


@pytest.mark.nccl
@pytest.mark.parametrize(("rank", "hook"), [(0, "on_train_batch_end"), (1, "on_before_backward")])
def test_a_call_of_the_programs_own_that_has_ended_is_no_obstacle(rank, hook, tmp_path):
    class Reducing(Net):
        def training_step(self, batch):
            dist.all_reduce((loss := super().training_step(batch)).detach().clone())
            return loss

        def on_before_backward(self, loss):
            self.strike("on_before_backward")

        def on_train_batch_end(self, *_):
            dist.all_reduce(torch.ones(1, device=self.device))
            self.strike("on_train_batch_end")

    endings_of_processes(lambda _: gpu_trainer(**saving_in(tmp_path)).fit(Reducing(lambda: 1 / 0, rank, hook)), 2)
    assert "last.ckpt" in os.listdir(tmp_path)


@pytest.mark.nccl
def test_fsdp_is_saved_when_all_ranks_raise_in_a_forward_pass(tmp_path):
    def work(rank):
        gpu_trainer(strategy=STRATEGIES["fsdp1"](), **saving_in(tmp_path)).fit(Net(lambda: 1 / 0, rank))

    assert [type(ending.error) for ending in endings_of_processes(work, 2)] == [ZeroDivisionError] * 2
    assert_is_undisturbed(tmp_path / "last.ckpt", "fsdp1", "", lambda chosen: placement(L.Trainer, 2, chosen))


@pytest.mark.nccl
def test_shards_of_two_steps_are_not_saved_together(tmp_path):
    class Slow(Net):
        def on_before_optimizer_step(self, optimizer):
            if (self.global_rank, self.global_step) == (0, STEPS):
                # The failure comes between this rank's fence and its update.
                stay_away(self.trainer.collective)
            super().on_before_optimizer_step(optimizer)

    def work(rank):
        model, plugin = Slow(lambda: 1 / 0, hook="on_before_optimizer_step"), TorchCollective(teardown_timeout=4)
        gpu_trainer(strategy=STRATEGIES["fsdp2"](), plugin=plugin, **saving_in(tmp_path)).fit(model)

    assert [type(ending.error) for ending in endings_of_processes(work, 2)] == [PeerFailedError, ZeroDivisionError]
    assert os.listdir(tmp_path) == []


def test_which_callbacks_ask_for_a_fence_in_each_step(tmp_path):
    class Own(L.Callback):
        def on_exception(self, *_):
            pass

    asking = [ModelCheckpoint(save_on_exception=True), OnExceptionCheckpoint(tmp_path), Own()]
    asking.append(LambdaCallback(on_exception=lambda *_: None))
    others = [ModelCheckpoint(), L.Callback(), LambdaCallback(), RichProgressBar.__new__(RichProgressBar)]
    trainer, answers = L.Trainer(**QUIET), []
    for callback in (*asking, *others):
        trainer.callbacks = [callback]
        answers.append(_saves_on_exception(trainer))
    assert answers == [True] * len(asking) + [False] * len(others)
