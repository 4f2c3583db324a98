"""A rank connects only to those that it talks to, and a group that is only used through us needs no more."""

import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from harness import Resources, die, endings_of, error_of, event, on_ranks

from fabric_pg import PeerFailedError
from fabric_pg._c10d.stores import tcp_client_of


@pytest.mark.both_transports
def test_further_groups_take_no_socket_and_no_thread(either_transport):
    def work(collective):
        def use(names):
            for name in names:
                group = collective.groups.create(str(name), range(3))
                group.all_reduce(torch.ones(100))
                group.sendrecv(torch.ones(100_000), (group.rank + 1) % 3, torch.ones(100_000), (group.rank - 1) % 3)
            now = Resources.now()
            # The threads that wait in Gloo come and go.
            own = len(now.native_threads) - threading.active_count()
            return own, sum(target.startswith("socket:") for _, target in now.sockets), threading.active_count() < 9

        return use([0]), use(range(1, 30))

    for first, later in on_ranks(work, 3):
        assert first == later


def test_small_calls_connect_a_tree_and_large_ones_a_mesh():
    def work(collective):
        def peers():
            collective.barrier()
            links = psutil.Process().net_connections("tcp")
            count = sum(store.port not in (link.laddr.port, link.raddr.port) for link in links if link.raddr)
            collective.barrier()
            return count

        store = tcp_client_of(collective._runtime.current.spec.store)
        start = peers()
        group = collective.groups.create("reversed", range(4, -1, -1))
        group.mean(1.0)
        after_small = peers()
        group.all_reduce(torch.ones(100_000))
        return after_small - start, peers() - after_small

    # The first tree has already connected rank 0 to all.
    assert on_ranks(work, 5, transport="tcp") == [(0, 4), (1, 4), (1, 4), (1, 4), (3, 4)]


def test_one_member_gets_the_process_group_while_the_others_are_busy(either_transport):
    def work(collective):
        if collective.rank == 1:
            size = collective["all"].group.size()
            has_it.set()
            assert size == 3
        assert has_it.wait(30)
        dist.all_reduce(total := torch.ones(1), group=collective["all"].group)
        return total.item()

    has_it = event()
    assert on_ranks(work, 3, groups={"all": [0, 1, 2]}) == [3] * 3


@pytest.mark.parametrize("way", ["destroys the group", "tears down"])
def test_the_members_that_stay_get_a_process_group_after_another_has_gone(way):
    def work(collective):
        group = collective["all"]
        if collective.rank == 1:
            (group if way == "destroys the group" else collective).teardown()
            has_gone.set()
            return None
        assert has_gone.wait(30)
        ball = torch.tensor(collective.rank)
        dist.send(ball, 0, group=group.group) if collective.rank else dist.recv(ball, 2, group=group.group)
        collective["pair"].barrier()
        return dist.get_process_group_ranks(group.group), ball.item()

    has_gone = event()
    results = on_ranks(work, 3, groups={"all": [0, 1, 2], "pair": [0, 2]})
    assert results == [([0, 1, 2], 2), None, ([0, 1, 2], 2)]


def test_a_death_ends_the_wait_for_the_process_group():
    def work(collective):
        collective.barrier()
        if collective.rank:
            die()
        time.sleep(0.05)
        return error_of(lambda: collective["node"].group)[0]

    error = endings_of(work, 2)[0].value
    assert (type(error), error.ranks) == (PeerFailedError, (1,))
