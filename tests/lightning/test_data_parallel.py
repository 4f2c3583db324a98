"""Lightning on named groups: `data_parallel`, and its own reductions and gathers."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from harness import in_processes, isolated
from lightning.fabric.strategies import DDPStrategy, ModelParallelStrategy
from models import Model, new_fabric, new_trainer
from torch.utils.data import DataLoader

from fabric_pg import TorchCollective

MESH = {"mesh": {"dp": -1, "tp": 2}, "data_parallel": "dp"}
SAMPLES = torch.arange(8.0)[:, None]


def shard(rank):
    """Differs along "tp", and along "dp" only until DDP has broadcast it."""
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, rank + 1)
    return layer


def test_under_fabric():
    def train(fabric):
        model = fabric.setup(shard(fabric.global_rank))
        (batch,) = fabric.setup_dataloaders(DataLoader(SAMPLES, batch_size=4))
        fabric.backward(model(batch).square().mean())
        return batch.flatten().tolist(), model.weight.item(), model.weight.grad.item()

    slope = 2 * SAMPLES.square().mean().item()
    expected = [(list(range(rank // 2, 8, 2)), rank % 2 + 1, (rank % 2 + 1) * slope) for rank in range(4)]
    assert in_processes(lambda _: new_fabric(4, **MESH).launch(train), 4) == expected


class Sharded(Model):
    def setup(self, stage):
        if stage == "fit":
            self.layer, self.seen = shard(self.global_rank), []

    def training_step(self, batch):
        self.seen += batch.flatten().tolist()
        return self.layer(batch).square().mean() / 100

    def teardown(self, stage):
        pass


def test_under_a_trainer_and_evaluation_keeps_the_shards():
    def work(rank):
        trainer, model = new_trainer(4, plugin=TorchCollective(**MESH)), Sharded()
        trainer.fit(model, DataLoader(SAMPLES, batch_size=4))
        trainer.test(model, verbose=False)
        return model.seen, model.layer.weight.item(), trainer.distributed_sampler_kwargs

    results, shrink = in_processes(work, 4), 1 - 0.1 * 2 * SAMPLES.square().mean().item() / 100
    assert sorted(results[0][0] + results[2][0]) == list(range(8))
    for rank, (seen, weight, sampler) in enumerate(results):
        assert (seen, sampler) == (results[rank ^ 1][0], {"num_replicas": 2, "rank": rank // 2})
        assert weight == pytest.approx((rank % 2 + 1) * shrink)


def test_another_fabric_in_the_process_is_left_alone():
    def work(rank):
        new_fabric(2, **MESH).launch()
        (stock := L.Fabric(accelerator="cpu", devices=2)).launch()
        return stock.strategy.distributed_sampler_kwargs

    assert in_processes(work, 2) == [{"num_replicas": 2, "rank": rank} for rank in range(2)]


@isolated
def test_one_device_needs_no_ddp():
    fabric = new_fabric(1, mesh={"dp": -1}, data_parallel="dp")
    assert fabric.setup(shard(0))(SAMPLES).sum() == 28


@isolated
def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="`data_parallel` is 'dp', which is no axis of `mesh`"):
        TorchCollective(data_parallel="dp")
    with pytest.raises(ValueError, match=r"the strategy is ModelParallelStrategy.*device_mesh\['dp'\]"):
        new_fabric(2, strategy=ModelParallelStrategy(print), **MESH)
    with pytest.raises(ValueError, match="both choose DDP's group"):
        new_fabric(2, strategy=DDPStrategy(process_group=dist.ProcessGroup(0, 1)), **MESH)


@pytest.mark.parametrize("form", ["handle", "name", "torch"])
def test_fabrics_own_calls_take_a_named_group(form):
    def train(fabric):
        handle, rank = fabric.collective["dp"], fabric.global_rank
        group = {"handle": handle, "name": "dp", "torch": handle.group}[form]
        own = torch.tensor(float(rank), requires_grad=True)
        gathered = fabric.all_gather(own, group, sync_grads=True)
        # torch's own backward pass takes a rank of the group for a global one.
        if form != "torch":
            gathered.sum().backward()
            assert own.grad == 2
        reduced = fabric.all_reduce({"rank": float(rank)}, group)["rank"], fabric.all_reduce(rank, group, "max")
        return [it.tolist() for it in (*reduced, gathered)], fabric.all_gather(own, group).requires_grad

    expected = [([rank % 2 + 1, rank % 2 + 2, [rank % 2, rank % 2 + 2]], False) for rank in range(4)]
    assert in_processes(lambda _: new_fabric(4, mesh=MESH["mesh"]).launch(train), 4) == expected


def test_the_mean_of_integers_is_not_rounded():
    def train(fabric):
        return fabric.all_reduce(fabric.global_rank, group="world").item()

    assert in_processes(lambda _: new_fabric().launch(train), 2) == [0.5, 0.5]
