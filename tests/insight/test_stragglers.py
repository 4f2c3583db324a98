"""`report()`, the warning and `status()`, on real ranks."""

import dataclasses
import pickle
import re
import sys
import time

import pytest
import torch
import torch.distributed as dist
from harness import error_of, in_processes, on_ranks
from insight import Module, launched, set_up, train_steps, warnings_of
from models import new_trainer
from torch.utils.data import DataLoader

from fabric_pg import MismatchError
from fabric_pg._control.journal import Journal
from fabric_pg._insight import stragglers
from fabric_pg._transports.protocol import Call

# A tenth of it makes a straggler, so that must be far above the 15 ms that a busy machine adds to a rank's steps.
LATE = 0.5
STEPS = 12


def report_of(before, size=3, **arguments):
    def train(fabric):
        train_steps(fabric, *set_up(fabric), STEPS, lambda step: before(fabric, step))
        return fabric.collective.report()

    first, *others = in_processes(launched(train, size, **arguments), size)
    assert others == [first] * (size - 1)
    return first


def test_the_report_names_the_rank_the_line_and_what_it_does(either_transport):
    report = report_of(lambda fabric, _: time.sleep(LATE * (fabric.global_rank == 1)))
    assert report.stragglers == (1,)
    assert re.search(r"Rank 1 .* computing, .* DDP's gradient all-reduce at insight.py:\d+", report.verdicts[0])
    assert re.search(r"insight.py:\d+ +DDP's gradient all-reduce +world +ranks 0, 2 +rank 1 ", str(report))
    assert min(report.waited[0], report.waited_for[1]) > 0.7 * LATE * STEPS > 2 * report.waited_for[0]
    assert pickle.loads(pickle.dumps(report)) == report
    assert isinstance(error_of(lambda: setattr(report, "stragglers", ()))[0], dataclasses.FrozenInstanceError)


def slowly(items):
    for item in items:
        time.sleep(LATE * (dist.get_rank() == 1))
        yield item


@pytest.mark.sample("loader")
@pytest.mark.parametrize("source", ["loader", "generator"])
def test_a_trainer_tells_loading_from_computing(source):
    def work(rank):
        data = torch.rand(2 * STEPS, 4)
        loader = DataLoader(data, collate_fn=lambda batch: torch.stack(list(slowly(batch))))
        (trainer := new_trainer()).fit(Module(), loader if source == "loader" else slowly(data[:STEPS, None]))
        return trainer.collective.report()

    report = in_processes(work, 2)[0]
    assert (report.stragglers, "loading data" in report.verdicts[0]) == ((1,), True)
    assert report.loading[1] > 0.7 * LATE * STEPS > 2 * report.loading[0]


@pytest.mark.slow
def test_ranks_that_take_turns_are_no_stragglers():
    assert report_of(lambda fabric, step: time.sleep(LATE * (fabric.global_rank == step % 3))).stragglers == ()


class SlowToSave:
    def __reduce__(self):
        time.sleep(LATE)
        return int, ()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["fabric", "torch"])
def test_rank_0_is_no_straggler_for_saving(how, tmp_path):
    def save(fabric, step):
        if how == "fabric":
            fabric.save(tmp_path / "last.ckpt", {"state": SlowToSave()})
        elif fabric.global_rank == 0:
            torch.save(SlowToSave(), tmp_path / "last.ckpt")
        time.sleep(LATE)

    report = report_of(save)
    assert (report.stragglers, report.saving[0] >= LATE * STEPS) == ((), True)


@pytest.mark.slow
def test_only_the_end_of_a_chain_across_a_mesh_is_named():
    def before(fabric, step):
        time.sleep(LATE * (fabric.global_rank == 3))
        fabric.collective["tp"].barrier()

    assert report_of(before, 4, mesh={"dp": 2, "tp": 2}, data_parallel="dp").stragglers == (3,)


@pytest.mark.sample("own")
@pytest.mark.parametrize("kind", ["own", "torch"])
def test_a_program_without_steps_has_stragglers_too(kind, either_transport):
    def work(collective):
        tensor = torch.ones(1)
        for _ in range(STEPS):
            time.sleep(LATE * (collective.rank == 0))
            collective.all_reduce(tensor) if kind == "own" else dist.all_reduce(tensor)
        return collective.report(), sys._getframe().f_lineno - 1

    report, line = on_ranks(work, 2)[1]
    assert (report.stragglers, report.verdicts[0].endswith(f"at test_stragglers.py:{line}.")) == ((0,), True)


@pytest.mark.slow
def test_a_straggler_gets_one_warning_once_it_has_cost_enough(monkeypatch):
    def train(fabric):
        train_steps(fabric, *set_up(fabric), 20, lambda _: time.sleep(LATE * (fabric.global_rank == 1)))

    assert warnings_of(launched(train), 2) == []
    monkeypatch.setattr(stragglers, "WARN_SECONDS", 1.0)
    monkeypatch.setattr(stragglers, "TICKS_PER_LOOK", 4)
    (warning,) = warnings_of(launched(train), 2)
    assert re.match(r"rank 1 \(host .*\) is a straggler: while it is computing.* at insight.py:\d+\. That has", warning)


def test_a_report_on_one_rank_alone_is_a_mismatch_and_one_rank_has_no_straggler():
    def work(collective):
        return type(error_of(collective.report if collective.rank else collective.barrier)[0])

    assert on_ranks(work, 2) == [MismatchError] * 2
    assert on_ranks(lambda collective: collective.report(), 1)[0].stragglers == ()


def test_the_status_has_torchs_calls_apart_from_its_own():
    def work(collective):
        collective.barrier()
        for _ in range(3):
            time.sleep(LATE * collective.rank)
            dist.all_reduce(torch.ones(5))
        return collective.status()

    status = on_ranks(work, 2)[0]
    (world,) = status.traffic
    assert (status.calls, status.bytes, world.name, world.calls, world.bytes) == (1, 0, "world", 3, 60)
    assert world.waited > 2 * LATE
    assert "torch's world: 2 ranks on gloo and shm, 3 calls, 60 bytes" in str(status)


def test_the_journal_stays_the_same_size_and_keeps_the_longest_waits():
    def size_after(calls):
        journal = Journal()
        journal.add_gpu_wait(0, 100, "key", "world", Call("barrier", source="slow.py:1"))
        for number in range(calls):
            journal.end_wait(journal.begin_wait(), "key", "world", Call("barrier", source=f"train.py:{number}"))
            journal.end_step(number)
        assert journal.timings()["sites"][0]["source"] == "slow.py:1"
        return len(pickle.dumps(vars(journal)))

    assert size_after(20_000) < 1.3 * size_after(2_000)
