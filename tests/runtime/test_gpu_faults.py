"""Every NCCL wait has a way out, and the error names the rank at fault."""

import ctypes
import os
import signal
import time
from datetime import timedelta

import lightning as L
import pytest
import torch
import torch.distributed as dist
from gpus import contexts, fail_nccl, gpu_fabric, gpu_trainer, needs_simulator, placement
from harness import ROOT, die, endings_of_processes, error_of, freeze, logged, soon, stay_away
from lightning.fabric.strategies import DDPStrategy
from models import Model
from running import python
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from fabric_pg import AbortedError, CollectiveTimeoutError, PeerFailedError, TorchCollective, restartable
from fabric_pg._c10d.cuda import loaded_function
from fabric_pg._process.clock import Deadline

pytestmark = pytest.mark.nccl


def endings(train, size=2, deadline=60, **arguments):
    return endings_of_processes(lambda _: gpu_fabric(size, **arguments).launch(train), size, deadline)


def blame(ending):
    assert hasattr(ending.error, "ranks"), (ending.error, ending.trace)
    return type(ending.error), ending.error.ranks


def ones(length=1):
    return torch.ones(length, device="cuda")


def train_until(fabric, fault, rank=1, steps=1000):
    net = torch.nn.Linear(1, 1)
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.1))
    for step in range(steps):
        if (fabric.global_rank, step) == (rank, 3):
            time.sleep(0.3)
            fault()
        fabric.backward(loss := model(ones()).sum())
        optimizer.step()
        loss.item()


def assert_on_the_gpu():
    torch.nn.functional.embedding(torch.tensor([9], device="cuda"), torch.ones(2, 2, device="cuda"))


@pytest.mark.parametrize("victim", [0, 1])
def test_a_kill_under_ddp(victim, either_link):
    results = endings(lambda fabric: train_until(fabric, die, victim), 3)
    assert [blame(results[rank]) for rank in (1 - victim, 2)] == [(PeerFailedError, (victim,))] * 2


def test_a_kill_under_a_trainer(either_link):
    class Dies(Model):
        def training_step(self, batch):
            if (self.global_rank, self.global_step) == (1, 2):
                die()
            return super().training_step(batch)

    results = endings_of_processes(lambda _: gpu_trainer(3).fit(Dies(), DataLoader(torch.ones(60, 2))), 3)
    assert [blame(results[rank]) for rank in (0, 2)] == [(PeerFailedError, (1,))] * 2


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (lambda: 1 / 0, PeerFailedError, "ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGINT), PeerFailedError, "KeyboardInterrupt"),
        (lambda: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(30)), PeerFailedError, "SIGTERM"),
        (lambda: time.sleep(12), CollectiveTimeoutError, "DDP's gradient all-reduce"),
        (assert_on_the_gpu, PeerFailedError, "device-side assert"),
        pytest.param(fail_nccl, PeerFailedError, "NCCL", marks=needs_simulator),
    ],
    ids=["raises", "ctrl-c", "sigterm", "stalls", "asserts", "nccl-error"],
)
def test_the_fault_of_a_living_rank_is_named(fault, kind, words, monkeypatch):
    # As torchrun and a user who is debugging have set them.
    for name in ("ASYNC_ERROR_HANDLING", "DESYNC_DEBUG", "RETHROW_CUDA_ERRORS"):
        monkeypatch.setenv(f"TORCH_NCCL_{name}", "1")
    strategy = DDPStrategy(timeout=timedelta(seconds=8 if kind is CollectiveTimeoutError else 600))
    first = endings(lambda fabric: train_until(fabric, fault), strategy=strategy, teardown_timeout=3)[0]
    assert (blame(first), words in str(first.error)) == ((kind, (1,)), True), first.error
    monkeypatch.undo()


def test_a_frozen_rank_is_named():
    def train(fabric):
        pids = fabric.collective.collect(os.getpid())
        try:
            train_until(fabric, freeze)
        finally:
            os.kill(pids[1], signal.SIGKILL)

    assert blame(endings(train, heartbeat_timeout=3)[0]) == (PeerFailedError, (1,))


def test_a_device_side_assert_is_published_by_a_rank_that_never_looks():
    """NCCL's watchdog meets the error first."""

    def train(fabric):
        dist.all_reduce(ones())
        if fabric.global_rank:
            torch.cuda._sleep(int(5e8))
            assert_on_the_gpu()
        dist.all_reduce(ones())
        stay_away(fabric.collective)

    first = endings(train, deadline=30)[0]
    assert (blame(first), "device-side assert" in str(first.error)) == ((PeerFailedError, (1,)), True), first.error


def batch_of_messages(group):
    messages = [dist.P2POp(call, ones(), 1, group) for call in (dist.isend, dist.irecv)]
    for work in dist.batch_isend_irecv(messages):
        work.wait()


FIRST_CALLS = {
    "own call": lambda fabric: fabric.collective["dp"].all_reduce(ones()),
    "ddp along an axis": lambda fabric: fabric.setup_module(torch.nn.Linear(1, 1)),
    "fsdp on the mesh": lambda fabric: fully_shard(torch.nn.Linear(1, 2), mesh=fabric.collective.device_mesh)(ones()),
    "plain recv": lambda fabric: dist.recv(ones(), 1),
    "recv in a named group": lambda fabric: dist.recv(ones(), 1, fabric.collective["dp"].group),
    "batch": lambda fabric: batch_of_messages(fabric.collective["dp"].group),
    "new_group": lambda fabric: dist.new_group(),
    "new_group of others": lambda fabric: dist.new_group([1]),
    "split_group": lambda fabric: dist.split_group(split_ranks=[[0, 1]]),
}


@pytest.mark.parametrize("call", FIRST_CALLS)
def test_a_kill_while_nccl_connects_raises_and_the_survivor_recovers(call):
    def train(fabric):
        fabric.barrier()
        if fabric.global_rank:
            time.sleep(1)
            die()
        error, _ = error_of(lambda: FIRST_CALLS[call](fabric))
        assert fabric.collective._runtime.current.control.failure.await_abort(Deadline(5))
        return type(error), error.ranks, fabric.collective.recover().world_size, fabric.all_reduce(ones()).item()

    first = endings(train, mesh={"dp": -1}, data_parallel="dp")[0]
    assert first.value == (PeerFailedError, (1,), 1, 1), (first.error, first.trace)


def die_before_next_default_group():
    original = dist.distributed_c10d._new_process_group_helper
    dist.distributed_c10d._new_process_group_helper = lambda *args, **kwargs: (time.sleep(1), die(), original)


def test_a_kill_while_lightnings_default_group_connects():
    def work(rank):
        if rank:
            die_before_next_default_group()
        gpu_fabric().launch(lambda fabric: fabric.barrier())

    assert blame(endings_of_processes(work, 2, 40)[0]) == (PeerFailedError, (1,))


@pytest.mark.parametrize(("victims", "size"), [((0,), 2), ((1, 2), 1)], ids=["rank 0", "again while connecting"])
def test_recovery_keeps_each_rank_on_its_gpu(victims, size, either_link):
    def work(first_rank):
        def train(fabric):
            if fabric.collective.status().generation == 0:
                if first_rank in victims[1:]:
                    die_before_next_default_group()
                train_until(fabric, die, victims[0])
            train_until(fabric, lambda: None, steps=5)
            return fabric.collective["dp"].sum(ones()).item(), fabric.all_reduce(ones(), reduce_op="sum").item()

        arguments = placement(L.Fabric, 3)
        if torch.cuda.device_count() > 3:
            # Not the GPUs that `nccl2` would guess from the ranks.
            arguments["devices"] = [3, 0, 1]
        fabric = L.Fabric(**arguments, plugins=[TorchCollective(mesh={"dp": -1})])
        return fabric.launch(restartable(train)), contexts() == {fabric.device.index}

    survivors = [ending for rank, ending in enumerate(endings_of_processes(work, 3)) if rank not in victims]
    assert [ending.value for ending in survivors] == [((size, size), True)] * size, survivors[0].trace


def test_abort_frees_a_rank_that_is_stuck_in_groups_that_were_split_from_the_world():
    def train(fabric):
        groups = [dist.new_group(), dist.group.WORLD, dist.new_group()]
        for group in groups:
            dist.all_reduce(total := ones(), group=group)
        total.item()
        if fabric.global_rank:
            stay_away(fabric.collective)
        else:
            timer = soon(fabric.collective.abort, 1)
            for group in groups:
                dist.all_reduce(total, group=group)
            total.item()
            timer.join()
        assert fabric.collective._runtime.current.control.failure.await_abort(Deadline(5))
        return type(error_of(fabric.barrier)[0]), fabric.collective._runtime.current.process_groups.are_aborted

    assert [ending.value for ending in endings(train)] == [(AbortedError, True)] * 2


def with_the_gil(function, *arguments):
    ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_int] * len(arguments))(ctypes.cast(function, ctypes.c_void_p).value)(
        *arguments
    )


def test_a_rank_that_waits_for_its_gpu_with_the_gil_exits_and_says_where(capfd):
    def train(fabric):
        fabric.all_reduce(total := ones()).item()
        if fabric.global_rank:
            time.sleep(1)
            die()
        dist.all_reduce(total)
        with_the_gil(loaded_function("cudaDeviceSynchronize"))

    first, output = endings(train, deadline=30, heartbeat_timeout=3, teardown_timeout=1)[0], capfd.readouterr().err
    assert "exit code 1" in str(first.error)
    assert ("rank 0 waits for its GPU in a call that holds the GIL" in output, "with_the_gil" in output) == (True, True)


def test_ranks_that_all_hold_the_gil_beside_an_idle_gpu_go_on():
    def train(fabric):
        fabric.all_reduce(total := ones()).item()
        fabric.collective.barrier()
        with_the_gil(ctypes.CDLL(None).sleep, 7)
        return fabric.all_reduce(total, reduce_op="sum").item()

    assert [ending.value for ending in endings(train, heartbeat_timeout=3, teardown_timeout=1)] == [2, 2]


def test_lightnings_timeout_still_ends_a_hang_after_the_teardown(capfd):
    def work(rank):
        gpu_fabric(strategy=DDPStrategy(timeout=timedelta(seconds=5))).launch(lambda fabric: fabric.barrier())
        dist.all_reduce(total := ones())
        if rank:
            return time.sleep(10)
        dist.all_reduce(total)
        return total.item()

    assert "exit code 1" in str(endings_of_processes(work, 2, 40)[0].error)
    assert "TIMEOUT on rank 0, after the collective was torn down" in capfd.readouterr().err


def test_a_with_block_that_may_have_got_wrong_data_raises_at_its_end():
    def train(fabric):
        fabric.all_reduce(total := ones()).item()
        if fabric.global_rank:
            time.sleep(1)
            die()
        with pytest.raises(PeerFailedError), fabric.collective:
            dist.all_reduce(total), total.item()
        return True

    assert endings(train)[0].value


def test_an_exception_that_unreduced_data_may_have_caused_comes_with_the_cause(caplog):
    def train(fabric):
        dist.all_reduce(is_finite := ones())
        if fabric.global_rank:
            time.sleep(1)
            die()
        dist.all_reduce(is_finite)
        if is_finite.item() < 4:
            raise FloatingPointError("the loss is NaN on some rank")

    def work(rank):
        return type(error_of(lambda: gpu_fabric().launch(train))[0]), logged(caplog)

    kind, messages = endings_of_processes(work, 2)[0].value
    assert kind is FloatingPointError
    assert [text for text in messages if "FloatingPointError may come from" in text and "rank 1 " in text]


STUCK_ABORT = """
import os, time, lightning as L, torch, torch.distributed as dist, fabric_pg
from gpus import placement
from harness import fake
from fabric_pg._c10d.nccl import abort_nccl

if os.environ["IS_STUCK"]:
    fake(abort_nccl, lambda backend: time.sleep(600))
    __import__("atexit").register(time.sleep, 600)
fabric = L.Fabric(**placement(L.Fabric, 2, "ddp"), plugins=[fabric_pg.TorchCollective(teardown_timeout=3)])
fabric.launch()
fabric.barrier()
if fabric.global_rank:
    time.sleep(1)
    os._exit(0)
while True:
    fabric.collective.barrier()
"""


@needs_simulator
@pytest.mark.parametrize(
    ("is_stuck", "code", "last_words"), [("", 1, "PeerFailedError: rank 1 "), ("1", -14, "ends in 3 s")]
)
def test_the_exit_after_a_failure_is_quiet_and_never_hangs(is_stuck, code, last_words, tmp_path):
    (tmp_path / "job.py").write_text(STUCK_ABORT)
    ended, output = python(
        "job.py", cwd=tmp_path, timeout=90, IS_STUCK=is_stuck, PYTHONPATH=str(ROOT / "tests/support")
    )
    _, found, rest = output.rpartition(last_words)
    assert (ended, found, "frame #" in rest) == (code, last_words, False), output
