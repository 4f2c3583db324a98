"""The check that runs beside NCCL's calls."""

import time

import pytest
import torch
import torch.distributed as dist
from gpus import gpu_fabric
from harness import endings_of_processes, stay_away

from fabric_pg import CollectiveTimeoutError, MismatchError

pytestmark = pytest.mark.nccl


def launch(train, size=2, **arguments):
    return endings_of_processes(lambda _: gpu_fabric(size, **arguments).launch(train), size)


def ones(length, dtype=None):
    return torch.ones(length, dtype=dtype, device="cuda")


@pytest.mark.parametrize("number", [1, 300])
def test_a_call_that_differs_is_found_among_many(number, either_transport):
    def train(fabric):
        for step in range(1, number + 20):
            is_odd = (fabric.global_rank, step) == (1, number)
            dist.all_reduce(ones(1, torch.int32 if is_odd else torch.float32))

    for ending in launch(train, 3):
        assert (type(ending.error), ending.error.ranks) == (MismatchError, (1,))
        assert f"collective {number} of the default group" in str(ending.error)


@pytest.mark.parametrize("check", ["auto", True, False])
def test_calls_that_agree_leave_nothing_pending(check):
    def train(fabric):
        rank = fabric.global_rank
        dist.recv(ones(2), 0) if rank else dist.send(ones(2), 1)
        dist.all_reduce(total := ones(1), async_op=True).wait()
        dist.all_to_all_single(ones(2 * rank), ones(1), [rank] * 2, [0, 1])
        dist.gather_object(rank, None if rank else [None] * 2)
        fabric.collective._runtime.fence.wait()
        torch.cuda.synchronize()
        fabric.collective._runtime.current.traffic.await_checks()
        return total.item(), fabric.collective.status().pending

    assert [ending.value for ending in launch(train, check=check)] == [(2, ())] * 2


def test_a_message_that_differs_is_found():
    def train(fabric):
        dist.recv(ones(2, torch.int32), 0) if fabric.global_rank else dist.send(ones(2), 1)
        stay_away(fabric.collective)

    assert [type(ending.error) for ending in launch(train)] == [MismatchError] * 2


@pytest.mark.parametrize("check", ["auto", False])
def test_an_asynchronous_call_has_its_timeout_though_nobody_waits(check):
    def train(fabric):
        group = fabric.collective.groups.create("all", [0, 1, 2], timeout=4).group
        dist.all_reduce(ones(1), group=group, async_op=True).wait()
        if fabric.global_rank != 1:
            dist.all_reduce(ones(1), group=group, async_op=True)
        stay_away(fabric.collective)

    for ending in launch(train, 3, check=check):
        assert (type(ending.error), ending.error.ranks) == (CollectiveTimeoutError, (1,))


def test_a_fence_waits_only_for_the_calls_that_the_program_has_waited_for():
    def train(fabric):
        dist.all_reduce(total := ones(1))
        if fabric.global_rank:
            fabric.collective.barrier()
        work = dist.all_reduce(total, async_op=True)
        if not fabric.global_rank:
            fabric.collective._runtime.fence.wait()
            fabric.collective.barrier()
        work.wait()
        return total.item()

    assert [ending.value for ending in launch(train)] == [4, 4]


def test_a_rank_outside_a_new_group_may_wait_for_longer_than_the_heartbeat_timeout():
    """torch's own wait for the others holds the GIL."""

    def train(fabric):
        time.sleep(5 * fabric.global_rank)
        dist.new_group([1])
        return fabric.all_reduce(ones(1), reduce_op="sum").item()

    assert [ending.value for ending in launch(train, heartbeat_timeout=3)] == [2, 2]


def test_a_gloo_group_of_some_ranks_needs_no_other_rank():
    def train(fabric):
        if fabric.global_rank < 2:
            dist.barrier(dist.new_group([0, 1], backend="gloo", use_local_synchronization=True))
        return fabric.all_reduce(ones(1), reduce_op="sum").item()

    assert [ending.value for ending in launch(train, 3)] == [3] * 3


def test_a_batch_of_messages_compiles_as_without_the_plugin():
    def train(fabric):
        def swap(x, out, peer=1 - fabric.global_rank):
            for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, out, peer)]):
                work.wait()
            return out + 1

        # An older torch breaks the graph at a batch.
        if is_whole := hasattr(torch._dynamo.config, "enable_p2p_compilation"):
            torch._dynamo.config.enable_p2p_compilation = True
        return torch.compile(swap, backend="eager", fullgraph=is_whole)(fabric.global_rank * ones(1), ones(1)).item()

    assert [ending.value for ending in launch(train)] == [2, 1]
