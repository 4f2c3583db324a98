import itertools
import time
from datetime import timedelta

import lightning as L
import lightning_fabric
import pytest
import torch
import torch.distributed as dist
from harness import (
    FOREVER,
    Resources,
    endings_of_processes,
    error_of,
    event,
    in_processes,
    isolated,
    needs_fsdp,
    stay_away,
)
from lightning.fabric.plugins import MixedPrecision, TorchCheckpointIO
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from models import Model, new_fabric
from torch.distributed.fsdp import fully_shard

from fabric_pg import (
    AbortedError,
    AbortTorchDistributed,
    CollectiveTimeoutError,
    GlooCollective,
    GroupClosedError,
    PeerFailedError,
    TorchCollective,
)


def count(fabric):
    return fabric.collective.all_reduce(torch.ones(1)).item()


def test_the_lightning_fabric_package():
    assert in_processes(lambda _: new_fabric(kind=lightning_fabric.Fabric).launch(count), 2) == [2, 2]


def test_the_launched_function_ends_the_groups_and_leaves_lightning_its_own():
    def work(rank):
        fabric = new_fabric(mesh={"dp": -1})
        handle = fabric.launch(lambda it: it.collective["dp"])
        with pytest.raises(GroupClosedError):
            handle.barrier()
        before = Resources.now()
        second = fabric.launch(lambda it: (count(it), it.collective.group is dist.group.WORLD))
        before.assert_restored()
        return second, fabric.all_reduce(1.0, reduce_op="sum").item()

    assert in_processes(work, 2) == [((2, True), 2)] * 2


def test_a_subclass_with_run():
    class Job(L.Fabric):
        def __init__(self):
            super().__init__(accelerator="cpu", devices=2, plugins=GlooCollective())

        def run(self):
            return count(self)

    def work(rank):
        job = Job()
        return job.run(), list(job.collective.groups)

    assert in_processes(work, 2) == [(2, [])] * 2


@pytest.mark.parametrize("strategy", ["auto", "ddp"])
@isolated
def test_one_device(strategy):
    fabric = new_fabric(1, strategy=strategy, mesh={"dp": -1, "tp": 1})
    if strategy == "ddp":
        fabric.launch()
    assert fabric.collective["tp"].all_gather([torch.empty(2)], torch.ones(2))[0].tolist() == [1, 1]
    assert fabric.collective["dp"].group.size() == 1
    assert dist.is_initialized() == (strategy == "ddp")
    assert fabric.collective.device_mesh.shape == (1, 1)
    fabric.collective.teardown()
    assert dist.is_initialized() == (strategy == "ddp")


def test_a_lightning_module_reaches_it_through_its_trainer():
    def work(rank):
        fabric = new_fabric()
        fabric.launch()
        model = fabric.setup(Model())
        return model.trainer.collective is fabric.collective and count(model.trainer)

    assert in_processes(work, 2) == [2, 2]


@needs_fsdp
def test_model_parallel_strategy():
    def work(rank):
        fabric = new_fabric(
            strategy=ModelParallelStrategy(lambda model, _: fully_shard(model, mesh=fabric.collective.device_mesh)),
            mesh={"dp": -1},
        )
        fabric.launch()
        model = fabric.setup(torch.nn.Linear(2, 2))
        fabric.backward(model(torch.full((1, 2), float(rank))).sum())
        return model.weight.grad.full_tensor().tolist(), count(fabric)

    assert in_processes(work, 2) == [([[0.5, 0.5]] * 2, 2)] * 2


def test_fsdp_strategy():
    class OnCpu(FSDPStrategy):
        """Lightning refuses the class itself without a GPU."""

    assert in_processes(lambda _: new_fabric(strategy=OnCpu()).launch(count), 2) == [2, 2]


def test_the_strategys_timeout_is_the_default():
    def work(rank):
        fabric = new_fabric(strategy=DDPStrategy(timeout=timedelta(seconds=4)), groups={"pair": [0, 1]})
        fabric.launch()
        return stay_away(fabric.collective) if rank else error_of(fabric.collective["pair"].barrier)[0]

    error = in_processes(work, 2)[0]
    assert type(error) is CollectiveTimeoutError
    assert "after 4 s" in str(error)


@isolated
def test_other_plugins_keep_their_place():
    plugins = [MixedPrecision("bf16-mixed", "cpu"), TorchCollective(), TorchCheckpointIO(), LightningEnvironment()]
    fabric = L.Fabric(accelerator="cpu", devices=2, plugins=plugins)
    strategy = fabric.strategy
    assert [strategy.precision, fabric.collective, strategy.checkpoint_io, strategy.cluster_environment] == plugins


@isolated
def test_a_fabric_without_the_plugin_is_untouched():
    new_fabric()
    plain = L.Fabric(accelerator="cpu", devices=2, plugins=[TorchCheckpointIO()])
    assert not hasattr(plain, "collective")
    members = [*vars(plain).values(), *vars(plain.strategy).values()]
    assert not [member for member in members if type(member).__module__.startswith("fabric_pg")]


@isolated
def test_bad_use():
    with pytest.raises(ValueError, match=r"`plugins` holds 2 collectives.*Pass one"):
        L.Fabric(plugins=[TorchCollective(), GlooCollective()])
    with pytest.raises(RuntimeError, match=r"fabric\.launch\(\)"):
        count(new_fabric())
    with pytest.raises(ValueError, match="does not fit"):
        new_fabric(1, mesh={"dp": 2}).launch()


def test_a_mesh_that_does_not_fit_is_the_error_of_every_rank():
    endings = endings_of_processes(lambda _: new_fabric(3, mesh={"dp": -1, "tp": 2}).launch(), 3)
    assert [type(ending.error) for ending in endings] == [ValueError] * 3


@isolated
def test_a_lightning_that_lacks_a_name_gets_one_clear_error():
    del L.Fabric._wrap_with_setup
    with pytest.raises(RuntimeError, match=r"cannot attach to lightning 2\..*`Fabric._wrap_with_setup`"):
        new_fabric()
    assert L.Fabric(accelerator="cpu").world_size == 1


def test_fabrics_default_group_survives_other_collectives():
    def work(rank):
        fabric = L.Fabric(accelerator="cpu", devices=3)
        fabric.launch()
        for order in itertools.permutations(range(2)):
            collectives = [TorchCollective().setup(), TorchCollective().create_group(ranks=[0, 1])]
            for index in order * 2:
                collectives[index].teardown()
        return fabric.all_reduce(1.0, reduce_op="sum").item()

    assert in_processes(work, 3) == [3] * 3


def backward(fabric):
    model = fabric.setup(torch.nn.Linear(1, 1))
    return lambda: fabric.backward(model(torch.ones(1, 1)).sum())


def first(fabric):
    with fabric.rank_zero_first():
        pass


WAITS = {
    "collective": lambda fabric: lambda: count(fabric),
    "barrier": lambda fabric: fabric.barrier,
    "all_reduce": lambda fabric: lambda: fabric.all_reduce(1.0),
    "backward": backward,
}


@pytest.mark.sample("backward-function", "barrier-with", "collective-function")
@pytest.mark.parametrize("block", ["function", "with"])
@pytest.mark.parametrize("wait", WAITS)
def test_an_exception_frees_the_others_while_its_rank_lingers(wait, block):
    freed = [event(), event()]

    def train(fabric):
        call = WAITS[wait](fabric)
        if fabric.global_rank == 2:
            time.sleep(0.3)
            raise KeyError("no such batch")
        error, _ = error_of(call)
        freed[fabric.global_rank].set()
        return error

    def work(rank):
        fabric = new_fabric(3)
        try:
            if block == "function":
                return fabric.launch(train)
            fabric.launch()
            with fabric.collective:
                return train(fabric)
        except KeyError:
            return all(it.wait(FOREVER) for it in freed)

    *errors, culprit_saw_them_freed = in_processes(work, 3)
    assert culprit_saw_them_freed is True
    for error in errors:
        assert (type(error), error.ranks) == (PeerFailedError, (2,))
        assert 'raise KeyError("no such batch")' in str(error)


def test_abort_reaches_groups_that_others_made():
    def train(fabric):
        theirs = dist.new_group([0, 1])
        if fabric.global_rank == 0:
            with fabric.rank_zero_first():
                time.sleep(0.3)
                fabric.collective.abort()
        if fabric.global_rank == 1:
            assert isinstance(error_of(lambda: first(fabric))[0], RuntimeError)
            dist.all_reduce(torch.ones(1), group=theirs)

    endings = endings_of_processes(lambda _: new_fabric().launch(train), 2)
    assert [(type(ending.error), ending.error.ranks) for ending in endings] == [(AbortedError, (0,))] * 2


@pytest.mark.parametrize("steps", [[], [AbortTorchDistributed()]], ids=["plain", "default-group-destroyed"])
def test_after_an_abort_lightnings_own_collectives_raise(steps):
    def work(rank):
        fabric = new_fabric(on_abort=steps)
        fabric.launch()
        fabric.barrier()
        if rank:
            time.sleep(0.2)
            fabric.collective.abort("enough")
        stay_away(fabric.collective)
        fabric.collective.teardown()
        calls = [lambda: fabric.all_reduce(1.0), lambda: fabric.all_gather(1.0), lambda: fabric.broadcast(1)]
        return {
            type(error_of(call)[0])
            for call in [*calls, fabric.barrier, lambda: first(fabric), *([] if steps else [fabric.collective.setup])]
        }, dist.is_initialized()

    assert in_processes(work, 2) == [({AbortedError}, not steps)] * 2


def test_with_leaves_an_attached_collective_open():
    def work(rank):
        fabric = new_fabric()
        fabric.launch()
        with fabric.collective:
            count(fabric)
        return count(fabric)

    assert in_processes(work, 2) == [2, 2]
