"""A program that works without the plugin works with it, and gets the same numbers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from harness import error_of, in_processes, logged, needs, needs_fsdp
from lightning.pytorch.tuner import Tuner
from models import QUIET, new_fabric
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from fabric_pg import TorchCollective
from fabric_pg._c10d.backends import backends_of
from fabric_pg._c10d.invocation import shows_reductions

pytestmark = pytest.mark.usefixtures("either_transport")


def assert_same(program, size, caplog, **arguments):
    def work(plugins):
        torch.manual_seed(0)
        result = L.Fabric(accelerator="cpu", devices=size, plugins=plugins).launch(program)
        assert logged(caplog) == []
        return result

    ours = in_processes(lambda _: work([TorchCollective(**arguments)]), size)
    torch.testing.assert_close(ours, in_processes(lambda _: work([]), size))


def every_operation(fabric):
    """Each blocking and asynchronous, and twice, since a repeated call takes a shorter way."""
    rank, size, results = fabric.global_rank, fabric.world_size, []

    def own(*shape, dtype=torch.float32):
        return (torch.arange(1, torch.Size(shape).numel() + 1).view(shape) % 7 + rank).to(dtype)

    def row(*shape):
        return [own(*shape) + member for member in range(size)]

    def calls():
        for dtype in (torch.float32, torch.int64, torch.bfloat16, torch.uint8, torch.bool):
            for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT):
                yield dist.all_reduce, own(3, dtype=dtype), op
        for tensor in (
            own(),
            own(0),
            own(50_000),
            own(3, 2).t(),
            own(2, dtype=torch.cfloat),
            nn.Parameter(own(2)).data,
        ):
            yield dist.all_reduce, tensor.clone()
            yield dist.broadcast, torch.real(tensor).clone(), 1
        yield dist.all_reduce, own(4).to_sparse()
        yield dist.all_reduce_coalesced, [own(2), own(3)]
        yield dist.all_gather, row(2, 2), own(2, 2)
        yield dist.all_gather_into_tensor, own(size * 2), own(2)
        yield dist.all_gather_into_tensor, (whole := own(size * 9000)), whole.chunk(size)[rank]
        yield dist.reduce_scatter_tensor, own(2), own(size * 2)
        yield dist.gather, own(3), row(3) if rank == 1 else None, 1
        yield dist.scatter, own(3), row(3) if rank == 1 else None, 1
        yield dist.all_to_all_single, own(size * 2, 2), own(size * 2, 2)
        lengths = list(range(size))
        yield dist.all_to_all_single, own(size * rank, 2), own(sum(lengths), 2), [rank] * size, lengths

    for async_op in (False, False, True):
        for function, *arguments in calls():
            work = function(*arguments, async_op=async_op)
            work and work.wait()
            results.append([argument for argument in arguments[:2] if isinstance(argument, torch.Tensor | list)])
        total = own(5)
        work = dist.reduce(total, 1, async_op=async_op)
        work and work.wait()
        results.append(total * (rank == 1))
        results += [fabric.all_reduce(own(2), reduce_op=op) for op in ("mean", "sum", "max")]
        results += [fabric.all_reduce(rank), fabric.all_gather(own(2)), fabric.broadcast({"rank": rank}, src=1)]
    dist.all_gather_object(objects := [None] * size, [rank] * rank)
    return results, objects


@pytest.mark.sample("shm-3-auto", "tcp-2-auto")
@pytest.mark.parametrize("check", ["auto", False])
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_every_operation(size, check, caplog):
    assert_same(every_operation, size, caplog, check=check)


def works(fabric):
    rank, peer, results = fabric.global_rank, 1 - fabric.global_rank, []
    if rank:
        dist.recv(torch.ones(1), 0)
    work = dist.all_reduce(total := torch.ones(2), async_op=True)
    if not rank:
        results += [work.is_completed(), "timed out" in str(error_of(lambda: work.wait(timedelta(seconds=0.05)))[0])]
        dist.send(torch.ones(1), 1)
    doubled = work.get_future().then(lambda done: dist.all_reduce(done.value()[0], async_op=True).get_future().wait())
    results += [doubled.wait(), work.wait(), work.is_completed(), total]
    pair = [
        dist.P2POp(dist.isend, torch.full([3], rank), peer),
        dist.P2POp(dist.irecv, taken := torch.full([3], 9), peer),
    ]
    results += [[work.wait() for work in dist.batch_isend_irecv(pair)], taken]
    results.append(dist.recv(torch.ones(2), tag=5) if rank else dist.send(torch.ones(2), 1, tag=5))
    dist.monitored_barrier()
    # Gloo refuses these, on one rank and on all, and the job goes on.
    if rank:
        error_of(lambda: dist.all_gather([torch.ones(1)], torch.ones(1)))
    error_of(lambda: dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND))
    side = dist.new_group()
    rank or error_of(lambda: dist.monitored_barrier(side, timedelta(seconds=0.2)))
    dist.irecv(torch.ones(1), peer, tag=99)
    return results, functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD).wait()


def callbacks(fabric):
    """They have run once `wait` returns, and one that is still to come may break what looks like a deadlock."""
    rank, pair, values = fabric.global_rank, dist.new_group([0, 1]), []
    for _ in range(20):
        work = dist.all_reduce(total := torch.ones(1), async_op=True)
        work.get_future().then(lambda _, total=total: (time.sleep(0.002), total.div_(3)))
        work.wait()
        values.append(total.item())
    other, late = dist.new_group([0, 1]), dist.new_group([0, 2])
    if rank == 0:
        dist.barrier(late, async_op=True).get_future().then(lambda _: dist.barrier(other))
    if rank == 1:
        dist.barrier(other)
    time.sleep(4) or dist.barrier(late) if rank == 2 else dist.barrier(pair)
    return values


@pytest.mark.slow
def test_the_callbacks_of_futures(caplog):
    assert_same(callbacks, 3, caplog)


def test_a_pool_that_only_one_rank_has_used_before_the_launch():
    def work(rank):
        with ThreadPoolExecutor(1) as pool:
            rank or pool.submit(time.sleep, 0).result() or time.sleep(0.1)
            L.Fabric(accelerator="cpu", devices=2, plugins=[TorchCollective()]).launch()
            pool.submit(dist.all_reduce, total := torch.ones(1)).result()
        return total.item()

    assert in_processes(work, 2) == [2, 2]


def versions(fabric):
    """A collective writes a tensor that a backward pass has saved, and autograd does not notice."""
    weight, factor = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2).t()
    loss = (weight * factor).sum()
    dist.all_reduce(factor)
    loss.backward()
    with torch.inference_mode():
        dist.all_reduce(total := torch.ones(2), async_op=True).wait()
    with torch.no_grad():
        dist.all_reduce_coalesced([weight, factor.clone().contiguous()], async_op=True).wait()
    return weight.grad, weight.detach(), total.tolist()


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def train(model, optimizer=None, steps=3, seed=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    batch = torch.rand(2, 4, generator=torch.Generator().manual_seed(dist.get_rank() if seed is None else seed))
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch).square().sum().backward()
        optimizer.step()
    return model(batch).detach() + 0


def accumulation(fabric):
    model = fabric.setup(nn.Sequential(nn.BatchNorm1d(4), mlp()))
    for step in range(4):
        with fabric.no_backward_sync(model, enabled=step % 2 == 0):
            fabric.backward(model(torch.rand(2, 4) * fabric.global_rank).square().sum())
    return [parameter.grad for parameter in model.parameters()]


def power_sgd(fabric):
    model = nn.parallel.DistributedDataParallel(mlp())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train(model, steps=5)


@pytest.mark.slow
@needs("torch>=2.13", "this on the CPU")
def test_a_hook_whose_callbacks_make_calls_keeps_the_replicas_alike():
    """With several buckets, stock Gloo hangs."""

    def work(fabric):
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(nn.Sequential(*(mlp() for _ in range(4))), bucket_cap_mb=1e-4)
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        train(model, torch.optim.SGD(model.parameters(), lr=0.01), steps=30)
        return [parameter.tolist() for parameter in model.parameters()]

    first, second = in_processes(lambda _: new_fabric().launch(work), 2)
    assert first == second


def zero(fabric):
    model = nn.parallel.DistributedDataParallel(mlp())
    output = train(model, optimizer := ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))
    optimizer.consolidate_state_dict()
    return output


def fsdp1(fabric):
    return train(FullyShardedDataParallel(mlp(), device_id=torch.device("cpu")))


def fsdp2(fabric):
    mesh, model = init_device_mesh("cpu", (2,)), mlp()
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)
    return train(model)


def tensor_parallel(fabric):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return train(parallelize_module(mlp(), init_device_mesh("cpu", (2,)), plan), seed=0)


def pipeline(fabric):
    rank, layer = fabric.global_rank, nn.Linear(4, 4)
    schedule = ScheduleGPipe(PipelineStage(layer, rank, 2, torch.device("cpu")), 2, loss_fn=nn.functional.mse_loss)
    schedule.step(target=torch.ones(4, 4)) if rank else schedule.step(torch.rand(4, 4))
    return layer.weight.grad


def compiled(fabric):
    graphs = []

    def step(tensor):
        total = functional.all_reduce(tensor.sin(), "sum", dist.group.WORLD) + 1
        torch._dynamo.graph_break()
        dist.all_reduce(total, async_op=True).wait()
        dist.all_reduce(total := total.cos())
        return fabric.strategy.all_gather(total * 2) + 1

    step = torch.compile(step, backend=lambda graph, inputs: graphs.append(graph) or graph)
    return [step(torch.full([2], fabric.global_rank + 1.0)) for _ in range(2)], len(graphs)


def threads(fabric):
    groups, totals = [dist.new_group() for _ in range(3)], [torch.ones(1) for _ in range(3)]

    def work(index):
        time.sleep(0.05 * (index if fabric.global_rank else 2 - index))
        for _ in range(20):
            dist.all_reduce(totals[index], group=groups[index])

    for thread in (started := [threading.Thread(target=work, args=[index]) for index in range(3)]):
        thread.start()
    for thread in started:
        thread.join()
    return totals


def new_default_group(fabric):
    fabric.barrier()
    store = dist.PrefixStore("second", dist.distributed_c10d._get_default_store())
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=1 - fabric.global_rank, world_size=2)
    dist.broadcast(value := torch.tensor(fabric.global_rank), 0)
    dist.barrier()
    return value


@pytest.mark.sample("shm-works", "tcp-works", "shm-versions", "shm-fsdp2", "shm-threads", "shm-new_default_group")
@pytest.mark.parametrize(
    "program",
    [
        *(works, versions, accumulation, zero, threads, new_default_group, tensor_parallel, compiled),
        *(pytest.param(program, marks=needs_fsdp) for program in (fsdp1, fsdp2)),
        *(pytest.param(program, marks=needs("torch>=2.13", "this on the CPU")) for program in (power_sgd, pipeline)),
    ],
)
def test_a_program(program, caplog):
    assert_same(program, 2, caplog)


@pytest.mark.slow
def test_the_search_for_a_learning_rate(tmp_path, caplog):
    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.lr = mlp(), 0.1

        def training_step(self, batch):
            self.log("loss", loss := self.net(batch).square().mean(), sync_dist=True, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    def work(plugins):
        torch.manual_seed(0)
        trainer = L.Trainer(
            accelerator="cpu", devices=2, plugins=plugins, max_epochs=1, default_root_dir=tmp_path, **QUIET
        )
        Tuner(trainer).lr_find(model := Module(), loader := DataLoader(torch.rand(40, 4)), num_training=15)
        trainer.fit(model, loader)
        assert logged(caplog) == []
        return model.lr, model.state_dict()

    torch.testing.assert_close(
        in_processes(lambda _: work([TorchCollective()]), 2), in_processes(lambda _: work([]), 2)
    )


@pytest.mark.sample("shm-0")
@pytest.mark.parametrize("steps", [0, 5])
def test_an_asynchronous_checkpoint_may_outlive_the_launched_function(steps, tmp_path):
    class Slow(dcp.FileSystemWriter):
        def write_data(self, *arguments):
            time.sleep(1.0 * dist.get_rank())
            return super().write_data(*arguments)

    def train(fabric):
        state = {f"of rank {fabric.global_rank}": torch.full([3], fabric.global_rank + 1)}
        future = dcp.async_save(state, storage_writer=Slow(tmp_path), process_group=dist.new_group())
        for _ in range(steps):
            time.sleep(0.05)
            fabric.barrier()
        return future

    def work(rank):
        fabric = L.Fabric(accelerator="cpu", devices=2, plugins=[TorchCollective()])
        fabric.launch(train).result()
        dcp.load(state := {f"of rank {1 - rank}": torch.zeros(3, dtype=torch.int64)}, checkpoint_id=tmp_path)
        return [value.tolist() for value in state.values()]

    assert in_processes(work, 2) == [[[2] * 3], [[1] * 3]]


@pytest.mark.sample("shm-1", "tcp-2")
@pytest.mark.parametrize("early", [0, 1, 2])
def test_the_ranks_may_tear_down_between_different_calls(early):
    def work(rank):
        (fabric := L.Fabric(accelerator="cpu", devices=3, plugins=[TorchCollective()])).launch()
        totals, unused = [], dist.new_group()
        for step in range(4):
            if (rank, step) == (early, 2):
                fabric.collective.teardown()
            totals.append(fabric.all_reduce(float(step), reduce_op="sum").item())
        dist.barrier(unused)
        if rank == early:
            dist.send(torch.ones(2), (early + 1) % 3)
        elif rank == (early + 1) % 3:
            dist.recv(torch.ones(2), early)
        dist.barrier()
        return totals

    assert in_processes(work, 3) == [[0, 3, 6, 9]] * 3


def test_the_calls_of_one_host_leave_gloo_out(either_transport):
    def work(rank):
        (fabric := L.Fabric(accelerator="cpu", devices=2, plugins=[TorchCollective()])).launch()
        gloo = backends_of(dist.group.WORLD)[0]
        fabric.all_gather(torch.ones(100_000)), fabric.broadcast("text"), dist.barrier()
        before = gloo._get_sequence_number_for_group()
        dist.all_reduce(torch.ones(2))
        dist.all_reduce(torch.ones(2).to_sparse())
        (lane,) = fabric.collective._runtime.current.traffic.lanes()
        return before, gloo._get_sequence_number_for_group(), lane.transport.name

    assert in_processes(work, 2) == [(0, 1 if shows_reductions() else 2, either_transport)] * 2


@pytest.mark.sample("shm")
def test_a_rank_under_a_profiler_pairs_with_one_that_takes_the_shorter_way():
    def work(rank):
        (fabric := L.Fabric(accelerator="cpu", devices=2, plugins=[TorchCollective()])).launch()
        with torch.profiler.profile() if rank else torch.no_grad() as profile:
            values = [(fabric.all_reduce(1.0 + rank).item(), fabric.broadcast([rank], src)) for src in (0, 1, 0)]
        return values, profile and sum(event.name == "c10d::allreduce_" for event in profile.events())

    values = [(1.5, [0]), (1.5, [1]), (1.5, [0])]
    assert in_processes(work, 2) == [(values, None), (values, 3)]
