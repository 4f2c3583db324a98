"""`restartable` under Fabric and its launchers, and the same by hand for a Trainer."""

import gc
import logging
import multiprocessing
import os
import re
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import pytest
import torch
from harness import (
    DEADLINE,
    ROOT,
    die,
    endings_of,
    endings_of_processes,
    error_of,
    event,
    free_port,
    freeze,
    in_processes,
    isolated,
    logged,
)
from lightning.pytorch.callbacks import ModelCheckpoint
from models import Model, new_fabric, new_trainer
from running import python
from torch.utils.data import DataLoader

from fabric_pg import MismatchError, PeerFailedError, TorchCollective, restartable
from fabric_pg._control.roll_call import roll_call
from fabric_pg._diagnosis.blame import blocked_by
from fabric_pg._process.clock import Deadline

PROGRAM = ROOT / "tests/programs/restarts.py"
FINISHED = "finished on {} ranks with [0, 1, 2, 3, 4, 5]"


def test_each_attempt_starts_afresh_and_logs_one_line(caplog):
    caplog.set_level(logging.WARNING)

    def train(fabric, models):
        assert [model() for model in models] == [None] * len(models)
        model = fabric.setup(torch.nn.Linear(2, 2))
        model.module.cycle = [model]
        models.append(weakref.ref(model.module.weight))
        group = fabric.collective.groups.create("made inside", [0, 1])
        if len(models) <= 2 and fabric.global_rank == len(models) - 1:
            raise KeyError("no such batch")
        fabric.backward(model(torch.ones(2)).sum())
        return len(models), group.sum(1), fabric.all_reduce(1.0, reduce_op="sum").item()

    def work(rank):
        gc.disable()
        return new_fabric().launch(restartable(train), []), logged(caplog)

    (result, lines), other = in_processes(work, 2)
    assert (result, other) == ((3, 2, 2), ((3, 2, 2), []))
    assert [re.sub(r"\d+\.\d+ s|\(host .*?\)", "_", line) for line in lines] == [
        f"Restart {rank + 1} of 3 after _, on 2 ranks, having lost none: "
        f"PeerFailedError: rank {rank} _ raised KeyError: 'no such batch'"
        for rank in range(2)
    ]


def test_a_later_launch_keeps_the_new_ranks_and_can_recover_too():
    def look(fabric, faults):
        fabric.barrier()
        if (fault := faults.pop(fabric.global_rank, None)) and not fabric.collective.status().generation % 2:
            fault()
        (batch,) = fabric.setup_dataloaders(DataLoader(torch.arange(12), batch_size=12))
        return sorted(fabric.collective.cat(batch).tolist()), fabric.collective["listed"].ranks

    def work(rank):
        fabric = new_fabric(3, groups={"listed": [2, 1]})
        results = [fabric.launch(restartable(look), {1: die}), fabric.launch(look, {})]
        recovery = fabric.launch(lambda fabric: fabric.collective.recover())
        return results, recovery.generation, recovery.lost

    expected = ([(list(range(12)), (1,))] * 2, 2, ())
    assert [ending.value for ending in endings_of_processes(work, 3)] == [expected, None, expected]


@pytest.mark.slow
def test_a_rank_that_was_left_out_does_not_save(tmp_path):
    def train(fabric):
        generation = fabric.collective.status().generation
        if fabric.global_rank == generation == 0:
            pid.value = os.getpid()
            freeze()
        fabric.save(tmp_path / "last.ckpt", {"generation": generation})
        if fabric.global_rank == 0:
            os.kill(pid.value, signal.SIGCONT)
            assert has_given_up.wait(60)

    def work(rank):
        try:
            new_fabric(3, heartbeat_timeout=2).launch(restartable(train))
        finally:
            has_given_up.set()

    pid, has_given_up = multiprocessing.RawValue("i"), event()
    assert [type(it.error) for it in endings_of_processes(work, 3)] == [PeerFailedError, type(None), type(None)]
    assert torch.load(tmp_path / "last.ckpt") == {"generation": 1}


def test_a_trainer_that_has_got_sigterm_is_not_restarted():
    def fault(collective):
        # Rank 0 must have begun the next step, or it would stop in order before that.
        control = collective._runtime.current.control
        assert Deadline(DEADLINE).poll_until(lambda: 1 in blocked_by(0, roll_call(control, {0, 1})))
        signal.raise_signal(signal.SIGTERM)
        raise OSError

    def work(rank):
        def fit(collective):
            attempts.append(None)
            new_trainer(plugin=collective, max_epochs=4).fit(Fragile(lambda: rank and fault(collective)))

        attempts = []
        return type(error_of(lambda: restartable(fit)(TorchCollective()))[0]), len(attempts)

    assert in_processes(work, 2) == [(PeerFailedError, 1), (OSError, 1)]


def attempts_and_errors(fault, **limits):
    def work(collective):
        def attempt(collective):
            attempts.append(None)
            fault(collective)

        attempts = []
        try:
            restartable(attempt, **limits)(collective)
        except BaseException as error:
            return len(attempts), type(error)

    return [ending.value for ending in endings_of(work, 2)]


def test_when_restarts_run_out_each_rank_has_its_own_error():
    expected = [(3, ZeroDivisionError), (3, PeerFailedError)]
    assert attempts_and_errors(lambda it: 1 / it.rank, max_restarts=2) == expected


def stop_and_fail(collective):
    collective.request_stop() if collective.rank else 1 / 0


@pytest.mark.parametrize(
    ("fault", "kinds"),
    [
        (lambda it: it.rank or signal.raise_signal(signal.SIGINT), [KeyboardInterrupt, PeerFailedError]),
        (lambda it: it.rank or sys.exit(3), [SystemExit, PeerFailedError]),
        (lambda it: it.all_reduce(torch.ones(it.rank)), [MismatchError] * 2),
        (stop_and_fail, [ZeroDivisionError, PeerFailedError]),
    ],
    ids=["ctrl-c", "exit", "mismatch", "stop"],
)
def test_what_is_not_retried(fault, kinds):
    assert attempts_and_errors(fault) == [(1, kind) for kind in kinds]


@isolated
def test_one_device_and_bad_arguments():
    attempts = iter([0, 1])
    assert new_fabric(1).launch(restartable(lambda fabric: fabric.collective.sum(2 / next(attempts)))) == 2
    with pytest.raises(TypeError, match="needs a collective"):
        L.Fabric(accelerator="cpu", devices=1).launch(restartable(lambda fabric: None))
    with pytest.raises(ValueError, match="`max_restarts` must be 0 or more"):
        restartable(print, -1)


@pytest.mark.sample("ddp-kill-2-0-2")
@pytest.mark.parametrize(
    ("strategy", "fault", "victim", "code", "size"),
    [
        ("ddp", "kill", 2, 0, 2),
        ("ddp", "kill", 0, -9, 2),
        ("ddp", "kill and fail", 2, 1, None),
        ("ddp", "freeze", 0, 0, 2),
        ("ddp", "freeze", 2, 0, 2),
        ("ddp_spawn", "raise", 1, 0, 3),
        ("ddp_fork", "raise", 0, 0, 3),
    ],
)
def test_under_lightnings_launchers(strategy, fault, victim, code, size, tmp_path):
    found, output = python(PROGRAM, strategy, fault, victim, cwd=tmp_path)
    assert (found, re.findall("finished on.*", output)) == (code, [FINISHED.format(size)] * bool(size)), output


def test_under_torchrun(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1"]
    code, output = python(*launcher, f"--master-port={free_port()}", PROGRAM, "ddp", "raise", 0, cwd=tmp_path)
    assert (code, FINISHED.format(3) in output) == (0, True), output


@pytest.mark.slow
def test_with_the_variables_of_srun(tmp_path):
    job = {"SLURM_NTASKS": "3", "SLURM_NTASKS_PER_NODE": "3", "SLURM_JOB_NAME": "train", "SLURM_NODEID": "0"}
    job |= {"SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def task(rank):
        return python(PROGRAM, "ddp", "kill", 0, cwd=tmp_path, SLURM_PROCID=rank, SLURM_LOCALID=rank, **job)

    with ThreadPoolExecutor(3) as pool:
        codes, outputs = zip(*pool.map(task, "012"), strict=True)
    assert (codes, [FINISHED.format(2) in it for it in outputs]) == ((-9, 0, 0), [False, True, False]), outputs


class Fragile(Model):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.epochs = fault, []

    def on_train_epoch_start(self):
        self.epochs.append((self.current_epoch, self.trainer.world_size, len(self.trainer.train_dataloader)))
        if self.current_epoch == 2:
            self.fault()


@pytest.mark.sample("kill")
@pytest.mark.parametrize("fault", [die, lambda: 1 / 0], ids=["kill", "exception"])
def test_a_trainer_goes_on_from_its_checkpoint(fault, tmp_path):
    def work(rank):
        def fit(collective):
            models.append(Fragile(fault if rank == 0 and not models else lambda: None))
            saver, last = ModelCheckpoint(tmp_path, save_last=True), tmp_path / "last.ckpt"
            trainer = new_trainer(4, plugin=collective, max_epochs=4, enable_checkpointing=True, callbacks=[saver])
            trainer.fit(models[-1], ckpt_path=last if last.exists() else None)
            return trainer.global_rank, trainer.is_global_zero, models[-1].epochs

        models = []
        return restartable(fit)(TorchCollective())

    size = 3 if fault is die else 4
    for rank, ending in enumerate(endings_of_processes(work, 4)[-size:]):
        assert ending.value == (rank, rank == 0, [(epoch, size, 5 - size) for epoch in (2, 3)]), ending.trace
    assert torch.load(tmp_path / "last.ckpt")["epoch"] == 3
