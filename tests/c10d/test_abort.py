import dataclasses
import gc
import logging
import os
import signal
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from harness import FOREVER, endings_of, error_of, event, in_processes, message_of, on_ranks, soon, stay_away

from fabric_pg import Abort, AbortedError, AbortState, AbortTorchDistributed, PeerFailedError, TorchCollective
from fabric_pg._process.clock import Deadline
from fabric_pg.testing import run

pytestmark = pytest.mark.usefixtures("either_transport")

BLOCKED_CALLS = {
    "all_reduce": lambda it: it.all_reduce(torch.ones(100_000)),
    "barrier": lambda it: it.barrier(),
    "subgroup": lambda it: it["pair"].barrier(),
    "async": lambda it: [it.barrier(async_op=True) for _ in range(3)][-1].wait(),
    "object": lambda it: it.all_gather_object([None] * 3, "x"),
    "send": lambda it: it.send(torch.ones(1), 1),
    "recv": lambda it: it.recv(torch.ones(1), 1),
    "recv-any": lambda it: it.recv(torch.ones(1)),
    "create": lambda it: it.groups.create("new", [0, 1]),
}


@pytest.mark.sample("shm-all_reduce-True", "shm-create-False", "shm-recv-False", "tcp-barrier-True")
@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("call", BLOCKED_CALLS)
def test_abort_from_another_thread_frees_a_blocked_call(call, check):
    def work(collective):
        if collective.rank:
            stay_away(collective)
            return error_of(collective.barrier)[0]
        timer = soon(lambda: collective.abort("enough"))
        error, _ = error_of(lambda: BLOCKED_CALLS[call](collective))
        timer.join()
        return error

    for error in on_ranks(work, 3, groups={"pair": [0, 1]}, check=check):
        assert (type(error), error.ranks) == (AbortedError, (0,))
        assert message_of(error).endswith("aborted the job: enough")


@pytest.mark.sample("shm-barrier", "tcp-recv")
@pytest.mark.parametrize("call", ["barrier", "async", "recv", "recv-any", "create"])
def test_ctrl_c_ends_a_wait_and_the_peers_are_told(call):
    def work(collective):
        if collective.rank:
            stay_away(collective)
            return error_of(collective.barrier)[0]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        timer = soon(lambda: os.kill(os.getpid(), signal.SIGINT))
        error, _ = error_of(lambda: BLOCKED_CALLS[call](collective))
        timer.join()
        return error

    interrupted, *others = on_ranks(work, 3)
    assert type(interrupted) is KeyboardInterrupt
    assert [(type(error), error.ranks) for error in others] == [(PeerFailedError, (0,))] * 2


@pytest.mark.parametrize("threads", [False, True])
def test_abort_frees_ranks_that_wait_for_a_third_in_different_groups(threads):
    def work(collective):
        collective.barrier()
        if collective.rank == 3:
            time.sleep(0.3)
            return collective.abort()
        return error_of(collective[("a", "b", "c")[collective.rank]].barrier)[0].ranks

    groups = {"a": [0, 1], "b": [1, 2], "c": [2, 0]}
    assert on_ranks(work, 4, threads=threads, groups=groups) == [(3,), (3,), (3,), None]


def test_abort_under_live_traffic():
    def work(collective):
        timer = soon(collective.abort) if collective.rank == 1 else None

        def loop():
            while True:
                assert collective.all_reduce(torch.ones(20_000))[-1] == 4

        error, _ = error_of(loop)
        if timer:
            timer.join()
        return type(error), error.ranks

    # No leak check: Gloo may keep a thread for a transfer that was cut halfway.
    assert run(work, 4) == [(AbortedError, (1,))] * 4


def test_abort_frees_torchs_own_calls_on_our_groups():
    def work(collective):
        group = collective["all" if collective.rank else "world"].group
        collective.barrier()
        if collective.rank == 2:
            time.sleep(0.3)
            return collective.abort()
        return type(error_of(lambda: dist.all_reduce(torch.ones(1), group=group))[0])

    assert on_ranks(work, 3, groups={"all": [0, 1, 2]}) == [AbortedError, AbortedError, None]


@pytest.mark.parametrize("wait", ["all_reduce", "future", "irecv"])
def test_an_aborted_asynchronous_call_of_torchs_does_not_keep_its_callers_variables(wait):
    def step(tensors):
        tensors.append(weakref.ref(tensor := torch.ones(1)))
        work = dist.irecv(tensor, 1) if wait == "irecv" else dist.all_reduce(tensor, async_op=True)
        try:
            work.wait()
        finally:
            if wait == "future":
                work.get_future().wait()

    def work(collective):
        dist.barrier()
        collective.barrier()
        if collective.rank == 1:
            time.sleep(0.3)
            return collective.abort()
        tensors = []
        assert "rank 1" in str(error_of(lambda: step(tensors))[0])
        collective.teardown()
        return Deadline(5).poll_until(lambda: gc.collect() is not None and tensors[0]() is None)

    assert on_ranks(work, 2) == [True, None]


def test_a_collective_that_stands_alone_aborts_only_its_own():
    def work(outer):
        inner = TorchCollective().setup()
        inner.groups.adopt("theirs", theirs := dist.new_group([0, 1]))
        inner.abort()
        assert type(error_of(inner.barrier)[0]) is AbortedError
        inner.teardown()
        total = torch.ones(1)
        dist.all_reduce(total)
        dist.all_reduce(total, group=theirs)
        return outer.all_reduce(total).item()

    assert on_ranks(work, 2) == [8, 8]


def test_the_first_cause_stays():
    def work(collective):
        collective.abort(f"reason {collective.rank}")
        collective.abort("again")
        calls = [collective.barrier, lambda: collective.groups.create("a", [0]), lambda: collective.group]
        messages = {str(error_of(call)[0]) for call in calls}
        collective.teardown()
        return messages | {str(error_of(collective.barrier)[0])}

    assert [len(messages) for messages in on_ranks(work, 3)] == [1, 1, 1]


def test_steps_run_in_order_on_every_rank_and_one_that_raises_stops_nothing():
    seen, logged = [], []

    class Renumber(Abort):
        def __call__(self, state):
            seen.append((state.rank, state.world_size, state.generation, type(state.cause)))
            return dataclasses.replace(state, generation=7)

    def fail(state):
        raise KeyError("broken step")

    def work(collective):
        logging.getLogger("fabric_pg").addFilter(lambda record: logged.append(record.getMessage()[:19]))
        if collective.rank:
            collective.abort()
        stay_away(collective)
        collective.teardown()
        return seen, logged

    steps = [Renumber(), fail, lambda state: None, lambda state: seen.append(state.generation)]
    assert on_ranks(work, 2, on_abort=steps) == [
        ([(rank, 2, 0, AbortedError), 7], ["The `on_abort` step", *told])
        for rank, told in enumerate([["The job has failed:"], []])
    ]


def test_steps_do_not_run_after_success():
    seen = []
    assert on_ranks(lambda collective: collective.barrier(), 2, threads=True, on_abort=seen.append) == [None, None]
    assert seen == []


def test_a_step_that_hangs_holds_up_neither_calls_nor_the_end():
    def work(collective):
        if collective.rank:
            return error_of(collective.barrier)[0].ranks
        return collective.abort()

    steps = [lambda state: time.sleep(10 * FOREVER)]
    assert run(work, 2, on_abort=steps, teardown_timeout=1, deadline=FOREVER) == [None, (0,)]


def test_a_step_may_abort_and_tear_down():
    collective = TorchCollective(on_abort=lambda state: (collective.abort(), collective.teardown()))
    collective.setup(store=dist.HashStore(), rank=0, world_size=1).abort("once")
    with pytest.raises(AbortedError, match="once"):
        collective.barrier()
    assert not collective.groups


def test_the_state_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        AbortState(0, 1, 0, None).rank = 1


def test_abort_torch_distributed_needs_no_plugin():
    freed = event()

    def work(rank):
        dist.init_process_group("gloo")
        groups, errors = [None, dist.new_group([0, 1])], []
        if rank:
            return freed.wait(FOREVER)

        def wait_in(group):
            errors.append(type(error_of(lambda: dist.recv(torch.ones(1), 1, group=group))[0]))

        waiters = [threading.Thread(target=wait_in, args=(group,)) for group in groups]
        for waiter in waiters:
            waiter.start()
        time.sleep(0.3)
        state = AbortState(rank, 2)
        assert AbortTorchDistributed()(state) is state
        for waiter in waiters:
            waiter.join()
        freed.set()
        return errors, dist.is_initialized(), AbortTorchDistributed()(state) is state

    assert in_processes(work, 2) == [([RuntimeError] * 2, False, True), True]


def test_abort_torch_distributed_as_a_step():
    def work(collective):
        collective.abort()
        return dist.is_initialized()

    assert on_ranks(work, 2, on_abort=AbortTorchDistributed()) == [False, False]


def test_an_exception_reaches_the_peers_while_its_rank_lingers():
    freed = event()

    def work(collective):
        if collective.rank == 0:
            error, _ = error_of(collective.barrier)
            freed.set()
            return error
        try:
            with collective:
                raise KeyError("no such batch")
        finally:
            assert freed.wait(FOREVER)

    survivor, culprit = endings_of(work, 2)
    assert type(culprit.error) is KeyError
    assert (type(survivor.value), survivor.value.ranks) == (PeerFailedError, (1,))
    assert 'raise KeyError("no such batch")' in str(survivor.value)
