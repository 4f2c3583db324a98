"""Ranks that are still in a run long after an exception has ended it on others."""

import contextlib
import logging
import time

import lightning as L
import pytest
import torch
import torch.distributed as dist
from harness import await_file, endings_of_processes, error_of, in_processes, needs, soon, stay_away
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from models import new_trainer
from test_sweeps import Net, Pruned, fit, launch, plugin_maker, prune, prune_on

from fabric_pg import PeerFailedError, TorchCollective


@pytest.mark.sample("1-launch-same")
@pytest.mark.parametrize("kind", ["same", "new"])
@pytest.mark.parametrize("run", [fit, launch])
@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_may_prune_its_trial_long_after_the_others(late, run, kind, tmp_path):
    def sweep(rank):
        plugins, totals = plugin_maker(kind, teardown_timeout=2, on_abort=(aborts := []).append), []
        for trial, has_calls_between in enumerate((True, False)):
            caught = tmp_path / str(trial)
            with pytest.raises(Pruned):
                run(
                    used := plugins(),
                    lambda caught=caught: (rank == late and (await_file(caught), time.sleep(1)), prune()),
                )
            caught.touch()
            if has_calls_between:
                dist.all_reduce(total := torch.ones(1))
                totals += [total.item(), used[0].sum(1)]
        return totals, run(plugins()) == run([]), aborts

    assert in_processes(sweep, 2) == [([2, 2], True, [])] * 2


LATE_CALLS = {
    "by value": lambda fabric: fabric.collective.sum(1),
    "repeated": lambda fabric: fabric.collective.all_reduce(torch.ones(1)),
    "Lightning's": lambda fabric: fabric.all_reduce(torch.ones(1)),
}


@pytest.mark.parametrize("call", LATE_CALLS)
def test_a_late_ranks_call_never_pairs_with_one_from_outside_the_run(call, tmp_path):
    def train(fabric):
        for _ in range(3):
            LATE_CALLS[call](fabric)
        prune_on(1)()
        await_file(tmp_path / "caught")
        results.append(LATE_CALLS[call](fabric))

    def work(rank):
        fabric = L.Fabric(accelerator="cpu", devices=2, plugins=[TorchCollective(teardown_timeout=2)])
        with contextlib.suppress(PeerFailedError):
            with contextlib.suppress(Pruned):
                fabric.launch(train)
            (tmp_path / "caught").touch()
            results.append(LATE_CALLS[call](fabric))
        return results, "raised Pruned" in fabric.collective.status().failure

    results = []
    assert in_processes(work, 2) == [([], True)] * 2


def test_a_call_that_a_late_rank_is_still_preparing_never_pairs_either(tmp_path):
    class Slow:
        def __reduce__(self):
            await_file(tmp_path / "caught")
            return str, ("in the run",)

    def work(rank):
        plugin = TorchCollective(teardown_timeout=2)
        with contextlib.suppress(Pruned):
            fabric = L.Fabric(accelerator="cpu", devices=2, plugins=[plugin])
            return fabric.launch(lambda _: prune_on(1)() or plugin.collect(Slow()))
        soon((tmp_path / "caught").touch)
        return plugin.collect("outside")

    assert [type(ending.error) for ending in endings_of_processes(work, 2)] == [PeerFailedError] * 2


@pytest.mark.sample("step-fit-same", "recv-launch-new")
@pytest.mark.parametrize("kind", ["same", "new"])
@pytest.mark.parametrize("run", [fit, launch])
@pytest.mark.parametrize("call", [lambda: None, lambda: dist.recv(torch.ones(1), 1)], ids=["step", "recv"])
def test_a_sweep_goes_on_after_a_late_rank_has_failed_the_job(call, run, kind, tmp_path):
    def sweep(rank):
        plugins = plugin_maker(kind, teardown_timeout=2)
        error, _ = error_of(
            lambda: run(plugins(), prune if rank else lambda: (await_file(tmp_path / "caught"), call()))
        )
        (tmp_path / "caught").touch()
        return type(error), run(plugins()) == run([])

    assert in_processes(sweep, 2) == [(PeerFailedError, True), (Pruned, True)]


def test_a_late_ranks_plain_call_that_pairs_with_one_from_outside_the_run_fails_the_job(tmp_path):
    def train(fabric):
        prune_on(1)()
        await_file(tmp_path / "caught")
        dist.all_reduce(torch.ones(1))

    def work(rank):
        with contextlib.suppress(Pruned):
            L.Fabric(accelerator="cpu", devices=2, plugins=[TorchCollective(teardown_timeout=2)]).launch(train)
        soon((tmp_path / "caught").touch)
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(torch.ones(1))

    error = endings_of_processes(work, 2)[0].error
    assert (type(error), "raised Pruned" in str(error)) == (PeerFailedError, True)


def test_a_plain_call_that_is_under_way_never_pairs_with_one_from_outside_the_run():
    def train(fabric):
        prune_on(1)()
        dist.all_reduce(torch.ones(1), async_op=True)
        stay_away(fabric.collective)

    def work(rank):
        with contextlib.suppress(Pruned):
            L.Fabric(accelerator="cpu", devices=2, plugins=[TorchCollective(teardown_timeout=2)]).launch(train)
        with pytest.raises(RuntimeError):
            dist.all_reduce(torch.ones(1))

    assert [type(ending.error) for ending in endings_of_processes(work, 2)] == [PeerFailedError, type(None)]


@needs("lightning>=2.5.3", "`save_on_exception`")
@pytest.mark.parametrize("late", [0, 1])
def test_a_trainer_saves_and_keeps_its_exception_if_a_late_rank_fails_the_job_during_its_hooks(late, tmp_path):
    def work(rank):
        def fault():
            prune_on(1 - late)()
            await_file(tmp_path / "in the hooks")

        callbacks = [
            LambdaCallback(on_exception=lambda *_: soon((tmp_path / "in the hooks").touch)),
            ModelCheckpoint(tmp_path, filename="{step}", save_on_exception=True),
        ]
        plugin = TorchCollective(teardown_timeout=2)
        new_trainer(plugin=plugin, callbacks=callbacks, enable_checkpointing=True).fit(Net(fault, "on_train_batch_end"))

    errors = [type(ending.error) for ending in endings_of_processes(work, 2)]
    assert (errors[late], errors[1 - late]) == (PeerFailedError, Pruned)
    assert [it.name for it in tmp_path.glob("*.ckpt")] == ["step=1.ckpt"]


def test_recover_tells_a_late_rank_of_the_exception(tmp_path):
    def work(rank):
        def fault():
            if rank == 0:
                stay_away(plugin)
            prune_on(1)()

        error, _ = error_of(lambda: fit([plugin], fault))
        return type(error), plugin.recover().world_size

    plugin = TorchCollective(teardown_timeout=2)
    assert in_processes(work, 2) == [(PeerFailedError, 2), (Pruned, 2)]


def test_the_stores_host_waits_at_its_exit_for_a_late_rank_and_names_it(tmp_path):
    def work(rank):
        def fault():
            while rank and "the end of a run" not in log.read_text():
                time.sleep(0.05)
            prune()

        logging.getLogger("fabric_pg").addHandler(logging.FileHandler(log))
        with pytest.raises(Pruned):
            fit([plugin], fault)
        return plugin.status().failure

    plugin, log = TorchCollective(teardown_timeout=2, warn_after=1), tmp_path / "log"
    assert in_processes(work, 2) == [None, None]
    assert "rank 0 waits for rank 1" in log.read_text()
