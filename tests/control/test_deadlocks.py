"""A certain deadlock ends long before any timeout, and a wait that can still end is left alone."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from harness import endings_of_processes, error_of, in_processes, logged, stay_away
from models import new_fabric

from fabric_pg import CollectiveTimeoutError, MismatchError


def circle_of_groups(fabric):
    groups = [dist.new_group([rank, (rank + 1) % 3]) for rank in range(3)]
    if fabric.global_rank < 3:
        dist.barrier(groups[fabric.global_rank])
    fabric.barrier()


def all_receive_first(fabric):
    dist.recv(torch.ones(1), (fabric.global_rank + 1) % 3)


def ours_against_torchs(fabric):
    if fabric.global_rank == 1:
        fabric.collective.barrier(async_op=True).wait()
    dist.barrier(async_op=True).wait()


def a_call_in_rank_zero_first(fabric):
    with fabric.rank_zero_first():
        fabric.barrier()


@pytest.mark.sample("circle_of_groups-4-culprits0")
@pytest.mark.parametrize(
    ("program", "size", "culprits"),
    [
        (circle_of_groups, 4, (0, 1, 2)),
        (all_receive_first, 3, (0, 1, 2)),
        (ours_against_torchs, 3, (1,)),
        (a_call_in_rank_zero_first, 3, (0,)),
    ],
)
def test_a_certain_deadlock(program, size, culprits):
    errors = [ending.error for ending in endings_of_processes(lambda _: new_fabric(size).launch(program), size)]
    assert [(type(error), error.ranks) for error in errors] == [(MismatchError, culprits)] * size
    assert str(errors[0]).startswith("ranks are deadlocked")
    assert "test_deadlocks.py:" in str(errors[0])


@pytest.mark.slow
@pytest.mark.parametrize("does_break", [True, False])
def test_a_deadlock_that_a_thread_could_break_only_warns_until_that_has_ended(does_break, caplog):
    warned = torch.zeros(1).share_memory_()

    def train(fabric):
        groups, rank = [dist.new_group() for _ in range(2)], fabric.global_rank

        def rescue():
            while not warned:
                warned.add_(len(logged(caplog)))
                time.sleep(0.05)
            if does_break and rank == 0:
                dist.barrier(groups[1])

        (thread := threading.Thread(target=rescue, name="rescuer", daemon=True)).start()
        try:
            dist.barrier(groups[rank])
            if rank:
                dist.barrier(groups[0])
        except MismatchError:
            return "deadlocked", logged(caplog)
        thread.join()
        return "done", logged(caplog)

    outcomes, warnings = zip(*in_processes(lambda _: new_fabric().launch(train), 2), strict=True)
    assert set(outcomes) == {"done" if does_break else "deadlocked"}
    assert {"another thread may yet make a call: on rank 0, 'rescuer'" in line for own in warnings for line in own} == {
        True
    }


def test_long_legal_waits_are_no_error(caplog):
    def train(fabric):
        """A chain from rank 0 to rank 3, which is slow. Each also has an unfinished call that leads back."""
        rank, pair = fabric.global_rank, dist.new_group([1, 2])
        receipt = rank == 3 and dist.irecv(torch.ones(1), 0)
        if rank == 3:
            time.sleep(4)
            dist.send(torch.ones(1), 2)
        if rank == 2:
            dist.recv(torch.ones(1), 3)
        if rank in (1, 2):
            dist.barrier(pair)
        fabric.barrier()
        receipt.wait() if receipt else rank or dist.send(torch.ones(1), 3)
        return logged(caplog)

    assert in_processes(lambda _: new_fabric(4).launch(train), 4) == [[]] * 4


@pytest.mark.sample("recv")
@pytest.mark.parametrize("call", ["recv", "barrier"])
def test_torchs_calls_on_one_of_our_groups_have_its_timeout(call):
    def train(fabric):
        group = fabric.collective.groups.create("pair", [0, 1], timeout=1).group
        if fabric.global_rank:
            stay_away(fabric.collective)
        return error_of(lambda: dist.recv(torch.ones(1), 1, group) if call == "recv" else dist.barrier(group))[0]

    error = in_processes(lambda _: new_fabric().launch(train), 2)[0]
    assert (type(error), error.ranks, error.group) == (CollectiveTimeoutError, (1,), "pair")
    assert "timed out after 1 s" in str(error)
