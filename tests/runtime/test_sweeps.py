"""One run after another in the same processes, some of which end in an exception."""

import contextlib
import gc
import os
import re
import sys
import time
from unittest import mock

import lightning as L
import psutil
import pytest
import torch
import torch.distributed as dist
from harness import (
    await_file,
    die,
    endings_of_processes,
    error_of,
    free_port,
    in_processes,
    is_taken,
)
from models import QUIET
from running import python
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


@pytest.mark.sample("fit-new")
@pytest.mark.parametrize("kind", ["same", "new"])
@pytest.mark.parametrize("run", [fit, launch])
def test_trials_that_all_ranks_prune_leave_the_sweep_as_it_is_on_stock(run, kind):
    def sweep(rank, kind):
        aborts, results = [], []
        plugins = plugin_maker(kind, on_abort=aborts.append)
        for fault in (prune, lambda: None, prune, lambda: (time.sleep(3 * rank), prune()), lambda: None):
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


@pytest.mark.sample("fit-same")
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


@pytest.mark.parametrize("kind", ["same", "new"])
def test_a_sweep_goes_on_after_a_rank_was_freed_from_a_call_of_torchs(kind):
    def sweep(rank):
        plugins = plugin_maker(kind)
        error, _ = error_of(lambda: fit(plugins(), prune if rank else lambda: dist.all_reduce(torch.ones(1))))
        return type(error), fit(plugins()) == fit([])

    assert in_processes(sweep, 2) == [(PeerFailedError, True), (Pruned, True)]


def test_the_standby_port_stays_reserved_between_a_failed_run_and_the_next():
    def sweep(rank):
        plugins = [TorchCollective()]
        error_of(lambda: fit(plugins, prune if rank else lambda: dist.all_reduce(torch.ones(1))))
        return plugins[0].status().failure is not None, is_taken(plugins[0]._runtime._standby_address())

    assert in_processes(sweep, 2) == [(True, True)] * 2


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


@pytest.mark.sample("fit-new")
@pytest.mark.parametrize("kind", ["same", "new"])
@pytest.mark.parametrize("run", [fit, launch])
def test_a_rank_that_dies_between_trials_is_named(run, kind):
    def sweep(rank):
        plugins = plugin_maker(kind)
        run(plugins())
        if rank:
            time.sleep(1)
            die()
        run(plugins())

    error = endings_of_processes(sweep, 2)[0].error
    assert (type(error), error.ranks, "is gone" in str(error)) == (PeerFailedError, (1,), True)


@pytest.mark.sample("1-pruned-same", "0-finished-same")
@pytest.mark.parametrize("kind", ["same", "new"])
@pytest.mark.parametrize("fault", [lambda: None, prune], ids=["finished", "pruned"])
@pytest.mark.parametrize("leaver", [0, 1])
def test_a_rank_whose_program_ends_between_trials_is_named(leaver, fault, kind):
    def sweep(rank):
        plugins = plugin_maker(kind)
        with contextlib.suppress(Pruned):
            fit(plugins(), fault)
        if rank != leaver:
            fit(plugins())

    error = endings_of_processes(sweep, 2)[1 - leaver].error
    assert (type(error), error.ranks, "left the job" in str(error)) == (PeerFailedError, (leaver,), True)


@pytest.mark.sample("1-new")
@pytest.mark.parametrize("kind", ["same", "new"])
@pytest.mark.parametrize("culprit", [0, 1])
def test_an_exception_after_a_runs_last_call_harms_nobody(culprit, kind):
    def sweep(rank):
        plugins, errors = plugin_maker(kind), 0
        late = [lambda: fit(plugins(), prune_on(culprit), "on_fit_end")]
        late += [
            lambda: L.Fabric(accelerator="cpu", devices=2, plugins=plugins()).launch(lambda _: prune_on(culprit)())
        ]
        for trial in late * 2:
            try:
                trial()
            except Pruned:
                errors += 1
            dist.barrier()
        return errors, fit(plugins()) == fit([])

    assert in_processes(sweep, 2) == [(4 * (rank == culprit), True) for rank in range(2)]


def test_a_rank_that_had_left_the_failed_job_does_not_wait_for_the_others():
    def train(fabric):
        if fabric.global_rank == 1:
            time.sleep(0.5)
            prune()
        if fabric.global_rank == 2:
            fabric.collective["pair"].barrier()

    def sweep(rank):
        fabric = L.Fabric(accelerator="cpu", devices=3, plugins=[TorchCollective(groups={"pair": [1, 2]})])
        with contextlib.suppress(Pruned, PeerFailedError):
            fabric.launch(train)
        error, _ = error_of(lambda: fabric.launch(train))
        time.sleep(1)
        return type(error), error.ranks

    assert in_processes(sweep, 3) == [(PeerFailedError, (1,))] * 3


def test_torchs_messages_do_not_put_the_ranks_out_of_step():
    def train(fabric):
        fabric.barrier()
        if fabric.global_rank > 0:
            dist.recv(torch.ones(1), fabric.global_rank - 1)
        if fabric.global_rank < 2:
            dist.send(torch.ones(1), fabric.global_rank + 1)
        time.sleep(0.5 * (fabric.global_rank == 1))
        prune()

    def sweep(rank):
        with pytest.raises(Pruned):
            (fabric := L.Fabric(accelerator="cpu", devices=3, plugins=[TorchCollective()])).launch(train)
        return fabric.all_reduce(1.0, reduce_op="sum").item()

    assert in_processes(sweep, 3) == [3] * 3


@pytest.mark.sample("new")
@pytest.mark.parametrize("kind", ["same", "new"])
def test_the_program_may_destroy_the_default_group_between_trials(kind):
    def sweep(rank):
        plugins, results = plugin_maker(kind), []
        for _ in range(4):
            results.append(fit(plugins()))
            dist.barrier()
            dist.destroy_process_group()
            time.sleep(0.5 * (rank == 0))
        return results.count(results[0])

    assert in_processes(sweep, 2) == [4, 4]


@pytest.mark.sample("fit-same")
@pytest.mark.parametrize("kind", ["same", "new"])
@pytest.mark.parametrize("run", [fit, launch])
def test_one_rank_may_run_alone_after_the_default_group_is_destroyed(run, kind, tmp_path):
    def sweep(rank, plugins):
        results, port = [], os.environ["MASTER_PORT"]
        for trial in range(2):
            results += [run(plugins()), fit(plugins()) if trial else None]
            dist.barrier()
            dist.destroy_process_group()
            done = tmp_path / f"{port}-{trial}"
            if rank == 0:
                with mock.patch.dict(os.environ, WORLD_SIZE="1", MASTER_PORT="0"):
                    alone = L.Trainer(accelerator="cpu", strategy="ddp", plugins=plugins(), max_epochs=1, **QUIET)
                    alone.fit(model := Net())
                    results.append(model.layer.weight.tolist())
                    dist.destroy_process_group()
                done.touch()
            await_file(done)
        return results

    stock, ours = (in_processes(lambda rank, it=it: sweep(rank, plugin_maker(it)), 2) for it in ("stock", kind))
    assert ours == stock


@pytest.mark.parametrize("is_made_first", [False, True])
def test_one_list_of_plugins_serves_all_ranks_and_one_device(is_made_first):
    def work(rank):
        def on_one_device():
            return L.Trainer(accelerator="cpu", plugins=plugins, max_epochs=1, **QUIET)

        def count_ranks(trainer):
            trainer.fit(Net(lambda: counts.append(trainer.collective.sum(1))))

        plugins, counts = [TorchCollective()], []
        if rank == 0:
            count_ranks(on_one_device())
        alone = on_one_device() if is_made_first else None
        first = fit(plugins)
        if rank == 0:
            with pytest.raises(ValueError, match="best"):
                (alone := alone or on_one_device()).fit(Net(), ckpt_path="best")
            count_ranks(alone)
        return counts, plugins[0].sum(1), fit(plugins) == first

    assert in_processes(work, 2) == [([1, 1], 2, True), ([], 2, True)]


def test_destroying_the_default_group_after_a_launch_closes_its_store_at_once():
    """If it lingered, a peer's next rendezvous could connect to it."""

    def work(rank):
        gc.disable()
        launch([TorchCollective()])
        dist.barrier()
        dist.destroy_process_group()
        listeners = [it for it in psutil.Process().net_connections() if it.status == psutil.CONN_LISTEN]
        return int(os.environ["MASTER_PORT"]) in [it.laddr.port for it in listeners]

    assert in_processes(work, 2) == [False, False]


def test_a_launch_on_one_device_between_two_default_groups_puts_no_rank_out_of_step(tmp_path):
    def work(rank):
        launch(plugins := [TorchCollective()])
        dist.barrier()
        dist.destroy_process_group()
        if rank == 0:
            L.Fabric(accelerator="cpu", plugins=plugins).launch(lambda _: (tmp_path / "alone").touch())
        await_file(tmp_path / "alone")
        return fit(plugins) == fit(plugins)

    assert in_processes(work, 2) == [True, True]


def test_a_run_on_some_ranks_never_starts_on_an_aborted_group(tmp_path):
    def work(rank):
        L.Fabric(accelerator="cpu", devices=3, plugins=[TorchCollective()]).launch()
        dist.barrier()
        dist.destroy_process_group()
        if rank == 2:
            await_file(tmp_path / "done")
            return
        os.environ.update(WORLD_SIZE="2", MASTER_PORT=str(port))
        with pytest.raises((Pruned, PeerFailedError)):
            fit([TorchCollective()], prune_on(1))
        with pytest.raises(RuntimeError, match="was aborted when an earlier job failed"):
            fit([TorchCollective()])
        (tmp_path / "done").touch()

    port = free_port()
    in_processes(work, 3)


def test_an_earlier_collective_runs_again_after_another_has_failed():
    def sweep(rank):
        first = fit(kept := [TorchCollective()])
        with pytest.raises((Pruned, PeerFailedError)):
            fit([TorchCollective()], prune_on(1), "on_train_start")
        return fit(kept) == first

    assert in_processes(sweep, 2) == [True, True]


@pytest.mark.parametrize("kind", ["same", "new"])
@pytest.mark.parametrize("fault", ["checkpoint", "hook"])
def test_ranks_that_would_start_different_trials_are_told(fault, kind):
    def sweep(rank):
        plugins = plugin_maker(kind)
        fit(plugins())
        # This raises on rank 1 alone, before the ranks have met, and it goes on to the trial after.
        with contextlib.suppress(ValueError, Pruned):
            if fault == "checkpoint":
                fit(plugins(), ckpt_path="best" if rank else None)
            else:
                fit(plugins(), prune_on(1), "configure_callbacks")
        fit(plugins())

    assert [type(ending.error) for ending in endings_of_processes(sweep, 2)] == [MismatchError] * 2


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


@pytest.mark.slow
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


@pytest.mark.sample("return")
@pytest.mark.parametrize("ending", ["return", "raise"])
def test_a_whole_program_under_lightnings_launcher(ending, tmp_path):
    (tmp_path / "sweep.py").write_text(PROGRAM)
    code, output = python("sweep.py", ending, cwd=tmp_path, PYTHONPATH=os.pathsep.join(sys.path))
    assert (code, output.count("has trained"), len(re.findall(r"rank \d aborts", output))) == (
        int(ending == "raise"),
        2,
        2,
    ), output
    assert len(re.findall(r"rank \d ends", output)) == 2 * (ending == "raise")
