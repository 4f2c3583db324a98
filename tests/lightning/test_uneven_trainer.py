"""A Trainer whose ranks are at different places in their epochs, with and without SIGTERM."""

import os
import signal
import time
from datetime import timedelta

import lightning as L
import pytest
import torch
import torch.distributed as dist
from harness import endings_of_processes, error_of, in_processes, needs
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from models import QUIET
from torch.utils.data import DataLoader, IterableDataset

from fabric_pg import MismatchError, TorchCollective
from fabric_pg._c10d.invocation import shows_reductions

needs_meeting = needs("lightning>=2.5.2", "the meeting before each step")


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(torch.rand(self.length, 2, generator=torch.Generator().manual_seed(self.length)))


class Net(L.LightningModule):
    def __init__(self, **hooks):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(2, 1)
        for name, hook in hooks.items():
            setattr(self, name, lambda *_, hook=hook, **__: hook(self.trainer) and None)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def new_trainer(plugins, devices=2, **options):
    return L.Trainer(accelerator="cpu", devices=devices, plugins=plugins, **QUIET, **{"max_steps": 20, **options})


def sigterm_at(step, ranks):
    return lambda it: it.global_step == step and it.global_rank in ranks and os.kill(os.getpid(), signal.SIGTERM)


def test_uneven_streams_train_as_on_stock(either_transport):
    def work(rank, plugins):
        (trainer := new_trainer(plugins)).fit(model := Net(), DataLoader(Stream(4 + 2 * rank)))
        return trainer.global_step, trainer.current_epoch, model.layer.weight.tolist()

    assert in_processes(lambda rank: work(rank, [TorchCollective()]), 2) == in_processes(lambda rank: work(rank, []), 2)


@pytest.mark.sample("2-ranks2", "1-ranks0")
@pytest.mark.parametrize("ranks", [[0], [2], [0, 1, 2]])
@pytest.mark.parametrize("step", [1, 2, 3, 4])
def test_uneven_streams_stop_at_the_same_step(step, ranks):
    def work(rank):
        trainer, model = new_trainer([TorchCollective()], 3), Net(on_before_backward=sigterm_at(step, ranks))
        error, _ = error_of(lambda: trainer.fit(model, DataLoader(Stream(3 + rank))))
        return type(error), trainer.global_step, trainer.collective.sum(1)

    assert in_processes(work, 3) == [(SIGTERMException, step + 1, 3)] * 3


def test_a_signal_after_the_gradients_stops_all_at_one_step_and_the_next_fit_runs():
    def work(rank):
        plugin, steps = TorchCollective(), []
        for signalled in ([0], [], [1]):
            trainer = new_trainer([plugin], accumulate_grad_batches=2)
            try:
                trainer.fit(Net(on_train_batch_end=sigterm_at(3, signalled)), DataLoader(Stream(8)))
            except SIGTERMException:
                assert trainer.received_sigterm
            steps.append(trainer.fit_loop.epoch_loop.batch_progress.total.completed)
        return steps

    first, second = in_processes(work, 2)
    assert (first, first[1], max(first[::2]) <= 8) == (second, 40, True)


def test_a_signal_after_the_last_step_only_shows():
    def work(rank):
        trainer = new_trainer([TorchCollective()], max_steps=2)
        trainer.fit(Net(on_train_end=sigterm_at(2, [1])), DataLoader(Stream(8)))
        return trainer.received_sigterm, trainer.collective.sum(1)

    assert in_processes(work, 2)[1] == (True, 2)


def test_a_sigterm_for_a_forked_child_does_not_stop_the_fit():
    def fork(trainer):
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        os.waitpid(child, 0)

    def work(rank):
        (trainer := new_trainer([TorchCollective()], max_steps=4)).fit(
            Net(on_before_backward=fork), DataLoader(Stream(8))
        )
        return trainer.global_step, trainer.received_sigterm

    assert in_processes(work, 2) == [(4, False)] * 2


@pytest.mark.skipif(not shows_reductions(), reason="DDP's reductions stay on Gloo, and are counted there")
def test_the_agreement_makes_no_call_on_the_programs_groups():
    def work(rank):
        def count(trainer):
            counts.append((dist.group.WORLD._get_sequence_number_for_group(), trainer.collective.status().calls))

        counts = []
        new_trainer([TorchCollective()], max_steps=6).fit(Net(on_train_batch_start=count), DataLoader(Stream(3)))
        # DDP settles its buckets in the second step.
        return len(set(counts[2:]))

    assert in_processes(work, 2) == [1, 1]


@needs_meeting
@pytest.mark.parametrize(
    "stray",
    [lambda it: it.strategy.reduce_boolean_decision(True), lambda it: it.strategy.reduce(torch.ones(100))],
    ids=["decision", "reduce"],
)
def test_a_call_on_one_rank_alone_is_never_taken_for_the_agreement(stray, either_transport):
    def work(rank):
        trainer = new_trainer([TorchCollective()], strategy=DDPStrategy(timeout=timedelta(seconds=5)))
        trainer.fit(Net(on_train_batch_end=lambda it: rank and stray(it)), DataLoader(Stream(8)))

    assert [type(ending.error) for ending in endings_of_processes(work, 2)] == [MismatchError] * 2


@needs_meeting
def test_ranks_still_meet_before_each_step_with_the_strategys_timeout(tmp_path):
    def write(trainer):
        if trainer.is_global_zero:
            time.sleep(2)
            (tmp_path / str(trainer.global_step)).touch()

    def read(trainer):
        assert trainer.global_step == 0 or (tmp_path / str(trainer.global_step)).exists()

    def work(rank):
        model = Net(on_train_batch_end=write, on_train_batch_start=read)
        (trainer := new_trainer([TorchCollective(timeout=1)], max_steps=2)).fit(model, DataLoader(Stream(8)))
        return trainer.global_step

    assert in_processes(work, 2) == [2, 2]
