"""Adding the plugin changes nothing else."""

import copy
import io
import itertools
import os
import re
import weakref
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import torchmetrics
from harness import in_processes, isolated, on_ranks
from lightning.fabric.strategies import DDPStrategy, SingleDeviceStrategy
from models import new_fabric
from running import fresh_python
from torch.distributed.tensor import Shard, distribute_tensor
from torch.jit._script import script  # torch 2.16 has no public name for it.

from fabric_pg import TorchCollective
from fabric_pg._c10d.nccl_watchdog import nccl_watchdog_disabled
from fabric_pg.testing import run

IMPORTS = """
import importlib, sys
from lightning_utilities.core import rank_zero

*packages, last = sys.argv[1:]
for package in packages:
    importlib.import_module(package)
logger, loaded = rank_zero.log, set(sys.modules)
import fabric_pg

plugins = [fabric_pg.TorchCollective()]
assert not packages or rank_zero.log is logger, rank_zero.log
for package in ("pytorch_lightning", "lightning_fabric"):
    assert (package in sys.modules) == (package in loaded), package
for package in last.split(","):
    module = importlib.import_module(package)
    for kind in filter(None, (getattr(module, name, None) for name in ("Fabric", "Trainer"))):
        assert kind(accelerator="cpu", devices=1, plugins=plugins).collective is plugins[0]
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "order",
    [
        ["lightning_fabric,pytorch_lightning,lightning"],
        ["lightning", "lightning,pytorch_lightning,lightning_fabric"],
        ["pytorch_lightning", "pytorch_lightning,lightning_fabric"],
    ],
)
def test_no_other_lightning_is_imported_and_each_works_whenever_it_is(order, tmp_path):
    code, output = fresh_python("-c", IMPORTS, *order, cwd=tmp_path)
    assert code == 0, output


@pytest.mark.parametrize("before", [None, "1"])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_variables_are_restored_in_any_order(order, before, monkeypatch):
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    monkeypatch.delenv(name, raising=False) if before is None else monkeypatch.setenv(name, before)
    blocks = [nccl_watchdog_disabled() for _ in order]
    for block in blocks:
        block.__enter__()
    for index in order:
        assert os.environ[name] == "0"
        blocks[index].__exit__(None, None, None)
    assert os.environ.get(name) == before
    with nccl_watchdog_disabled():
        os.environ[name] = "3"
    assert os.environ.pop(name) == "3"
    monkeypatch.undo()


@isolated
def test_patched_and_static_methods_of_a_strategy():
    class Unusual(SingleDeviceStrategy):
        broadcast = staticmethod(lambda obj, src=0: obj + 1)
        all_gather = classmethod(lambda cls, tensor, **_: cls.__name__)

    strategy = Unusual()
    strategy.all_reduce = lambda *_, **__: "own"
    with mock.patch.object(Unusual, "barrier") as before:
        fabric = new_fabric(1, strategy=strategy)
        fabric.barrier()
    with mock.patch.object(Unusual, "barrier", autospec=True) as after:
        fabric.barrier("name")
    before.assert_called_once_with(name=None)
    after.assert_called_once_with(strategy, name="name")
    assert (fabric.broadcast(1), fabric.all_gather(1), fabric.all_reduce(1)) == (2, "Unusual", "own")


@pytest.mark.parametrize("devices", [1, 2])
def test_a_strategy_that_makes_no_default_group(devices):
    class Groupless(DDPStrategy):
        def _setup_distributed(self):
            self._set_world_ranks()

    def work(rank):
        fabric = new_fabric(devices, strategy=Groupless())
        if devices == 1:
            return fabric.launch(lambda it: it.collective.sum(1))
        with pytest.raises(RuntimeError, match="needs torch's default process group, and Groupless has set up 2 ranks"):
            fabric.launch()
        return 2

    assert in_processes(work, devices) == [devices] * devices


def test_the_profiler_sees_the_same_calls_as_on_stock():
    def work(plugins):
        (fabric := L.Fabric(accelerator="cpu", devices=2, plugins=plugins)).launch()
        with torch.profiler.profile() as profile:
            fabric.all_reduce(torch.ones(1000))
            fabric.all_gather(torch.ones(1000))
            fabric.broadcast("text")
            fabric.setup(torch.nn.BatchNorm1d(1000))(torch.ones(2, 1000))
        return {event.key: event.count for event in profile.key_averages() if event.key.startswith("c10d::")}

    stock = in_processes(lambda _: work([]), 2)
    assert in_processes(lambda _: work([TorchCollective()]), 2) == stock
    assert "c10d::allreduce_" in stock[0]


def test_destroying_a_group_frees_ddps_shared_memory_too():
    def segments():
        return len(set(re.findall(r"/dev/shm/fabric_pg-\w+", Path("/proc/self/maps").read_text())))

    def work(rank):
        (fabric := new_fabric()).launch()
        counts = [segments()]
        for _ in range(2):
            fabric.strategy._ddp_kwargs["process_group"] = fabric.collective.groups.create("dp", [0, 1]).group
            model = fabric.setup(torch.nn.Linear(1, 1, bias=False))
            fabric.backward(model(torch.full([1], float(rank))).sum())
            counts.append(segments())
            fabric.collective.groups.destroy("dp")
            counts.append(segments())
        return [count - counts[0] for count in counts], model.weight.grad.item()

    assert in_processes(work, 2) == [([0, 2, 0, 2, 0], 0.5)] * 2


def test_process_groups_have_the_same_names_in_every_run():
    def names(collective):
        with TorchCollective(mesh={"dp": -1}) as second:
            return collective["dp"].group.group_name, second["dp"].group.group_name

    first = run(names, 2, mesh={"dp": -1})
    assert (run(names, 2, mesh={"dp": -1}), len(set(first[0]))) == (first, 2)


def test_a_saved_dtensor_works_in_the_next_job():
    def save(collective):
        torch.save(distribute_tensor(torch.arange(4.0), collective.device_mesh, [Shard(0)]), file := io.BytesIO())
        return file.getvalue()

    def load(collective):
        assert collective.device_mesh.size() == 2
        return torch.load(io.BytesIO(files[collective.rank])).full_tensor().tolist()

    files = run(save, 2, mesh={"dp": 2})
    assert run(load, 2, mesh={"dp": 2}) == [[0, 1, 2, 3]] * 2


def test_a_bound_metric_respects_distributed_available_fn():
    def work(collective):
        def total(answer):
            return torchmetrics.SumMetric(distributed_available_fn=lambda: answer)

        metrics = torchmetrics.MetricCollection({"local": total(False), "all": total(True)}, compute_groups=False)
        for metric in (collective.bind_metric(metrics), alone := collective.bind_metric(total(False))):
            metric.update(1.0)
        metrics["all"].sync(distributed_available=lambda: False)
        return {name: value.item() for name, value in metrics.compute().items()}, alone.compute().item()

    assert on_ranks(work, 2) == [({"local": 1, "all": 2}, 1)] * 2


SCRIPTABLE = {
    "metric": torchmetrics.SumMetric,
    "wrapper": lambda: torchmetrics.MultioutputWrapper(torchmetrics.R2Score(), 2),
    "composition": lambda: torchmetrics.SumMetric() + torchmetrics.MaxMetric(),
    "collection": lambda: torchmetrics.MetricCollection([torchmetrics.SumMetric()]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", SCRIPTABLE)
def test_a_model_with_a_bound_metric_can_be_scripted(kind):
    model = torch.nn.Linear(1, 1)
    model.metric = TorchCollective().bind_metric(SCRIPTABLE[kind]())
    assert script(model)(torch.ones(1)) == model(torch.ones(1))


def test_a_bound_cat_state_is_a_list_as_in_one_process():
    def work(collective):
        (metric := collective.bind_metric(torchmetrics.CatMetric())).update(float(collective.rank))
        with metric.sync_context():
            return type(metric.value), [entry.item() for entry in metric.value]

    assert on_ranks(work, 2) == [(list, [0, 1])] * 2


def test_a_shallow_copy_of_a_bound_metric_syncs_too():
    def work(collective):
        (metric := collective.bind_metric(torchmetrics.MeanMetric())).update(1.0 + collective.rank)
        return copy.copy(metric).compute().item(), metric.compute().item()

    assert on_ranks(work, 2) == [(1.5, 1.5)] * 2


@pytest.mark.parametrize("method", ["compute", "sync"])
def test_a_bound_metric_keeps_no_variable_of_its_caller_alive(method):
    def work(collective):
        metrics = collective.bind_metric(torchmetrics.MetricCollection([torchmetrics.SumMetric()]))
        metrics.update(1.0)
        reference = weakref.ref(tensor := torch.ones(1))
        metrics.compute() if method == "compute" else metrics["SumMetric"].sync()
        del tensor
        return reference() is None

    assert on_ranks(work, 2) == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_a_compiled_step_may_call_fabric(devices):
    def work(rank, plugins):
        (fabric := L.Fabric(accelerator="cpu", devices=devices, plugins=plugins)).launch()
        torch.manual_seed(0)
        model, optimizer = fabric.setup(net := torch.nn.Linear(2, 1), torch.optim.SGD(net.parameters(), 0.1))

        @torch.compile(backend="eager")
        def step(x):
            optimizer.zero_grad()
            fabric.backward(loss := model(x).square().sum())
            optimizer.step()
            fabric.barrier()
            return fabric.all_reduce(loss.detach()) + fabric.all_gather(loss.detach()[None]).sum()

        # On one device the strategy's calls break no graph.
        whole = torch.compile(lambda x: fabric.strategy.all_reduce(x + 1) * 2, backend="eager", fullgraph=devices == 1)
        return [step(torch.ones(2) + rank).item() for _ in range(3)], whole(torch.ones(())).item()

    stock = in_processes(lambda rank: work(rank, []), devices)
    assert in_processes(lambda rank: work(rank, [TorchCollective()]), devices) == stock
