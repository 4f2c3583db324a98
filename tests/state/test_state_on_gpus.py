"""Commits of CUDA tensors: the host is not held up, and no data of an aborted call comes back."""

import time

import pytest
import torch
import torch.distributed as dist
from gpus import endings_on_gpus, host_waits, needs_simulator, on_gpus
from harness import die, error_of, event

from fabric_pg import PeerFailedError

pytestmark = pytest.mark.nccl


@needs_simulator
def test_a_commit_returns_while_the_gpu_still_waits_for_a_peer():
    has_returned = event()

    def work(collective):
        state, side = {"total": torch.ones(1000, device="cuda")}, torch.ones(1, device="cuda")
        dist.all_reduce(side)
        for _ in range(2):
            collective.commit(state)
        torch.cuda.synchronize()
        before = host_waits()
        if collective.rank == 0:
            dist.all_reduce(state["total"])
            collective.commit(state)
            has_returned.set()
        else:
            collective.commit({"total": state["total"] * 2})
            assert has_returned.wait(30)
            dist.all_reduce(state["total"])
        waits = host_waits() - before
        state["total"].zero_()
        assert collective.restore(state)
        is_pinned = all(one.is_pinned() for one in collective._runtime.commits.snapshots[0].data.values())
        return waits, state["total"].unique().tolist(), is_pinned

    assert on_gpus(work, 2) == [(0, [2.0], True)] * 2


def test_what_an_aborted_call_may_have_touched_is_never_restored(either_link):
    def work(collective):
        state = {"total": torch.ones(1000, device="cuda"), "step": 1}
        dist.all_reduce(state["total"])
        collective.commit(state)
        state["step"] = 2
        if collective.rank == 2:
            # It has all that a commit needs of it, but the call that the others have queued.
            collective.commit({"total": state["total"] * 3, "step": 2})
            time.sleep(1)
            die()
        dist.all_reduce(state["total"])
        collective.commit(state)
        error, _ = error_of(collective.barrier)
        collective.recover()
        return type(error), collective.restore(state), state["step"], state["total"].unique().tolist()

    endings = endings_on_gpus(work, 3)
    assert [ending.value or ending.trace for ending in endings[:2]] == [(PeerFailedError, True, 1, [3.0])] * 2
