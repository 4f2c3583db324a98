"""The host runs ahead of the GPU, and the data of an aborted NCCL call still reaches no checkpoint."""

import os
import time

import lightning as L
import pytest
import torch
import torch.distributed as dist
from gpus import gpu_fabric, gpu_trainer, host_waits, needs_simulator, placement
from harness import endings_of_processes, error_of, fake, in_processes, stay_away
from lightning.fabric.strategies import FSDPStrategy
from models import QUIET
from torch.utils.data import DataLoader

from fabric_pg import AbortedError, CollectiveError, PeerFailedError
from fabric_pg._c10d.backends import backend_for
from fabric_pg._c10d.cuda import launches_with_the_gil
from fabric_pg._c10d.nccl import abort_nccl
from fabric_pg._control.store import ControlStore

pytestmark = pytest.mark.nccl


def launch(train, size=2, **arguments):
    return in_processes(lambda _: gpu_fabric(size, **arguments).launch(train), size)


def stepper(fabric, is_seen=True):
    """Each step takes 1 from the weight. With rank 0's gradient alone it would take less."""
    net = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(net.weight)
    model, x = fabric.setup_module(net), torch.ones(1, device=fabric.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    optimizer = fabric.setup_optimizers(optimizer) if is_seen else optimizer

    def step():
        optimizer.zero_grad()
        fabric.backward(model(x).sum())
        optimizer.step()

    for _ in range(3):
        step()
    return net, step


def count_store_reads():
    reads, original = [], ControlStore.failure
    ControlStore.failure = lambda store: (reads.append(1), original(store))[1]
    return reads


def stop_heartbeats(fabric):
    """A peer's abort must be found out even if it ends the call before this rank's next look at the store."""
    fabric.collective._runtime.current.control.worker.repeat(lambda store: None, 3600, 3600)


@needs_simulator
@pytest.mark.parametrize(("check", "is_fenced"), [("auto", False), (False, False), (True, True)])
def test_a_step_waits_for_the_gpu_and_the_store_only_on_request(check, is_fenced):
    def train(fabric):
        _, step = stepper(fabric)
        # DDP times its first ten steps, and waits for the GPU to do so.
        for _ in range(10):
            step()
        torch.cuda.synchronize()
        reads, waits = count_store_reads(), host_waits()
        torch.cuda._sleep(int(2e9))
        behind_sleep = torch.cuda.current_stream().record_event()
        step()
        return behind_sleep.query(), len(reads), host_waits() - waits

    assert launch(train, check=check) == [(is_fenced, int(is_fenced), 0)] * 2


class Counting(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.waits = torch.nn.Linear(2, 1), []

    def training_step(self, batch):
        self.waits.append(host_waits())
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@needs_simulator
def test_a_trainers_step_has_no_synchronisation_where_stock_has_some():
    def waits_in_a_step(make_trainer):
        reads = count_store_reads()
        make_trainer().fit(model := Counting(), DataLoader(torch.ones(30, 2)))
        return model.waits[-1] - model.waits[-2], len(reads)

    def stock():
        return L.Trainer(**placement(L.Trainer, 2), max_epochs=1, **QUIET)

    (plain, _), (ours, reads) = (
        in_processes(lambda _, make=make: waits_in_a_step(make), 2)[0] for make in (stock, gpu_trainer)
    )
    # The one request is the fence at the end of the fit.
    assert (ours, plain > 0, reads) == (0, True, 1)


@pytest.mark.parametrize("is_seen", [True, False])
def test_with_check_on_no_optimizer_gets_unreduced_gradients_and_the_model_can_be_saved(is_seen, tmp_path):
    def train(fabric):
        net, step = stepper(fabric, is_seen)
        if fabric.global_rank:
            time.sleep(1)
            return fabric.collective.abort()
        error, _ = error_of(step)
        error_of(lambda: fabric.save(tmp_path / "last.ckpt", {"model": net}))
        return type(error)

    assert launch(train, check=True)[0] is AbortedError
    assert torch.load(tmp_path / "last.ckpt", map_location="cpu")["model"]["weight"] == -3


@pytest.mark.parametrize("is_seen", [True, False])
@pytest.mark.parametrize("way", ["fabric.save", "torch.save"])
@pytest.mark.parametrize("is_told", [True, False])
def test_unreduced_gradients_reach_no_checkpoint(is_seen, way, is_told, tmp_path):
    path = tmp_path / "last.ckpt"

    def train(fabric):
        net, step = stepper(fabric, is_seen)

        def save():
            if way == "fabric.save":
                fabric.save(path, net.state_dict())
            elif fabric.is_global_zero:
                torch.save(net.state_dict(), path)

        save()
        fabric.collective.barrier()
        if fabric.global_rank:
            time.sleep(1)
            return fabric.collective.abort()
        step()
        if is_told:
            stay_away(fabric.collective)
        return type(error_of(save)[0])

    assert launch(train)[0] is AbortedError
    assert torch.load(path, map_location="cpu")["weight"] == -3


def end_the_peers_call_by_abort(fabric, total, abort, all_reduce=dist.all_reduce):
    """Rank 1's call is queued behind a busy stream. Its abort then ends rank 0's, with wrong data."""
    all_reduce(total.clone())
    fabric.collective.barrier()
    if fabric.global_rank:
        torch.cuda._sleep(int(1e9))
    all_reduce(total)
    if fabric.global_rank:
        time.sleep(0.3)
        abort()


@needs_simulator
@pytest.mark.parametrize("fault", ["abort", "lose the store"])
def test_a_peers_abort_is_known_before_it_ends_a_call(fault, tmp_path):
    def train(fabric):
        def lose_store():
            fabric.collective._runtime.current.control.lose_store("connection reset")
            time.sleep(3)

        stop_heartbeats(fabric)
        total = torch.ones(2, device=fabric.device)
        end_the_peers_call_by_abort(fabric, total, fabric.collective.abort if fault == "abort" else lose_store)
        error, _ = error_of(lambda: fabric.save(tmp_path / "last.ckpt", {"total": total}))
        return isinstance(error, CollectiveError), error.ranks

    assert launch(train)[0] == (True, (1,))
    assert os.listdir(tmp_path) == []


@needs_simulator
def test_a_call_that_has_bypassed_the_door_reaches_no_checkpoint(tmp_path):
    """As the replay of a CUDA graph does."""

    def train(fabric):
        dist.all_reduce(total := torch.ones(2, device=fabric.device))
        fabric.save(tmp_path / "last.ckpt", {"total": total})
        stop_heartbeats(fabric)
        backend = backend_for(dist.group.WORLD, "cuda")
        end_the_peers_call_by_abort(fabric, total, fabric.collective.abort, lambda x: backend.allreduce([x]).wait())
        return type(error_of(lambda: fabric.save(tmp_path / "last.ckpt", {"total": total}))[0])

    assert launch(train)[0] is AbortedError
    assert torch.load(tmp_path / "last.ckpt", map_location="cpu")["total"].tolist() == [2, 2]


def test_with_compiled_kernels_a_step_waits_for_its_peers_and_not_for_the_gpu():
    def train(fabric):
        _, step = stepper(fabric)
        for _ in range(10):
            step()
        fake(launches_with_the_gil, lambda: True)
        time.sleep(fabric.global_rank)
        torch.cuda._sleep(int(4e9))
        behind_sleep, began = torch.cuda.current_stream().record_event(), time.monotonic()
        step()
        return began, time.monotonic(), behind_sleep.query()

    (_, first_ended, is_gpu_done), (second_began, _, _) = launch(train)
    assert (first_ended > second_began, is_gpu_done) == (True, False)


def test_an_asynchronous_call_is_in_doubt_until_it_is_waited_for_and_fenced(tmp_path):
    def train(fabric):
        dist.all_reduce(total := torch.ones(1, device=fabric.device))
        if fabric.global_rank == 0:
            work = dist.all_reduce(total, async_op=True)
        torch.save(0, tmp_path / f"fence-{fabric.global_rank}")
        fabric.collective.barrier()
        if fabric.global_rank:
            return fabric.collective.abort()
        stay_away(fabric.collective)
        return type(error_of(lambda: fabric.save(tmp_path / "last.ckpt", {"total": total}))[0]), work is not None

    assert launch(train)[0] == (AbortedError, True)
    assert not (tmp_path / "last.ckpt").exists()


def test_a_save_that_is_cut_off_while_it_gathers_writes_nothing(tmp_path):
    def train(fabric):
        model = fabric.setup_module(torch.nn.Linear(4, 4))
        fabric.backward(model(torch.ones(4, device=fabric.device)).sum())
        if fabric.global_rank:
            model._forward_module.state_dict = lambda *args, **kwargs: (time.sleep(1), fabric.collective.abort(), 1 / 0)
        fabric.save(tmp_path / "last.ckpt", {"model": model})

    endings = endings_of_processes(lambda _: gpu_fabric(2, FSDPStrategy(state_dict_type="full")).launch(train), 2)
    assert (type(endings[0].error), os.listdir(tmp_path)) == (AbortedError, [])


def test_a_program_that_knows_of_the_failure_may_write_its_own_files(tmp_path):
    def train(fabric):
        _, step = stepper(fabric)
        fabric.collective.abort() if fabric.global_rank else stay_away(fabric.collective)
        error_of(step)
        torch.save("notes", tmp_path / str(fabric.global_rank))

    launch(train)
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


def test_an_error_handler_may_save_at_once_however_slow_the_abort_is_to_begin(tmp_path):
    """`torch.save` waits for the GPU with the GIL."""

    def train(fabric):
        fake(abort_nccl, lambda backend: (time.sleep(0.3), abort_nccl(backend)))
        net, step = stepper(fabric)
        if fabric.global_rank:
            time.sleep(1)
            return fabric.collective.abort()
        error_of(step)
        return torch.save(net.state_dict(), tmp_path / "last.pt")

    launch(train, check=True, heartbeat_timeout=5, teardown_timeout=3)
    assert torch.load(tmp_path / "last.pt", map_location="cpu")["weight"] == -3


@needs_simulator
def test_a_launched_function_returns_no_unreduced_data():
    def train(fabric):
        stop_heartbeats(fabric)
        end_the_peers_call_by_abort(fabric, total := torch.ones(2, device=fabric.device), fabric.collective.abort)
        return total.tolist()

    assert type(endings_of_processes(lambda _: gpu_fabric().launch(train), 2)[0].error) is AbortedError


@pytest.mark.parametrize("call", ["mean", "weighted mean", "any", "collect"])
def test_a_by_value_call_returns_no_unreduced_python_number(call, either_link):
    def train(fabric):
        collective, x = fabric.collective, torch.ones((), device=fabric.device)
        collective.sum(x).item()
        if fabric.global_rank:
            time.sleep(1)
            os.kill(os.getpid(), 9)
        calls = {
            "mean": lambda: collective.mean({"loss": x, "accuracy": 0.5}),
            "weighted mean": lambda: collective.mean(0.5, weight=collective.sum(x)),
            "any": lambda: collective["alone"].any(collective.sum(x) == 1),
            "collect": lambda: collective["alone"].collect(collective.sum(x)),
        }
        return type(error_of(calls[call])[0])

    endings = endings_of_processes(lambda _: gpu_fabric(groups={"alone": [0]}).launch(train), 2)
    assert endings[0].value is PeerFailedError, endings[0].trace
