"""After a fault, a Fabric program that commits ends with the weights of a run in which nothing has happened."""

import functools
import time
from collections import Counter

import pytest
import torch
from elastic import DISMISSED, KILLED, Diary, Faults, assert_same, finishers, samples, until_whole, with_fabric
from harness import needs_fsdp
from lightning.fabric.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, WeightedRandomSampler


def global_batches(diary):
    """By step, the samples of its last execution."""
    lines = diary.read()
    last = {step: generation for step, generation, _, _ in sorted(lines)}
    return {step: sorted(one for line in lines if line[:2] == (step, last[step]) for one in line[3]) for step in last}


@pytest.mark.sample("0")
@pytest.mark.parametrize("victim", [0, 2])
def test_a_spare_gives_the_same_weights_bit_for_bit(victim, tmp_path):
    net, diary = {"dropout": 0.3, "norm": True}, Diary(tmp_path / "diary")
    expected = with_fabric(3, **net)[0]
    results = with_fabric(4, plugin={"spares": 1}, faults=Faults((9, [victim], "kill")), diary=diary, **net)
    assert_same(results, expected, 3, is_exact=True)
    assert [results[victim], results[3].rank] == [KILLED, victim]
    assert set(Counter((step, rank) for step, _, rank, _ in diary.read()).values()) == {1}


@pytest.mark.sample("0")
@pytest.mark.parametrize("workers", [0, 2])
def test_fewer_ranks_get_the_same_global_batches_and_weights(workers, tmp_path):
    def loader():
        return DataLoader(samples(), batch_size=2, shuffle=True, num_workers=workers, persistent_workers=workers > 0)

    calm, struck = Diary(tmp_path / "calm"), Diary(tmp_path / "struck")
    expected = with_fabric(4, loader=loader, diary=calm, steps=16)[0]
    faults = Faults((3, [1], "kill"), (12, [0], "kill"))
    assert_same(with_fabric(4, loader=loader, diary=struck, faults=faults, steps=16), expected, 2, is_exact=False)
    assert global_batches(struck) == global_batches(calm)


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(samples(12), batch_size=2, shuffle=True)


LOADERS = {
    "weighted": lambda: DataLoader(samples(), batch_size=2, sampler=WeightedRandomSampler(range(1, 47), 12)),
    "persistent": lambda: DataLoader(samples(12), batch_size=2, shuffle=True, num_workers=1, persistent_workers=True),
    "dropping": lambda: DataLoader(samples(14), batch_size=2, shuffle=True, drop_last=True),
    "torchdata": stateful,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_goes_on_in_the_middle_and_at_the_end_of_an_epoch(kind, tmp_path):
    calm, struck = Diary(tmp_path / "calm"), Diary(tmp_path / "struck")
    expected = with_fabric(2, loader=LOADERS[kind], diary=calm, dropout=0.3)[0]
    faults = Faults((2, [0], "raise"), (6, [1], "kill"), (10, [1], "raise"))
    results = with_fabric(3, plugin={"spares": 1}, loader=LOADERS[kind], diary=struck, faults=faults, dropout=0.3)
    assert global_batches(struck) == global_batches(calm)
    assert_same(results, expected, 2, is_exact=True)


def zero(fabric, net):
    return fabric.setup(net, ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam))


def one_after_the_other(fabric, net):
    model = fabric.setup_module(net)
    return model, fabric.setup_optimizers(torch.optim.Adam(model.parameters()))


def shard(net, mesh):
    if mesh["tensor_parallel"].size() > 1:
        parallelize_module(net, mesh["tensor_parallel"], {"0": ColwiseParallel(), "4": RowwiseParallel()})
    return fully_shard(net, mesh=mesh["data_parallel"])


class FSDPOnCPU(FSDPStrategy):
    def setup_module(self, module):
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(module, device_id=torch.device("cpu"), **self._fsdp_kwargs)


def model_parallel(rows, width):
    return functools.partial(ModelParallelStrategy, shard, rows, width)


SHARDED = {
    "zero": {"make": zero},
    "fsdp2": {"make": one_after_the_other, "strategy": model_parallel(4, 1)},
    "fsdp1": {"make": one_after_the_other, "strategy": FSDPOnCPU},
    "fsdp1-flat": {"make": one_after_the_other, "strategy": functools.partial(FSDPOnCPU, use_orig_params=False)},
}


@needs_fsdp
@pytest.mark.slow
@pytest.mark.parametrize("kind", SHARDED)
def test_shards_come_from_the_partner_and_are_cut_anew(kind):
    expected = with_fabric(4, **SHARDED[kind])[0]
    results = with_fabric(5, plugin={"spares": 1}, faults=Faults((4, [3], "kill")), **SHARDED[kind])
    assert_same(results, expected, 4, is_exact=True)
    faults = Faults((4, [1], "kill"), (8, [2], "kill"))
    assert_same(with_fabric(4, faults=faults, **SHARDED[kind]), expected, 2, is_exact=False)


@needs_fsdp
@pytest.mark.slow
def test_a_tensor_parallel_job_drops_a_row_and_its_leftover_rank_is_a_spare():
    program = {"make": one_after_the_other, "strategy": model_parallel(2, 2)}
    expected = with_fabric(4, **program)[0]
    results = with_fabric(4, faults=Faults((4, [1], "kill")), **program)
    assert results[:2] == [DISMISSED, KILLED]
    assert_same(results, expected, 2, is_exact=False)
    results = with_fabric(4, faults=Faults((4, [1], "kill"), (8, [1], "kill")), **program)
    assert [results[0].rank, results[1], results[2].rank, results[3]] == [1, KILLED, 0, KILLED]
    assert_same(results, expected, 2, is_exact=False)


@pytest.mark.sample("0")
@pytest.mark.parametrize("victim", [0, 2])
def test_a_process_that_is_started_again_joins_and_the_job_grows_at_a_commit(victim):
    expected = with_fabric(3)[0]
    faults = Faults((3, [victim], "kill"))
    # Growing is no restart.
    results = with_fabric(3, faults=faults, replaces=1, pause=until_whole(3, from_step=6), max_restarts=1)
    assert_same(results, expected, 3, is_exact=False)
    assert finishers(results)[-1].rank == victim


@pytest.mark.slow
def test_each_replacement_becomes_the_next_spare():
    def until_there_is_a_spare(collective, step, commit):
        while not collective.any(bool(collective._runtime.reception.waiting)) and step < 10:
            time.sleep(0.05)

    expected = with_fabric(2, dropout=0.3)[0]
    faults = Faults((3, [0], "kill"), (6, [0], "kill"), (9, [1], "kill"))
    results = with_fabric(3, plugin={"spares": 1}, faults=faults, replaces=2, pause=until_there_is_a_spare, dropout=0.3)
    assert results[:3] == [KILLED] * 3
    assert_same(results, expected, 2, is_exact=True)


@pytest.mark.slow
def test_it_is_bit_for_bit_also_where_the_sum_depends_on_ddps_buckets(monkeypatch):
    monkeypatch.setenv("GLOO_DEVICE_TRANSPORT", "TCP")
    program = {"width": 200_000, "steps": 6}
    expected = with_fabric(3, **program)[0]
    results = with_fabric(4, plugin={"spares": 1}, faults=Faults((3, [1], "kill")), **program)
    assert_same(results, expected, 3, is_exact=True)
