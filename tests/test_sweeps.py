"""One run after another in the same processes, some of which end in an exception."""

import contextlib
import os
import sys
import time

import lightning as L
import psutil
import pytest
import torch
import torch.distributed as dist
from harness import die, endings_of_processes, error_of, in_processes, python
from models import QUIET
from torch.utils.data import DataLoader

from fabric_pg import MismatchError, PeerFailedError, TorchCollective


class Pruned(Exception):
    pass


class Net(L.LightningModule):
    def __init__(self, fault=lambda: None, hook="on_train_epoch_end"):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(2, 1)
        setattr(self, hook, lambda *_, **__: fault())

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def train_dataloader(self):
        return DataLoader(torch.arange(16.0).view(8, 2) / 10, batch_size=2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(plugins, *arguments, **options):
    trainer = L.Trainer(accelerator="cpu", devices=2, plugins=plugins, max_epochs=2, **QUIET)
    trainer.fit(model := Net(*arguments), **options)
    return model.layer.weight.tolist()


def launch(plugins, fault=lambda: None):
    def train(fabric):
        if plugins:
            assert fabric.collective.groups.create("own", [0, 1]).sum(1) == 2
        model, optimizer = fabric.setup(net := Net(), net.configure_optimizers())
        for batch in [*fabric.setup_dataloaders(net.train_dataloader())] * 2:
            optimizer.zero_grad()
            fabric.backward(model.training_step(batch))
            optimizer.step()
            fault()
        return net.layer.weight.tolist()

    return L.Fabric(accelerator="cpu", devices=2, plugins=plugins).launch(train)


def plugin_maker(kind, **arguments):
    same = TorchCollective(**arguments)
    return {"stock": list, "same": lambda: [same], "new": lambda: [TorchCollective(**arguments)]}[kind]


def prune():
    raise Pruned


def prune_on(rank):
    return lambda: dist.get_rank() == rank and prune()


@pytest.mark.parametrize("kind", ["same", "new"])
@pytest.mark.parametrize("run", [fit, launch])
def test_trials_that_all_ranks_prune_leave_the_sweep_as_it_is_on_stock(run, kind):
    def sweep(rank, kind):
        aborts, results = [], []
        plugins = plugin_maker(kind, on_abort=aborts.append)
        for fault in (prune, lambda: None, prune, lambda: (time.sleep(0.3 * rank), prune()), lambda: None):
            with contextlib.suppress(Pruned):
                results.append(run(plugins(), fault))
            # As a tuner hands out the next trial's parameters.
            dist.all_reduce(total := torch.ones(1))
            results.append(total.item())
        return results, aborts

    assert in_processes(lambda rank: sweep(rank, kind), 2) == in_processes(lambda rank: sweep(rank, "stock"), 2)


def test_a_missing_checkpoint_on_all_ranks_is_no_failure(tmp_path):
    def sweep(rank):
        first = fit(plugins := [TorchCollective()])
        with pytest.raises(FileNotFoundError):
            fit(plugins, ckpt_path=tmp_path / "missing.ckpt")
        return fit(plugins) == first, plugins[0].status().generation

    assert in_processes(sweep, 2) == [(True, 0)] * 2


@pytest.mark.parametrize("kind", ["same", "new"])
@pytest.mark.parametrize("run", [fit, launch])
def test_a_sweep_goes_on_after_trials_in_which_one_rank_raises(run, kind):
    def sweep(rank):
        plugins = plugin_maker(kind, mesh={"dp": -1})
        first, errors = run(plugins()), []
        for culprit in (0, 1):
            errors.append(type(error_of(lambda culprit=culprit: run(plugins(), prune_on(culprit)))[0]))
            time.sleep(1.5 * (rank == culprit))
            assert run(plugins()) == first
        return errors

    assert in_processes(sweep, 2) == [[Pruned, PeerFailedError], [PeerFailedError, Pruned]]


def test_ranks_that_raise_out_of_step_do_not_pair_their_next_calls():
    def sweep(rank):
        def fault():
            if rank:
                dist.all_reduce(torch.full([1], 100.0), async_op=True)
            prune()

        first = fit(plugins := [TorchCollective()])
        with pytest.raises(Pruned):
            fit(plugins, fault)
        return "raised Pruned" in plugins[0].status().failure, fit(plugins) == first

    assert in_processes(sweep, 2) == [(True, True)] * 2


def test_a_rank_that_computes_on_learns_of_an_exception():
    def work(rank):
        def fault():
            while rank and plugin.status().failure is None:
                time.sleep(0.05)
            prune_on(0)()

        return type(error_of(lambda: fit([plugin], fault))[0])

    plugin = TorchCollective()
    assert in_processes(work, 2) == [Pruned, PeerFailedError]


@pytest.mark.parametrize("kind", ["same", "new"])
@pytest.mark.parametrize("when", ["in the trial", "after the trial"])
def test_a_rank_that_is_gone_is_named(when, kind):
    def sweep(rank):
        plugins = plugin_maker(kind)
        with pytest.raises((Pruned, PeerFailedError)):
            fit(plugins(), (lambda: rank and die()) if when == "in the trial" else prune_on(1))
        if rank:
            die()
        return [error_of(lambda: fit(plugins()))[0] for _ in range(2)]

    for error in endings_of_processes(sweep, 2)[0].value:
        assert (type(error), error.ranks) == (PeerFailedError, (1,))
        assert "A new run needs all 2 ranks, and rank 1 (host" in str(error)


def test_ranks_that_would_start_different_trials_are_told():
    def sweep(rank):
        plugins, errors = [TorchCollective()], []
        # Rank 0 is past the first trial when it fails, and so loses the second.
        for fault in (prune_on(1), lambda: None, lambda: None)[: 3 - rank]:
            try:
                fit(plugins, fault, "on_fit_end")
            except Exception as error:
                errors.append(type(error))
        return errors

    assert in_processes(sweep, 2) == [[PeerFailedError, MismatchError], [Pruned, MismatchError]]


def test_recover_still_works_after_an_exception_of_all():
    def sweep(rank):
        plugin = TorchCollective()
        for run in (fit, launch):
            try:
                run([plugin], prune)
            except Pruned:
                cause = plugin.recover().cause
        return "raised Pruned" in str(cause), plugin["own"].sum(1)

    assert in_processes(sweep, 2) == [(True, 2)] * 2


def test_a_long_sweep_keeps_only_the_collectives_that_it_can_reach():
    def sweep(rank):
        def holdings(trials):
            for index in range(trials):
                with contextlib.suppress(Pruned):
                    fit([TorchCollective()], prune if index % 2 else lambda: None)
            return psutil.Process().num_threads(), psutil.Process().num_fds()

        fit([first := TorchCollective()])
        handle = first["world"]
        del first
        before, after = holdings(2), holdings(10)
        return handle.sum(1), all(later <= earlier + 3 for earlier, later in zip(before, after, strict=True))

    assert in_processes(sweep, 2) == [(2, True)] * 2


PROGRAM = """
import sys
from test_sweeps import *

for fault in (prune, prune_on(1), lambda: None):
    try:
        fit([TorchCollective(on_abort=lambda state: print(f"rank {state.rank} aborts\\n", end=""))], fault)
        print("has trained\\n", end="")
    except (Pruned, PeerFailedError):
        pass
if sys.argv[1] == "raise":
    fit([TorchCollective(on_abort=lambda state: print(f"rank {state.rank} ends\\n", end=""))], prune)
"""


@pytest.mark.parametrize("ending", ["return", "raise"])
def test_a_whole_program_under_lightnings_launcher(ending, tmp_path):
    (tmp_path / "sweep.py").write_text(PROGRAM)
    code, output = python("sweep.py", ending, cwd=tmp_path, PYTHONPATH=os.pathsep.join(sys.path))
    assert (code, output.count("has trained"), output.count(" aborts")) == (int(ending == "raise"), 2, 2), output
    assert output.count(" ends") == 2 * (ending == "raise")
