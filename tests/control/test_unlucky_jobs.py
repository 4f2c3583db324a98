"""The control plane under large values, low limits, and errors of its own."""

import gc
import itertools
import json
import logging
import math
import multiprocessing
import os
import resource
import signal
import socket
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from clocks import FastClock
from harness import (
    FOREVER,
    die,
    endings_of,
    endings_of_processes,
    error_of,
    in_processes,
    logged,
    on_ranks,
    stay_away,
)
from models import new_fabric

from fabric_pg import CollectiveTimeoutError, MismatchError, PeerFailedError, TorchCollective
from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline

SHORT = 5000


@pytest.mark.slow
def test_a_large_value_may_wait_for_a_slow_rank(caplog):
    def work(collective):
        counts = {f"{index:0100}": 1 for index in range(90_000)}
        time.sleep(4 * collective.rank)
        return set(collective.sum(counts).values()), logged(caplog)

    (totals, (warning,)), _ = on_ranks(work, 2, warn_after=0.5)
    assert (totals, "rank 1 (host" in warning, len(warning) < SHORT) == ({2}, True, True)


@pytest.mark.sample("1")
@pytest.mark.parametrize("odd_keys", [1, 90_000])
def test_a_large_mismatch_names_its_rank_and_a_key(odd_keys):
    def work(collective):
        count = odd_keys * (collective.rank == 2)
        collective.sum({f"{'odd' if index < count else 'the'} {index:0100}": 1 for index in range(90_000)})

    for ending in endings_of(work, 3):
        assert (type(ending.error), ending.error.ranks) == (MismatchError, (2,))
        assert ("x['odd 0" in str(ending.error), len(str(ending.error)) < SHORT) == (True, True)


def test_a_mismatch_in_the_middle_of_a_long_key_is_shown():
    for ending in endings_of(lambda it: it.sum({f"{'x' * 10**6}rank {it.rank}{'x' * 10**6}": 1}), 2):
        assert "xrank 1xxx" in str(ending.error)
        assert len(str(ending.error)) < SHORT


@pytest.mark.slow
def test_many_pending_calls_do_not_hide_the_culprit():
    def work(collective):
        if collective.rank:
            return stay_away(collective)
        group = collective["x" * 256]
        works = [group.all_reduce(torch.ones(1), async_op=True) for _ in range(25_000)]
        return error_of(lambda: works[0].wait(0.1))[0]

    error = endings_of(work, 2, groups={"x" * 256: [0, 1]})[0].value
    assert (type(error), error.ranks) == (CollectiveTimeoutError, (1,))


def test_values_of_changing_length_leave_memory_flat():
    def work(collective):
        def blocks_after(lengths):
            for length in lengths:
                collective.sum({f"{length} {index}": torch.ones(()) for index in range(length)})
            gc.collect()
            return sys.getallocatedblocks()

        before = blocks_after(range(1000, 1003))
        return blocks_after(range(1003, 1030)) - before

    assert max(on_ranks(work, 2)) < 1000


@pytest.mark.slow
def test_warnings_and_short_lived_groups_leave_the_store_flat():
    def work(rank):
        store = next(dist.rendezvous("env://"))[0]

        def keys_after(rounds, expected=math.inf):
            for _ in range(rounds):
                for group in (collective, collective.groups.create("pair", [0, 1])):
                    time.sleep(0.6 * rank)
                    group.barrier()
                collective.groups.destroy("pair")
            # Heartbeats and clean-up go on beside the program.
            time.sleep(1)
            Deadline(10).poll_until(lambda: rank or store.num_keys() <= expected)
            keys = store.num_keys()
            collective.barrier()
            return keys

        with TorchCollective(warn_after=0.1).setup(store=store, rank=rank, world_size=2, backend="gloo") as collective:
            return (before := keys_after(2)), keys_after(4, before)

    before, after = in_processes(work, 2)[0]
    assert after == before


def broken(*_, **__):
    raise RuntimeError("a fault in the diagnostics")


def break_the_look_at_the_program():
    sys._current_frames = broken


def break_the_stacks():
    sys._current_frames = broken


def break_the_look_at_processes():
    psutil.Process.is_running = broken


def break_the_log():
    logging.getLogger("fabric_pg").addFilter(lambda record: record.levelno != logging.WARNING or broken())


FAULTS = [break_the_look_at_the_program, break_the_stacks, break_the_look_at_processes, break_the_log]


@pytest.mark.sample("break_the_stacks")
@pytest.mark.parametrize("fault", FAULTS)
def test_an_error_in_diagnostics_leaves_a_healthy_job_alone(fault, caplog):
    def work(collective):
        fault()
        for _ in range(2):
            time.sleep(2.5 * collective.rank)
            total = collective.sum(1)
        return total, [line for line in logged(caplog) if "has failed to" in line]

    endings = endings_of(work, 2, warn_after=0.3, heartbeat_timeout=3)
    assert [ending.value[0] for ending in endings] == [2, 2]
    complaints = endings[0].value[1]
    assert len(set(complaints)) == len(complaints) >= (fault is not break_the_log)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_timeout_passes_despite_an_error_in_diagnostics(fault):
    def work(collective):
        fault()
        return stay_away(collective) if collective.rank else error_of(lambda: collective.barrier(timeout=1))[0]

    error = endings_of(work, 2)[0].value
    assert (type(error), error.ranks) == (CollectiveTimeoutError, (1,))


@pytest.mark.slow
def test_a_local_error_in_a_store_request_is_no_lost_store():
    def work(collective):
        loads = json.loads
        json.loads = lambda text: loads(text) if threading.current_thread() is threading.main_thread() else broken()
        time.sleep(2)
        total = collective.sum(1), collective.status().failure
        # No rank's report can be read, so the timeout names nobody. It must still come.
        if collective.rank:
            return time.sleep(5)
        return total, type(error_of(lambda: collective.barrier(timeout=1))[0])

    assert endings_of(work, 2)[0].value == ((2, None), CollectiveTimeoutError)


def test_an_exception_that_cannot_be_printed_still_fails_the_job():
    class Unprintable(RuntimeError):
        def __str__(self):
            return self.never_set

    def work(rank):
        with TorchCollective() as collective:
            if rank:
                raise Unprintable
            collective.barrier()

    def catching(rank):
        error, _ = error_of(lambda: work(rank))
        return type(error).__name__ if rank else str(error)

    message, own = in_processes(catching, 2)
    assert (own, "rank 1 (host" in message, "raised Unprintable" in message) == ("Unprintable", True, True)


def limit_descriptors(room, is_hard=True):
    # The limit is on a descriptor's number, and earlier tests may have left gaps.
    free = (number for number in itertools.count() if not os.path.lexists(f"/proc/self/fd/{number}"))
    limit = next(itertools.islice(free, room, None))
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (limit, limit if is_hard else resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    return f"`ulimit -n` is {limit}"


def limit_threads(room):
    """The limit does not bind root, and counts all threads of a user."""
    # The new user may not be allowed to read Python's own modules.
    "".encode("idna")
    os.setuid(2_000_000 + os.getpid())
    limit = psutil.Process().num_threads() + room
    resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))
    return f"`ulimit -u` is {limit}"


LIMITS = [
    limit_descriptors,
    pytest.param(limit_threads, marks=pytest.mark.skipif(os.geteuid() != 0, reason="needs a user of its own")),
]
MAKERS = {
    "ours": lambda it, index: dist.barrier(it.groups.create(str(index), [0, 1]).group),
    "torch's": lambda it, index: dist.barrier(dist.new_group([0, 1])),
}


@pytest.mark.sample("limit_descriptors-3-ours", "limit_threads-0-ours")
@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("room", [0, 3, 20])
@pytest.mark.parametrize("limit", LIMITS)
def test_running_out_names_the_rank_and_the_limit(limit, room, maker):
    def work(collective):
        collective.barrier()
        if collective.rank:
            shared.value = limit(room).encode()
        for index in range(100):
            MAKERS[maker](collective, index)

    shared = multiprocessing.get_context("fork").Array("c", 100)
    peer, own = endings_of_processes(lambda _: new_fabric(teardown_timeout=1).launch(lambda it: work(it.collective)), 2)
    # In torch's `new_group` the peer is beyond any abort, and the last resort ends it.
    for message in (str(ending.error) for ending in ([own, peer] if maker == "ours" else [own])):
        assert ("rank 1" in message.lower(), shared.value.decode() in message) == (True, True), message


@pytest.mark.parametrize("room", [1, 2, 3])
@pytest.mark.parametrize("limit", LIMITS)
def test_running_out_at_launch_is_told_to_all(limit, room):
    def work(rank):
        store = next(dist.rendezvous("env://"))[0]
        if rank:
            shared.value = limit(room).encode()
        return str(error_of(lambda: TorchCollective().setup(store=store, rank=rank, world_size=2, backend="gloo"))[0])

    shared = multiprocessing.get_context("fork").Array("c", 100)
    for message in in_processes(work, 2):
        assert ("rank 1" in message.lower(), shared.value.decode() in message) == (True, True), message


def test_a_low_soft_limit_is_raised():
    def work(collective):
        limit_descriptors(0, is_hard=False)
        return sum(collective.groups.create(str(index), [0, 1]).sum(1) for index in range(40))

    assert on_ranks(work, 2) == [80, 80]


def die_after(module, name):
    original = getattr(module, name)
    setattr(module, name, lambda *args, **kwargs: (original(*args, **kwargs), die()))


DEATHS = {
    "with the store": lambda: die_after(sys.modules["torch.distributed.rendezvous"], "_create_c10d_store"),
    "before the backend": lambda: setattr(dist.distributed_c10d, "_new_process_group_helper", lambda *_, **__: die()),
    "with the default group": lambda: die_after(dist, "init_process_group"),
}


@pytest.mark.sample("with the default group")
@pytest.mark.parametrize("death", DEATHS)
def test_a_rank_that_dies_during_the_launch_is_named(death):
    def work(rank):
        if rank == 1:
            DEATHS[death]()
        new_fabric(3, heartbeat_timeout=3).launch()

    for ending in endings_of_processes(work, 3)[::2]:
        assert (type(ending.error), ending.error.ranks) == (PeerFailedError, (1,))


@pytest.mark.slow
def test_a_rank_that_dies_in_a_setup_of_its_own_is_named():
    def work(rank):
        if rank:
            # Its second look at its host is for the note that it brings to the first meeting.
            calls = itertools.count()
            socket.gethostname = lambda: "host" if next(calls) < 1 else (time.sleep(1), die())
        TorchCollective(heartbeat_timeout=3).setup(backend="gloo")

    error = endings_of_processes(work, 2)[0].error
    assert (type(error), error.ranks, "reached the store" in str(error)) == (PeerFailedError, (1,), True)


def test_a_rank_that_is_only_late_to_launch_is_not_dead():
    def work(rank):
        with clock.replaced_by(FastClock(5)):
            clock.sleep(25 * rank)
            return new_fabric(heartbeat_timeout=10).launch(lambda fabric: fabric.collective.sum(1))

    assert in_processes(work, 2) == [2, 2]


@pytest.mark.sample("15")
@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_for_a_child_that_was_just_forked_goes_to_the_child(signum):
    def work(collective):
        codes = set()
        for _ in range(30):
            if (child := os.fork()) == 0:
                time.sleep(FOREVER / 10)
                os._exit(0)
            os.kill(child, signum)
            codes.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        time.sleep(0.5)
        return codes, collective.agree_to_stop(), signal.pthread_sigmask(signal.SIG_BLOCK, [])

    assert on_ranks(work, 2, stop_signals="SIGUSR1") == [({-signum}, False, set())] * 2


def test_a_late_create_shows_the_users_line():
    def work(collective):
        return stay_away(collective) if collective.rank else collective.groups.create("late", [0, 1], timeout=1)

    assert "of group 'late' (test_unlucky_jobs.py:" in str(endings_of(work, 2)[0].error)
