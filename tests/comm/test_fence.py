"""What an aborted NCCL call may reach. Gloo stands in for the GPU, and ranks, store, Lightning and faults are real."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from fake_nccl import take_gloo_for_nccl
from harness import endings_of_processes, error_of, fake, in_processes, needs, stay_away
from lightning.pytorch.callbacks import ModelCheckpoint
from models import Model, new_fabric, new_trainer

from fabric_pg import AbortedError, CollectiveTimeoutError, PeerFailedError
from fabric_pg._c10d.abort import close_sockets
from fabric_pg._c10d.backends import count_calls, nccl_error
from fabric_pg._c10d.nccl_watchdog import nccl_watchdog_disabled
from fabric_pg._comm import fence
from fabric_pg._process.clock import Deadline


class Gpu:
    """As with NCCL, a call returns once it is queued, and an aborted one ends as if it had succeeded."""

    def __init__(self):
        self.queued, self.error = [], None
        take_gloo_for_nccl()
        fake(nccl_error, lambda backend: self.error)
        fence.StreamEvent = lambda: self
        # Gloo is aborted by a receive, which it counts as a call. NCCL's abort leaves the count as it is.
        at_abort = {}
        fake(count_calls, lambda backend: at_abort.get(backend, count_calls(backend)))
        fake(
            close_sockets, lambda backend: (at_abort.setdefault(backend, count_calls(backend)), close_sockets(backend))
        )

    def all_reduce(self, tensor):
        self.queued.append(dist.all_reduce(tensor, async_op=True))

    def poll(self, seconds):
        return Deadline(seconds).poll_until(lambda: all(work.is_completed() for work in self.queued))


@pytest.mark.parametrize("has_closure", [False, True])
def test_a_step_waits_for_its_gradients_and_refuses_unreduced_ones(has_closure):
    def train(fabric):
        gpu, weight = Gpu(), torch.nn.Parameter(torch.zeros(1))
        optimizer = fabric.setup_optimizers(torch.optim.SGD([weight], lr=1))

        def reduce():
            weight.grad = torch.ones(1)
            gpu.all_reduce(weight.grad)

        def step():
            optimizer.step(reduce) if has_closure else (reduce(), optimizer.step())

        time.sleep(0.3 * fabric.global_rank)
        step()
        if fabric.global_rank:
            time.sleep(0.3)
            return fabric.collective.abort()
        # The peer's abort must be found out even if it ends the call before the monitor has looked.
        fabric.collective._runtime.current.control.worker._routine = None
        return type(error_of(step)[0]), weight.item()

    assert in_processes(lambda _: new_fabric().launch(train), 2)[0] == (AbortedError, -2)


@pytest.mark.parametrize("is_told", [False, True])
def test_a_checkpoint_is_refused_if_it_may_hold_unreduced_data(is_told, tmp_path):
    def train(fabric):
        gpu, total = Gpu(), torch.ones(1)
        gpu.all_reduce(total)
        fabric.save(tmp_path / "last.ckpt", {"total": total})
        if fabric.global_rank:
            time.sleep(0.3)
            return fabric.collective.abort()
        gpu.all_reduce(total.fill_(5))
        if is_told:
            stay_away(fabric.collective)
        return type(error_of(lambda: fabric.save(tmp_path / "last.ckpt", {"total": total}))[0])

    assert in_processes(lambda _: new_fabric().launch(train), 2)[0] is AbortedError
    assert torch.load(tmp_path / "last.ckpt")["total"] == 2


@needs("lightning>=2.5.3", "`save_on_exception`")
@pytest.mark.parametrize(("cut_off", "saved"), [("gradients", ["step=2.ckpt"]), ("weights", [])])
def test_a_trainer_saves_on_an_exception_unless_the_weights_are_in_doubt(cut_off, saved, tmp_path, monkeypatch):
    # As under NCCL, the gradients are to go through the backend.
    monkeypatch.setenv("GLOO_DEVICE_TRANSPORT", "TCP")

    class Fails(Model):
        def on_train_start(self):
            self.gpu = Gpu()

        def on_before_backward(self, loss):
            if self.global_step == 2 and self.global_rank:
                time.sleep(0.3)
                raise KeyError("no such batch")
            if self.global_step == 2 and cut_off == "weights":
                self.gpu.all_reduce(self.layer.weight.data)
                stay_away(self.trainer.collective)

    def work(rank):
        saver = ModelCheckpoint(tmp_path, filename="{step}", save_on_exception=True)
        trainer = new_trainer(callbacks=[saver], enable_checkpointing=True)
        model = Fails()
        model.train_dataloader = lambda: torch.utils.data.DataLoader(torch.ones(16, 2), batch_size=2)
        trainer.fit(model)

    assert [type(ending.error) for ending in endings_of_processes(work, 2)] == [PeerFailedError, KeyError]
    assert os.listdir(tmp_path) == saved


def test_the_monitor_acts_on_the_watchdogs_timeout():
    def train(fabric):
        gpu = Gpu()
        if fabric.global_rank != 1:
            gpu.all_reduce(torch.ones(1))
            time.sleep(0.5)
            gpu.error = "TIMEOUT"
        stay_away(fabric.collective)

    for ending in endings_of_processes(lambda _: new_fabric(3, timeout=timedelta(hours=1)).launch(train), 3):
        assert (type(ending.error), ending.error.ranks) == (CollectiveTimeoutError, (1,))


def test_the_watchdogs_variables_are_put_back(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    before = dict(os.environ)
    with nccl_watchdog_disabled():
        assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
    assert os.environ == before
    monkeypatch.undo()
