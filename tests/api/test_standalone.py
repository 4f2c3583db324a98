"""`setup`, `create_group` and `teardown`, without Lightning's launcher."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import FOREVER, Resources, endings_of, error_of, free_port, in_processes, on_ranks, stay_away
from lightning.fabric.plugins.collectives import TorchCollective as LightningsCollective

from fabric_pg import (
    AbortedError,
    CollectiveTimeoutError,
    GlooCollective,
    MismatchError,
    PeerFailedError,
    TorchCollective,
)


def forget_launcher():
    for name in ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"):
        del os.environ[name]


def program_for_lightnings_class(kind, rank, port):
    world = kind().setup(main_address="127.0.0.1", main_port=str(port), rank=rank, world_size=3, backend="gloo")
    world.create_group()
    left, right = kind().create_group(ranks=[1, 0]), kind().create_group(ranks=[1, 2], timeout=timedelta(minutes=1))
    mine = torch.tensor([rank + 1.0])
    results = [
        (world.rank, world.world_size, left.rank, right.rank, world.is_initialized(), world.is_available()),
        world.all_reduce(mine.clone(), op="max"),
        world.broadcast(mine.clone(), src=2),
        world.all_gather([torch.zeros(1) for _ in range(3)], mine),
        world.gather(mine, [torch.zeros(1) for _ in range(3)] if rank == 0 else [], dst=0),
        world.scatter(torch.zeros(1), [mine, mine * 2, mine * 3] if rank == 1 else [], src=1),
        world.all_gather_object([None] * 3, {"rank": rank}),
        world.broadcast_object_list([rank], src=1, device=torch.device("cpu")),
        left.all_reduce(mine.clone()) if rank < 2 else left.group == dist.GroupMember.NON_GROUP_MEMBER,
        right.all_reduce(mine.clone(), op=dist.ReduceOp.PRODUCT) if rank > 0 else None,
        right.barrier(),
    ]
    with pytest.raises(RuntimeError, match="already owns a group"):
        world.create_group()
    dist.barrier()
    for collective in (left, right, world):
        collective.teardown()
    return str(results), dist.is_initialized()


def test_a_program_for_lightnings_class_runs_after_changing_the_import():
    def results_with(kind):
        port = free_port()
        return in_processes(lambda rank: (forget_launcher(), program_for_lightnings_class(kind, rank, port)), 3)

    assert results_with(TorchCollective) == results_with(LightningsCollective)


def test_like_lightnings_class_it_works_on_an_existing_default_group_without_setup():
    def work(rank):
        dist.init_process_group("gloo")
        collective = TorchCollective()
        assert rank or (collective.rank, collective.world_size, collective.group) == (0, 2, dist.group.WORLD)
        return collective.all_reduce(torch.ones(1)).item()

    assert in_processes(work, 2) == [2, 2]


@pytest.mark.parametrize("way", ["environment", "address", "tcp", "file"])
def test_every_way_to_find_the_store_leaves_nothing(way, tmp_path):
    port = free_port()

    def work(rank):
        arguments = {
            "environment": {},
            "address": {"main_address": "127.0.0.1", "main_port": port, "rank": rank, "world_size": 2},
            "tcp": {"init_method": f"tcp://127.0.0.1:{port}?rank={rank}&world_size=2"},
            "file": {"init_method": f"file://{tmp_path}/store", "rank": rank, "world_size": 2},
        }[way]
        if arguments:
            forget_launcher()
        before = Resources.now()
        with GlooCollective(transport="tcp").setup(**arguments) as collective:
            result = collective.all_reduce(torch.ones(1)).item(), collective["node"].transport, dist.is_initialized()
        before.assert_restored()
        return *result, dist.is_initialized()

    assert in_processes(work, 2) == [(2, "tcp", True, False)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("shared_store", [True, False], ids=["one-store", "one-port"])
def test_twenty_cycles_with_a_late_rank(shared_store):
    def work(rank):
        arguments, collective, totals = {}, TorchCollective(groups={"pair": [0, 1]}), []
        if shared_store:
            store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, is_master=rank == 0)
            arguments = {"store": store, "rank": rank, "world_size": 2}
        for cycle in range(20):
            time.sleep(0.3 * rank * (cycle % 2))
            collective.setup(**arguments)
            totals.append(collective["pair"].all_reduce(torch.tensor(cycle)).item())
            collective.teardown().teardown()
        return totals

    assert in_processes(work, 2) == [list(range(0, 40, 2))] * 2


def test_ranks_compare_their_settings():
    def work(rank):
        return error_of(TorchCollective(mesh={"a": 3} if rank != 1 else {"b": 3}).setup)[0], dist.is_initialized()

    for error, is_initialized in in_processes(work, 3):
        assert (type(error), error.ranks, is_initialized) == (MismatchError, (1,), False)
        assert "mesh={'b': 3}" in str(error)


@pytest.mark.sample("0")
@pytest.mark.parametrize("absent", [0, 1])
def test_setup_names_the_rank_that_never_comes(absent):
    def work(rank):
        return rank != absent and error_of(TorchCollective(timeout=1).setup)[0]

    error = in_processes(work, 2)[1 - absent]
    assert (type(error), error.ranks) == (CollectiveTimeoutError, (absent,))


def test_the_stores_host_stays_for_slower_ranks():
    def work(collective):
        if collective.rank == 0:
            return None
        time.sleep(3)
        return collective.groups.create("late", [1, 2]).all_reduce(torch.ones(1)).item()

    assert on_ranks(work, 3, teardown_timeout=1, heartbeat_timeout=2) == [None, 2, 2]


@pytest.mark.parametrize("root", [0, 1])
def test_closing_straight_after_a_large_call_cuts_nobody_off(root):
    def work(collective):
        sums = []
        for _ in range(5):
            group = collective.groups.create("all", [0, 1, 2])
            sums.append(group.broadcast(torch.full((2_000_000,), collective.rank == root), root).sum().item())
            group.teardown()
        return [*sums, collective.broadcast(torch.full((2_000_000,), collective.rank == root), root).sum().item()]

    assert on_ranks(work, 3) == [[2_000_000] * 6] * 3


def test_teardown_lets_a_pending_call_finish():
    def work(collective):
        time.sleep(collective.rank)
        pending = collective.all_reduce(torch.ones(1), async_op=True)
        collective.teardown()
        return pending.wait().item()

    assert on_ranks(work, 2) == [2, 2]


def test_teardown_aborts_a_pending_call_whose_peer_sleeps():
    def work(collective):
        if collective.rank:
            stay_away(collective)
            return error_of(collective.barrier)[0]
        pending = collective.all_reduce(torch.ones(1), async_op=True)
        collective.teardown()
        return error_of(pending.wait)[0]

    for error in on_ranks(work, 2, teardown_timeout=2):
        assert (type(error), error.ranks) == (AbortedError, (0,))
        assert "all_reduce(float32[1], sum) of group 'world' unfinished" in str(error)


def test_teardown_in_finally_passes_the_exception_on():
    def work(collective):
        if collective.rank == 0:
            return error_of(collective.barrier)[0]
        try:
            raise KeyError("no such batch")
        finally:
            collective.teardown()

    error = endings_of(work, 2)[0].value
    assert (type(error), error.ranks) == (PeerFailedError, (1,))
    assert "KeyError: 'no such batch'" in str(error)


def test_teardown_on_a_borrowed_default_group_is_no_barrier():
    def work(rank):
        dist.init_process_group("gloo")
        collective = TorchCollective().setup()
        if rank == 0:
            collective.teardown()
        dist.barrier()
        return collective.teardown() is collective

    assert in_processes(work, 2) == [True, True]


def test_a_host_that_has_finished_frees_peers_that_wait_for_it_in_torch():
    def work(rank):
        dist.init_process_group("gloo")
        TorchCollective().setup()
        if rank:
            error, seconds = error_of(dist.barrier)
            return type(error), seconds < FOREVER
        return None

    assert in_processes(work, 2) == [None, (RuntimeError, True)]


def test_a_timeout_may_be_endless():
    def work(rank):
        with TorchCollective(timeout=float("inf"), teardown_timeout=timedelta.max) as collective:
            time.sleep(0.2 * rank)
            (collective.recv if rank else collective.send)(torch.ones(1), 1 - rank)
            return collective.all_reduce(torch.ones(5000))[0].item()

    assert in_processes(work, 2) == [2, 2]


def test_the_class_methods_pass_to_torch():
    def work(rank):
        TorchCollective.init_group(backend="gloo")
        group, highest = TorchCollective.new_group(ranks=[0, 1]), torch.tensor(rank)
        dist.all_reduce(highest, TorchCollective._convert_to_native_op("Max"), group)
        dist.barrier()
        for doomed in (group, group, dist.GroupMember.NON_GROUP_MEMBER, dist.group.WORLD):
            assert TorchCollective.is_initialized()
            TorchCollective.destroy_group(doomed)
        return highest.item(), TorchCollective.is_initialized()

    assert in_processes(work, 2) == [(1, False)] * 2
