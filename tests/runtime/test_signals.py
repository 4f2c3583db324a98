"""Real signals, to real ranks."""

import asyncio
import multiprocessing
import os
import signal
import threading
import time

import lightning as L
import pytest
import torch
import torch.distributed as dist
from harness import (
    FOREVER,
    endings_of,
    endings_of_processes,
    error_of,
    in_processes,
    isolated,
    on_ranks,
    soon,
    stay_away,
)
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from models import Model, new_fabric, new_trainer
from torch.utils.data import DataLoader
from waits import WAITS

from fabric_pg import PeerFailedError, TorchCollective

HANDLED = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@pytest.fixture(autouse=True)
def as_in_a_terminal():
    """A shell starts background jobs with Ctrl+C ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def send(signum):
    os.kill(os.getpid(), signum)


def handlers():
    return [signal.getsignal(signum) for signum in HANDLED], signal.set_wakeup_fd(-1)


TORCH_WAITS = {
    "plain": lambda _: lambda: dist.all_reduce(torch.ones(1)),
    "plain-async": lambda _: lambda: dist.barrier(async_op=True).wait(),
    "plain-recv": lambda _: lambda: dist.recv(torch.ones(1), 1),
    **{name: WAITS[name] for name in ("barrier", "all_reduce", "backward", "rank_zero_first")},
}


@pytest.mark.parametrize("wait", TORCH_WAITS)
def test_ctrl_c_ends_the_waits_that_are_not_ours(wait):
    def train(fabric):
        call = TORCH_WAITS[wait](fabric)
        if fabric.global_rank:
            return stay_away(fabric.collective)
        soon(lambda: send(signal.SIGINT))
        return call()

    interrupted, other = endings_of_processes(lambda _: new_fabric().launch(train), 2)
    assert type(interrupted.error) is KeyboardInterrupt
    assert (type(other.error), other.error.ranks) == (PeerFailedError, (0,))


def test_a_program_that_catches_ctrl_c_between_calls_goes_on():
    def train(fabric):
        if fabric.global_rank:
            time.sleep(1.5)
        else:
            for _ in range(2):
                assert type(error_of(lambda: signal.raise_signal(signal.SIGINT))[0]) is KeyboardInterrupt
        return fabric.all_reduce(1.0, reduce_op="sum").item()

    assert in_processes(lambda _: new_fabric().launch(train), 2) == [2, 2]


def press_twice():
    for seconds in (0.5, 2):
        timer = threading.Timer(seconds, send, [signal.SIGINT])
        timer.daemon = True
        timer.start()


def test_the_second_ctrl_c_ends_a_rank_that_the_abort_does_not_free():
    def train(fabric):
        if fabric.global_rank:
            return stay_away(fabric.collective)
        press_twice()
        return dist.new_group([0, 1])

    stuck, _ = endings_of_processes(lambda _: new_fabric(teardown_timeout=FOREVER).launch(train), 2)
    assert "exit code -2" in str(stuck.error)


def test_the_second_ctrl_c_ends_a_trainer_whose_hook_hangs():
    class Hangs(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.is_global_zero:
                press_twice()
                time.sleep(FOREVER)

        def on_exception(self, trainer, *_):
            time.sleep(FOREVER * trainer.is_global_zero)

    interrupted, other = endings_of_processes(lambda _: new_trainer(callbacks=[Hangs()]).fit(Model()), 2)
    assert "exit code -2" in str(interrupted.error)
    assert "raised KeyboardInterrupt" in str(other.error)


@pytest.mark.parametrize("how", ["call", signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_all_ranks_stop_at_the_same_step(how):
    def work(collective):
        for step in range(20):
            if (collective.rank, step) == (1, 7):
                collective.request_stop() if how == "call" else send(how)
            collective.all_reduce(torch.ones(1))
            if collective.agree_to_stop():
                return step, collective.agree_to_stop(), collective.status().stop_requested
        return None

    assert on_ranks(work, 3, stop_signals=HANDLED) == [(7, True, False), (7, True, True), (7, True, False)]


def test_a_stop_signal_does_not_disturb_a_wait():
    def train(fabric):
        if fabric.global_rank:
            time.sleep(1)
        else:
            soon(lambda: send(signal.SIGTERM))
        fabric.barrier()
        return fabric.collective.agree_to_stop()

    assert in_processes(lambda _: new_fabric(stop_signals="SIGTERM").launch(train), 2) == [True, True]


@isolated
def test_one_device_stops_too():
    collective = new_fabric(1, stop_signals=["usr1"]).collective
    assert collective.agree_to_stop() is False
    send(signal.SIGUSR1)
    assert collective.agree_to_stop() is True


def test_the_users_handlers_keep_working_and_come_back():
    def work(rank):
        seen = []
        for signum in HANDLED:
            signal.signal(signum, lambda signum, frame: seen.append(signum))
        before = handlers()
        with TorchCollective(stop_signals=[signal.SIGUSR1]) as collective:
            for signum in HANDLED:
                signal.raise_signal(signum)
            time.sleep(0.5)
            stops = collective.agree_to_stop()
        return stops, tuple(seen), handlers() == before

    assert in_processes(work, 2) == [(True, HANDLED, True)] * 2


def test_the_default_handlers_come_back_and_later_ones_stay():
    def work(rank):
        before = handlers()
        TorchCollective(stop_signals=[signal.SIGUSR1]).setup().teardown()
        assert handlers() == before
        with TorchCollective() as collective:
            previous = signal.signal(signal.SIGTERM, later := lambda *arguments: previous(*arguments))
            send(signal.SIGTERM)
            time.sleep(0.5)
            collective.barrier()
        return signal.getsignal(signal.SIGTERM) is later

    assert in_processes(work, 2) == [True, True]


def test_asyncio_still_gets_its_signals():
    async def main():
        arrived = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, arrived.set)
        with TorchCollective():
            send(signal.SIGUSR2)
            return await asyncio.wait_for(arrived.wait(), FOREVER)

    assert in_processes(lambda _: asyncio.run(main()), 2) == [True, True]


@pytest.mark.parametrize("where", ["computing", "in torch"])
def test_an_unhandled_sigterm_still_ends_its_rank_and_is_named(where):
    def work(collective):
        if collective.rank:
            soon(lambda: send(signal.SIGTERM))
            time.sleep(FOREVER) if where == "computing" else dist.barrier()
        collective.barrier()

    survivor, ended = endings_of(work, 2)
    assert "exit code -15" in str(ended.error)
    assert (type(survivor.error), survivor.error.ranks) == (PeerFailedError, (1,))
    assert "SIGTERM" in str(survivor.error)


def test_in_a_failed_job_sigterm_waits_for_the_teardown_timeout(tmp_path):
    def work(collective):
        if collective.rank:
            return collective.abort()
        stay_away(collective)
        send(signal.SIGTERM)
        time.sleep(0.5)
        (tmp_path / "cleaned").touch()
        return time.sleep(FOREVER)

    assert "exit code -15" in str(endings_of(work, 2, teardown_timeout=3)[0].error)
    assert (tmp_path / "cleaned").exists()


@pytest.mark.parametrize("stop_signals", [(), [signal.SIGTERM]])
def test_forked_children_and_their_signals_are_no_concern_of_the_job(stop_signals):
    def work(collective):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(FOREVER,))
        child.start()
        time.sleep(0.3)
        child.terminate()
        child.join()
        total = sum(batch.item() for batch in DataLoader(torch.ones(4), num_workers=2))
        time.sleep(0.3)
        return child.exitcode, total, collective.agree_to_stop()

    assert [ending.value for ending in endings_of(work, 2, stop_signals=stop_signals)] == [(-15, 4, False)] * 2


class Signalled(L.Callback):
    def __init__(self, signum, ranks, step=2):
        self.signum, self.ranks, self.step = signum, ranks, step

    def on_before_backward(self, trainer, *_):
        if trainer.global_rank in self.ranks and trainer.global_step == self.step:
            send(self.signum)


@pytest.mark.parametrize(("ranks", "step"), [([0, 1], 0), ([0], 0), ([1], 0), ([1], 1)])
def test_a_trainer_stops_cleanly_on_sigterm(ranks, step, tmp_path):
    class Saves(Signalled):
        def on_exception(self, trainer, module, exception):
            trainer.save_checkpoint(tmp_path / "last.ckpt")

    def work(rank):
        trainer = new_trainer(callbacks=[Saves(signal.SIGTERM, ranks, step)])
        error, _ = error_of(lambda: trainer.fit(Model()))
        return type(error), trainer.global_step, trainer.received_sigterm, trainer.collective.status().failure

    assert in_processes(work, 2) == [(SIGTERMException, step + 1, True, None)] * 2
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == step + 1


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGUSR1])
def test_a_trainer_can_end_in_its_own_way_on_a_stop_signal(signum):
    class Stops(Signalled):
        def on_train_batch_start(self, trainer, *_):
            trainer.should_stop = trainer.collective.agree_to_stop()

    def work(rank):
        trainer = new_trainer(
            plugin=TorchCollective(stop_signals=[signum]), callbacks=[Stops(signum, [1])], max_epochs=9
        )
        trainer.fit(Model())
        return trainer.global_step

    assert in_processes(work, 2) == [4, 4]


@isolated
def test_sigterm_ends_a_fit_in_forked_workers(tmp_path):
    class Saves(Signalled):
        def on_exception(self, trainer, module, exception):
            if isinstance(exception, SIGTERMException):
                trainer.save_checkpoint(tmp_path / "last.ckpt")

    # With a CUDA build, Lightning refuses even the CPU here once an earlier test has counted the GPUs.
    torch.cuda._is_in_bad_fork = lambda: False
    with pytest.raises(torch.multiprocessing.ProcessExitedException, match="exit code 143"):
        new_trainer(strategy="ddp_fork", callbacks=[Saves(signal.SIGTERM, [1], 0)]).fit(Model())
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 1


def test_min_epochs_do_not_put_off_sigterm():
    class Stops(Signalled):
        def on_train_batch_start(self, trainer, *_):
            trainer.should_stop = trainer.collective.agree_to_stop()

    def work(rank):
        plugin, callbacks = TorchCollective(stop_signals=[signal.SIGTERM]), [Stops(signal.SIGTERM, [1])]
        trainer = new_trainer(plugin=plugin, callbacks=callbacks, min_epochs=9, max_epochs=9)
        return type(error_of(lambda: trainer.fit(Model()))[0]), trainer.global_step < 6

    assert in_processes(work, 2) == [(SIGTERMException, True)] * 2


def test_ctrl_c_is_heard_after_an_asyncio_loop_has_closed():
    async def handle_a_signal():
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, print)

    def work(rank):
        (fabric := new_fabric()).launch()
        if rank:
            return stay_away(fabric.collective)
        asyncio.run(handle_a_signal())
        soon(lambda: send(signal.SIGINT))
        error, seconds = error_of(fabric.barrier)
        return type(error), seconds < FOREVER / 2

    assert endings_of_processes(work, 2)[0].value == (KeyboardInterrupt, True)


def test_a_trainer_calls_the_users_sigterm_handler():
    def work(rank):
        seen = []
        signal.signal(signal.SIGTERM, lambda signum, frame: seen.append(signum))
        error_of(lambda: new_trainer(callbacks=[Signalled(signal.SIGTERM, [0, 1], 0)]).fit(Model()))
        return seen

    assert in_processes(work, 2) == [[signal.SIGTERM]] * 2


@pytest.mark.parametrize("stop_signals", [(), [signal.SIGUSR1]])
def test_slurm_requeueing_keeps_working(stop_signals, tmp_path):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked\n')
    (tmp_path / "scontrol").chmod(0o755)

    def work(rank):
        os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_JOB_ID="7", SLURM_JOB_NAME="test")
        os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), SLURM_NODEID="0")
        os.environ["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        plugin, callbacks = TorchCollective(stop_signals=stop_signals), [Signalled(signal.SIGUSR1, [0, 1], 1)]
        trainer = new_trainer(plugin=plugin, callbacks=callbacks, default_root_dir=tmp_path)
        assert isinstance(trainer.strategy.cluster_environment, SLURMEnvironment)
        trainer.fit(Model())
        return plugin.agree_to_stop()

    assert in_processes(work, 2) == [bool(stop_signals)] * 2
    assert (tmp_path / "asked").read_text() == "requeue 7\n"
    assert (tmp_path / "hpc_ckpt_1.ckpt").exists()


@pytest.mark.parametrize(
    ("value", "kind", "message"),
    [
        ([signal.SIGKILL], ValueError, "no process can catch"),
        ("SIGNAL", ValueError, "no signal on this system"),
        ([999], ValueError, "no signal on this system"),
        ([1.5], TypeError, "takes signals"),
        (True, TypeError, "takes signals"),
    ],
)
def test_bad_stop_signals(value, kind, message):
    with pytest.raises(kind, match=message):
        TorchCollective(stop_signals=value)


def test_stop_signals_off_the_main_thread_are_not_ignored_in_silence(caplog):
    assert on_ranks(lambda it: it.agree_to_stop(), 1, threads=True, stop_signals="SIGUSR1") == [False]
    assert "not opened on the main thread" in caplog.text
