"""The backend is the one that the user chose, and one that we do not know is never taken for Gloo."""

import os

import pytest
import torch
import torch.distributed as dist
from gpus import device_of, gpu_fabric
from harness import error_of, in_processes, isolated
from lightning.fabric.strategies import DDPStrategy
from torch.testing._internal.distributed.fake_pg import FakeStore

from fabric_pg import TorchCollective
from fabric_pg._c10d.backends import backend_for
from fabric_pg._c10d.nccl_watchdog import nccl_watchdog_disabled


def kind_of(group):
    return backend_for(group, "cuda").name()


def has_backend(name):
    if name == "nccl-legacy":
        return has_backend("nccl2") and dist.ProcessGroupNCCL is not dist.ProcessGroupNCCL2
    return name == "nccl" or hasattr(dist, "ProcessGroupNCCL2")


@pytest.mark.nccl
@pytest.mark.parametrize("name", list(filter(has_backend, ["nccl", "nccl2", "nccl-lazy", "nccl-legacy"])))
def test_named_groups_and_recoveries_keep_the_users_backend(name):
    def train(fabric):
        collective, kinds = fabric.collective, []
        for _ in range(2):
            kinds += [kind_of(dist.group.WORLD), kind_of(collective["dp"].group), dist.get_backend()]
            x, rank = torch.ones(1, device=fabric.device), collective.rank
            assert collective["dp"].sendrecv(collective["dp"].sum(x), (rank + 1) % 3, x, (rank - 1) % 3).item() == 3
            assert fabric.all_reduce(x).item() == 3
            collective.barrier()
            collective.recover()
        return kinds

    def stock(rank):
        torch.cuda.set_device(device := device_of(rank))
        dist.init_process_group(name, rank=0, world_size=1, store=dist.HashStore(), device_id=device)
        return kind_of(dist.group.WORLD)

    (kind,) = in_processes(stock, 1)
    strategy = DDPStrategy(process_group_backend=name)
    results = in_processes(lambda _: gpu_fabric(3, strategy, mesh={"dp": -1}).launch(train), 3)
    assert results == [[kind, kind, name] * 2] * 3


@pytest.mark.nccl
def test_a_collective_on_its_own_store_uses_the_gpu_of_its_tensors():
    def work(rank):
        store, _, size = next(dist.rendezvous("env://"))
        with TorchCollective().setup(store=store, rank=rank, world_size=size, backend="nccl") as collective:
            torch.cuda.set_device(device_of(1 - rank))
            return collective.sum(torch.ones(1, device="cuda")).item()

    assert in_processes(work, 2) == [2, 2]


@pytest.mark.nccl
def test_an_unknown_backend_under_fabric_is_refused():
    def work(rank):
        dist.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
        return str(error_of(gpu_fabric().launch)[0])

    for message in in_processes(work, 2):
        assert "backend for CUDA tensors is 'fake'" in message


@isolated
def test_an_unknown_backend_beside_gloo_is_refused():
    dist.init_process_group("cpu:gloo,cuda:fake", rank=0, world_size=1, store=dist.HashStore())
    with pytest.raises(ValueError, match=r"(?i)backend for CUDA tensors is 'fake.*'nccl2'"):
        TorchCollective().setup()


def test_the_watchdogs_variables_are_put_back(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    before = dict(os.environ)
    with nccl_watchdog_disabled():
        assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
    assert os.environ == before
    monkeypatch.undo()
