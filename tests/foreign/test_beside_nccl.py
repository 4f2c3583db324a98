"""The check that runs beside NCCL's calls. Gloo stands in for NCCL, and the ranks are real."""

import pytest
import torch
import torch.distributed as dist
from fake_nccl import take_gloo_for_nccl
from harness import endings_of_processes, fake, stay_away
from models import new_fabric

from fabric_pg import CollectiveTimeoutError, MismatchError
from fabric_pg._c10d.backends import nccl_error


def launch(train, size=2, **arguments):
    def with_stand_in(fabric):
        take_gloo_for_nccl()
        fake(nccl_error, lambda backend: None)
        return train(fabric)

    return endings_of_processes(lambda _: new_fabric(size, **arguments).launch(with_stand_in), size)


@pytest.mark.sample("shm-300")
@pytest.mark.parametrize("number", [1, 300])
def test_a_call_that_differs_is_found_among_many(number, either_transport):
    def train(fabric):
        for step in range(1, number + 20):
            is_odd = (fabric.global_rank, step) == (1, number)
            dist.all_reduce(torch.ones(1, dtype=torch.int32 if is_odd else torch.float32))

    for ending in launch(train, 3):
        assert (type(ending.error), ending.error.ranks) == (MismatchError, (1,))
        assert f"collective {number} of the default group" in str(ending.error)


@pytest.mark.sample("auto")
@pytest.mark.parametrize("check", ["auto", True, False])
def test_calls_that_agree_leave_nothing_pending(check):
    def train(fabric):
        rank = fabric.global_rank
        if rank:
            dist.recv(torch.ones(2), 0)
        work = dist.all_reduce(total := torch.ones(1), async_op=True)
        if not rank:
            dist.send(torch.ones(2), 1)
        work.wait()
        dist.all_to_all_single(torch.ones(2 * rank), torch.ones(1), [rank] * 2, [0, 1])
        dist.gather_object(rank, None if rank else [None] * 2)
        fabric.collective._runtime.current.traffic.await_checks()
        return total.item(), fabric.collective.status().pending

    assert [ending.value for ending in launch(train, check=check)] == [(2, ())] * 2


def test_a_message_that_differs_is_found():
    def train(fabric):
        dist.recv(torch.ones(2, dtype=torch.int32), 0) if fabric.global_rank else dist.send(torch.ones(2), 1)
        stay_away(fabric.collective)

    assert [type(ending.error) for ending in launch(train)] == [MismatchError] * 2


@pytest.mark.sample("False")
@pytest.mark.parametrize("check", ["auto", False])
def test_an_asynchronous_call_has_its_timeout_though_nobody_waits(check):
    def train(fabric):
        group = fabric.collective.groups.create("all", [0, 1, 2], timeout=1).group
        if fabric.global_rank != 1:
            dist.all_reduce(torch.ones(1), group=group, async_op=True)
        stay_away(fabric.collective)

    for ending in launch(train, 3, check=check):
        assert (type(ending.error), ending.error.ranks) == (CollectiveTimeoutError, (1,))


def test_a_step_waits_only_for_the_calls_that_the_program_has_waited_for():
    def train(fabric):
        traffic = fabric.collective._runtime.current.traffic
        if fabric.global_rank:
            fabric.collective.barrier()
        work = dist.all_reduce(total := torch.ones(1), async_op=True)
        if not fabric.global_rank:
            traffic.await_checks()
            fabric.collective.barrier()
        return work.wait(), total.item()

    assert [ending.value for ending in launch(train)] == [(True, 2)] * 2
