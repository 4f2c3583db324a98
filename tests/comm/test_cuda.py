"""How the collective's own NCCL calls are queued, checked and waited for."""

import time
import weakref

import pytest
import torch
from gpus import endings_on_gpus, on_gpus
from harness import error_of, stay_away

from fabric_pg import AbortedError, CollectiveTimeoutError, MismatchError

pytestmark = pytest.mark.nccl


def ones(*shape):
    return torch.ones(*shape, device="cuda")


@pytest.mark.parametrize("timeout", [None, 30])
def test_a_mismatch_in_the_last_call_is_raised(timeout):
    def work(collective):
        time.sleep(0.3 * collective.rank)
        collective.all_reduce(ones(1), "max" if collective.rank else "sum", timeout=timeout)
        assert timeout is None, "a call with a timeout returned unchecked"

    assert [type(ending.error) for ending in endings_on_gpus(work, 2)] == [MismatchError] * 2


def test_teardown_waits_for_a_returned_call_whose_peer_is_slow():
    def work(collective):
        collective.all_reduce(total := ones(1))
        time.sleep(3 * collective.rank)
        collective.all_reduce(total)
        return collective.teardown()._runtime.failure, total.item()

    assert on_gpus(work, 2, teardown_timeout=1) == [(None, 4)] * 2


def test_the_groups_deadline_holds_for_a_returned_call():
    def work(collective):
        collective.all_reduce(ones(1)).item()
        collective["world"]._comm().timeout = 1
        if collective.rank == 0:
            collective.all_reduce(ones(1))
        stay_away(collective)
        error, _ = error_of(collective.barrier)
        return type(error), error.ranks

    assert on_gpus(work, 2) == [(CollectiveTimeoutError, (1,))] * 2


def test_a_pending_message_holds_up_no_call_of_another_group():
    def work(collective):
        pair = collective["pair"]
        pair.recv(ones(1), 0) if collective.rank else pair.send(ones(1), 1)
        receipt = collective.rank and pair.recv(ones(1), 0, async_op=True)
        for _ in range(300):
            collective.all_reduce(ones(1)).item()
        assert not (receipt and receipt.is_completed())
        collective.barrier()
        return receipt.wait().item() if receipt else pair.send(7 * ones(1), 1)

    assert on_gpus(work, 2, groups={"pair": [0, 1]}) == [None, 7]


def test_a_finished_call_keeps_no_tensor():
    def work(collective):
        collective.all_reduce(ones(10))
        storage = weakref.ref(collective.all_reduce(ones(10)).untyped_storage())
        time.sleep(2)
        return storage() is None

    assert on_gpus(work, 2, check=True) == [True, True]


def test_each_stream_that_waits_gets_the_result():
    def work(collective):
        collective.all_reduce(ones(1), async_op=True).wait().item()
        time.sleep(collective.rank)
        # With these strides, the result is copied into place after the call.
        pending = collective.all_reduce(total := ones(2, 2)[:, 0], async_op=True)
        pending.wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            pending.wait()
            return total.tolist()

    assert on_gpus(work, 2) == [[2, 2]] * 2


def test_polling_a_call_does_not_hold_up_the_abort():
    def work(collective):
        groups = [collective["world"], collective["pair"]]
        for group in groups:
            group.all_reduce(ones(1), async_op=True).wait().item()
        if collective.rank:
            time.sleep(1)
            return collective.abort()
        pending = [group.all_reduce(ones(1), async_op=True) for group in groups]
        while not all(work.is_completed() for work in pending):
            pass
        torch.cuda.synchronize()
        return [type(error_of(work.wait)[0]) for work in pending]

    assert on_gpus(work, 2, groups={"pair": [0, 1]})[0] == [AbortedError] * 2
