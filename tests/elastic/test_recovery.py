"""`recover()`, with real faults."""

import ctypes
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from harness import (
    Resources,
    die,
    endings_of,
    error_of,
    event,
    freeze,
    in_processes,
    is_taken,
    on_ranks,
    soon,
    stay_away,
)

from fabric_pg import AbortedError, CollectiveError, GroupClosedError, PeerFailedError, TorchCollective
from fabric_pg._c10d.stores import tcp_client_of
from fabric_pg._elastic import election
from fabric_pg._elastic.standby_store import connect_to_store
from fabric_pg._network.ports import Address
from fabric_pg._runtime.generation import Generation
from fabric_pg._runtime.group_table import GroupTable
from fabric_pg._runtime.process_groups import ProcessGroups
from fabric_pg._runtime.recovery import _Procedure
from fabric_pg._runtime.rendezvous import Rendezvous

KILLED = "ended with exit code -9"


def after_fault(collective, victims, fault=die, recover=None, **arguments):
    """Strike the victims, and recover on the others."""
    collective.barrier()
    try:
        if collective.rank in victims:
            fault()
        while True:
            collective.all_reduce(torch.ones(100_000))
    except (CollectiveError, ZeroDivisionError):
        return (recover or collective.recover)(**arguments)


def values_of(endings):
    return [
        ending.value if ending.error is None else KILLED if KILLED in str(ending.error) else ending
        for ending in endings
    ]


@pytest.mark.parametrize("threads", [False, True])
def test_after_an_exception_all_go_on(threads, either_transport):
    def work(collective):
        found = []
        for victim in (1, 0):
            recovery = after_fault(collective, [victim], lambda: 1 / 0)
            assert (recovery.lost, recovery.rank, recovery.world_size) == ((), collective.rank, 3)
            assert (recovery.cause.ranks, "ZeroDivisionError" in str(recovery.cause)) == ((victim,), True)
            found.append((recovery.generation, collective.sum(1), collective.transport))
        return found

    assert on_ranks(work, 3, threads=threads) == [[(1, 3, either_transport), (2, 3, either_transport)]] * 3


@pytest.mark.parametrize("victims", [[2], [0], [0, 1], [0, 1, 2]], ids=str)
def test_the_survivors_are_renumbered_in_order(victims, either_transport):
    def work(collective):
        former, recovery = collective.rank, after_fault(collective, victims)
        dist.all_reduce(count := torch.ones(()))
        return recovery.lost, dist.get_rank(), collective.collect(former), count.item()

    survivors = [rank for rank in range(4) if rank not in victims]
    assert values_of(endings_of(work, 4)) == [
        KILLED if rank in victims else (tuple(victims), survivors.index(rank), survivors, len(survivors))
        for rank in range(4)
    ]


def test_handles_groups_and_metrics_follow():
    def work(collective):
        former, groups = collective.rank, collective.groups
        handles = [collective["dp"], collective["listed"], collective["gone"], groups.create("made", [3, 1, 0])]
        handles += [groups.split("parity", former % 2), groups.adopt("adopted", dist.new_group([0, 1, 2, 3]))]
        handles.append(pickle.loads(pickle.dumps(handles[3])))
        (metric := collective["dp"].bind_metric(torchmetrics.SumMetric())).update(10**former)
        after_fault(collective, [1])
        return [group.is_member and group.collect(former) for group in handles], metric.compute().item()

    endings = values_of(endings_of(work, 4, mesh={"dp": -1}, groups={"listed": [2, 1, 0], "gone": [1]}))
    everyone = [0, 2, 3]
    assert endings == [
        ([everyone, [2, 0], False, [3, 0], [0, 2], everyone, [3, 0]], 1101),
        KILLED,
        ([everyone, [2, 0], False, False, [0, 2], everyone, False], 1101),
        ([everyone, False, False, [3, 0], [3], everyone, [3, 0]], 1101),
    ]


def test_a_group_that_only_some_members_still_had_stays_closed():
    def work(collective):
        group = collective.groups.create("pair", [0, 1])
        if collective.rank:
            group.teardown()
        after_fault(collective, [0], collective.abort)
        return type(error_of(group.barrier)[0]), collective.groups.create("pair", [0, 1]).sum(1)

    assert on_ranks(work, 2) == [(GroupClosedError, 2)] * 2


def test_nothing_of_the_old_generation_reaches_the_new(either_transport):
    def work(collective):
        collective.barrier()
        if collective.rank == 0:
            old = [
                collective.send(torch.ones(1), 1, async_op=True),
                collective.all_reduce(torch.ones(1), async_op=True),
            ]
            soon(collective.abort).join()
        stay_away(collective)
        collective.recover()
        if collective.rank == 0:
            assert [type(error_of(work.wait)[0]) for work in old] == [AbortedError] * 2
            collective.send(torch.full([1], 7.0), 1)
        message = collective.recv(torch.zeros(1), 0) if collective.rank else torch.full([1], 7.0)
        return collective.all_reduce(message).item()

    assert on_ranks(work, 2) == [14, 14]


@pytest.mark.parametrize(
    ("arguments", "min_ranks", "kind", "words"),
    [({"mesh": {"dp": 2, "tp": 2}}, 1, ValueError, "does not fit the world"), ({}, 4, PeerFailedError, "3 are left")],
    ids=["mesh", "min_ranks"],
)
def test_all_are_told_why_the_job_cannot_go_on(arguments, min_ranks, kind, words):
    def work(collective):
        error, _ = error_of(lambda: after_fault(collective, [3], min_ranks=min_ranks))
        assert words in str(error)
        assert "without rank 3 (host" in str(error)
        return type(error), error_of(collective.barrier)[0].ranks

    assert values_of(endings_of(work, 4, **arguments)) == [(kind, (3,))] * 3 + [KILLED]


@pytest.mark.sample("decided-0", "groups-2")
@pytest.mark.parametrize("second", [0, 2])
@pytest.mark.parametrize("moment", ["arriving", "deciding", "decided", "default group", "groups"])
def test_a_rank_may_die_during_the_recovery(moment, second):
    def before(owner, name):
        setattr(owner, name, lambda *_, **__: die())

    def work(collective):
        former = collective.rank
        if former == second:
            steps = {
                "arriving": (election.Election, "hold"),
                "deciding": (Rendezvous, "meet") if former else (election.Election, "_error_for"),
                "decided": (Generation, "advance"),
                "default group": (ProcessGroups, "_create_default"),
                "groups": (GroupTable, "open"),
            }
            before(*steps[moment])
            if moment == "deciding":
                soon(die, 1)
        if former == 4 and moment == "deciding":
            collective.barrier()
            stay_away(collective)
            time.sleep(2)
            return collective.recover().lost, collective.collect(former)
        return after_fault(collective, [1]).lost, collective.collect(former)

    survivors = [rank for rank in range(5) if rank not in (1, second)]
    expected = [(tuple(sorted({1, second})), survivors) if rank in survivors else KILLED for rank in range(5)]
    assert values_of(endings_of(work, 5)) == expected


@pytest.mark.sample("meanwhile-2")
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("wakes", ["meanwhile", "after the end"])
def test_a_frozen_rank_finds_itself_left_out(victim, wakes):
    pids, has_given_up = multiprocessing.get_context("fork").Array("i", 3), event()

    def work(collective):
        former = collective.rank
        pids[former] = os.getpid()
        if former == victim:
            error, _ = error_of(lambda: after_fault(collective, [victim], freeze, timeout=3))
            has_given_up.set()
            return type(error), "has continued without" in str(error), "no majority" in str(error)
        recovery = after_fault(collective, [victim])
        if recovery.rank == 0 and wakes == "meanwhile":
            os.kill(pids[victim], signal.SIGCONT)
            assert has_given_up.wait(30)
        elif recovery.rank == 0 and os.fork() == 0:
            os.closerange(3, 4096)
            time.sleep(3)
            os.kill(pids[victim], signal.SIGCONT)
            os._exit(0)
        return recovery.lost, collective.sum(1)

    left_out = (PeerFailedError, wakes == "meanwhile", wakes != "meanwhile")
    expected = [left_out if rank == victim else ((victim,), 2) for rank in range(3)]
    assert values_of(endings_of(work, 3, heartbeat_timeout=2)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("is_one_still_recovering", [False, True])
def test_a_leader_that_stayed_for_a_lost_rank_is_waited_for_in_the_next_recovery(is_one_still_recovering):
    has_recovered, is_over, open_on = multiprocessing.get_context("fork").Barrier(3), event(), _Procedure._open_on

    def slow_step(state):
        # By then its old standby store is closed, and it has yet to open a new one.
        time.sleep(2 * ((state.rank, state.generation) == (0, 1)))

    def work(collective):
        collective.barrier()
        collective.abort() if collective.rank == 0 else stay_away(collective)
        if collective.rank == 3:
            return is_over.wait(60)

        def fail_again():
            has_recovered.wait(60)
            collective.abort() if collective.rank == 0 else stay_away(collective)

        def open_and_fail(*arguments):
            _Procedure._open_on = open_on
            open_on(*arguments)
            fail_again()
            collective.barrier()

        if collective.rank == 2 and is_one_still_recovering:
            _Procedure._open_on = open_and_fail
            return collective.recover(timeout=6).world_size, collective.sum(1)
        assert collective.recover(timeout=6).lost == (3,)
        fail_again()
        # The others find the old store meanwhile.
        time.sleep(collective.rank == 0)
        try:
            return collective.recover().world_size, collective.sum(1)
        finally:
            is_over.set()

    assert values_of(endings_of(work, 4, on_abort=[slow_step])) == [(3, 3)] * 3 + [True]


@pytest.mark.slow
def test_a_leader_that_froze_after_its_decision_does_not_go_on_too():
    def work(collective):
        def freeze_first(*arguments):
            _Procedure._template_after = template_after
            if os.fork() == 0:
                os.closerange(3, 4096)
                time.sleep(8)
                os.kill(os.getppid(), signal.SIGCONT)
                os._exit(0)
            freeze()
            return template_after(*arguments)

        if collective.rank == 0:
            template_after, _Procedure._template_after = _Procedure._template_after, freeze_first
        return after_fault(collective, [1], collective.abort, timeout=10).lost

    leader, *others = endings_of(work, 3, heartbeat_timeout=2)
    assert (type(leader.error), values_of(others)) == (PeerFailedError, [(0,)] * 2)


@pytest.mark.slow
def test_a_pause_that_the_job_has_outlived_is_forgotten():
    def work(collective):
        if collective.rank:
            # It holds the GIL.
            ctypes.PyDLL(None).sleep(3)
            time.sleep(4)
        return after_fault(collective, [0]).lost

    assert values_of(endings_of(work, 2)) == [KILLED, (0,)]


def test_a_forked_child_does_not_keep_the_standby_port():
    is_over = event()

    def work(collective):
        collective.barrier()
        if collective.rank == 2:
            return is_over.wait(60)
        after_fault(collective["pair"], [0], collective.abort, recover=collective.recover, timeout=2)
        (child := multiprocessing.get_context("fork").Process(target=is_over.wait, args=(60,))).start()
        generation = after_fault(collective, [0], collective.abort).generation
        is_over.set()
        child.join()
        return generation

    assert values_of(endings_of(work, 3, groups={"pair": [0, 1]})) == [2, 2, True]


def test_no_thread_is_left_waiting_for_a_store_that_a_child_keeps_open():
    def die_and_leave_a_child():
        if os.fork() == 0:
            is_over.wait(60)
            os._exit(0)
        die()

    def work(collective):
        after_fault(collective, [0], die_and_leave_a_child)
        threads = [thread.name for thread in threading.enumerate()]
        collective.barrier()
        is_over.set()
        return threads.count("fabric_pg-store")

    is_over = event()
    assert values_of(endings_of(work, 3)) == [KILLED, 1, 1]


@pytest.mark.slow
def test_a_slow_rank_is_waited_for_until_the_timeout():
    has_gone_on, has_given_up = event(), event()

    def work(collective):
        collective.barrier()
        collective.abort() if collective.rank == 0 else stay_away(collective)
        if collective.rank == 3:
            assert has_gone_on.wait(60)
            error, _ = error_of(lambda: collective.recover(timeout=4))
            has_given_up.set()
            return str(error).partition(" (")[0]
        time.sleep(2 * (collective.rank == 2))
        recovery = collective.recover(timeout=4)
        has_gone_on.set()
        assert has_given_up.wait(60)
        return recovery.lost, collective.sum(1)

    assert values_of(endings_of(work, 4)) == [((3,), 3)] * 3 + ["The job has continued without rank 3"]


@pytest.mark.sample("abbb-b-reject")
@pytest.mark.parametrize("verdict", ["drop", "reject"])
@pytest.mark.parametrize(("layout", "goes_on"), [("aabb", "a"), ("abbb", "b")])
def test_after_a_cut_link_one_side_goes_on(cluster, layout, goes_on, verdict):
    def work(rank):
        collective = TorchCollective(heartbeat_timeout=2).setup(backend="gloo")
        after_fault(collective, [0], lambda: cluster.filter("b", verdict), timeout=4)
        listening = {it.laddr.ip for it in psutil.Process().net_connections() if it.status == "LISTEN"}
        return collective.collect(rank), listening - {"::"}

    winners = [rank for rank, host in enumerate(layout) if host == goes_on]
    for rank, ending in enumerate(cluster.endings(work, layout)):
        if rank in winners:
            assert ending.value == (winners, {f"10.7.0.{1 + (goes_on == 'b')}"}), ending.trace
        else:
            assert (type(ending.error), ending.error.ranks) == (PeerFailedError, tuple(winners)), ending.trace


def test_a_default_group_of_the_users_is_rebuilt_and_outlives_the_collective():
    def work(rank):
        dist.init_process_group("gloo")
        with TorchCollective() as collective:
            after_fault(collective, [1], lambda: 1 / 0)
        dist.all_reduce(count := torch.ones(()))
        return count.item()

    assert in_processes(work, 2) == [2, 2]


def test_steps_are_told_the_generation_and_a_stop_is_not_forgotten():
    def work(collective):
        collective.request_stop() if collective.rank else None
        for _ in range(2):
            after_fault(collective, [0], collective.abort)
        return generations, collective.agree_to_stop()

    generations = []
    assert on_ranks(work, 2, on_abort=lambda state: generations.append(state.generation)) == [([0, 1], True)] * 2


def test_ctrl_c_ends_the_wait_for_the_others():
    is_away, has_given_up = event(), event()

    def work(collective):
        if collective.rank:
            is_away.set()
            return has_given_up.wait(60)
        is_away.wait(60)
        timer = soon(lambda: os.kill(os.getpid(), signal.SIGINT), 2)
        error, _ = error_of(collective.recover)
        timer.cancel()
        has_given_up.set()
        return type(error)

    assert on_ranks(work, 2) == [KeyboardInterrupt, True]


def test_many_recoveries_leave_nothing_behind():
    def work(collective):
        def holdings():
            collective.barrier()
            time.sleep(1)
            gc.collect()
            # Not all descriptors: the monitor reads /proc at any moment, and libuv opens one pipe for good.
            held, store = Resources.now(), tcp_client_of(collective._runtime.current.spec.store)
            found = len(held.native_threads), len(held.sockets), store.num_keys()
            collective.barrier()
            return found

        found = []
        for count in (2, 10):
            for _ in range(count):
                after_fault(collective, [1], lambda: 1 / 0)
            found.append(holdings())
        return found

    for first, last in on_ranks(work, 3, mesh={"dp": -1}):
        assert first[:2] == last[:2]
        # Each generation begins on an empty store.
        assert last[2] < 2 * first[2]


def test_a_standby_store_that_closes_as_it_is_found_is_given_up(monkeypatch):
    listener, probe = socket.create_server(("127.0.0.1", 0)), socket.create_connection
    monkeypatch.setattr(socket, "create_connection", lambda *arguments: (probe(*arguments), listener.close())[0])
    error, seconds = error_of(lambda: connect_to_store(Address(*listener.getsockname())))
    assert isinstance(error, ConnectionRefusedError)
    assert seconds < 15


def test_the_standby_port_is_never_free_during_or_between_recoveries(monkeypatch):
    def work(collective):
        address, end, checks = (
            collective._runtime.current.rendezvous.standby_addresses[collective.rank],
            Generation.close,
            [],
        )

        def close_and_try_the_port(generation, *arguments, **keywords):
            end(generation, *arguments, **keywords)
            checks.append(is_taken(address))

        with monkeypatch.context() as patch:
            patch.setattr(Generation, "close", close_and_try_the_port)
            for _ in range(2):
                after_fault(collective, [1], lambda: 1 / 0)
                checks.append(is_taken(address))
        return set(checks)

    assert on_ranks(work, 2) == [{True}] * 2


def test_bad_calls():
    collective = TorchCollective()
    with pytest.raises(RuntimeError, match="not open yet"):
        collective.recover()
    with pytest.raises(ValueError, match="`min_ranks` must be 1 or more"):
        collective.recover(min_ranks=0)
    with collective.setup(store=dist.HashStore(), rank=0, world_size=1, backend="gloo"):
        assert (collective.recover().generation, collective.sum(2)) == (1, 2)
    with pytest.raises(GroupClosedError):
        collective.recover()
