"""The path of NCCL calls, with Gloo in place of the GPU: the same c10d calls, checks and waiting, on CPU tensors."""

import time
import weakref

import pytest
import torch
from conformance import check_cases, every_dtype_and_op
from fake_nccl import pretend_to_have_nccl, stand_in
from gradients import CASES, compare
from harness import endings_of, error_of, has, in_processes, needs, on_ranks, stay_away

from fabric_pg import CollectiveTimeoutError, MismatchError


@pytest.mark.parametrize("check", ["auto", True, False])
def test_it_equals_one_process(check):
    cases = [case for case in every_dtype_and_op((5,)) if case.dtype in (torch.float32, torch.int16)]
    # Gloo's own `reduce` writes to the other members' buffers, it has no mean, and an older one lacks more.
    cases = [case for case in cases if case.kind != "reduce" and case.op != "mean"]
    cases = [case for case in cases if has("torch>=2.13") or case.kind not in ("all_to_all", "reduce_scatter")]

    def work(collective):
        comm = stand_in(collective, check)
        return check_cases(collective["world"], cases), comm.cuda.was_used

    assert on_ranks(work, 3, check=check) == [(len(cases), True)] * 3


def test_an_nccl_job_recovers_with_new_communicators():
    def work(rank):
        with pretend_to_have_nccl(groups={"pair": [0, 1]}) as collective:
            former = collective["pair"].group
            collective.barrier()
            collective.abort() if rank else stay_away(collective)
            collective.recover()
            return collective["pair"].group is former, collective.status().groups["pair"].backend, collective.sum(1)

    assert in_processes(work, 2) == [(False, "nccl", 2)] * 2


@needs("torch>=2.13", "`reduce_scatter` in the stand-in")
def test_gradients_equal_one_process():
    def work(collective):
        comm = stand_in(collective)
        for name, grad in CASES:
            compare(collective["world"], name, grad)
        return comm.cuda.was_used

    assert on_ranks(work, 3) == [True] * 3


@pytest.mark.parametrize("timeout", [None, 30])
def test_a_mismatch_in_the_last_call_is_raised(timeout):
    def work(collective):
        stand_in(collective, blocks=False)
        time.sleep(0.3 * collective.rank)
        collective.all_reduce(torch.ones(1), "max" if collective.rank else "sum", timeout=timeout)
        assert timeout is None, "a call with a timeout returned unchecked"

    assert [type(ending.error) for ending in endings_of(work, 2)] == [MismatchError] * 2


def test_teardown_waits_for_a_returned_call_whose_peer_is_slow():
    def work(collective):
        stand_in(collective, blocks=False)
        time.sleep(3 * collective.rank)
        collective.all_reduce(torch.ones(1))
        return collective.teardown()._runtime.failure

    assert on_ranks(work, 2, teardown_timeout=1) == [None, None]


def test_the_groups_deadline_holds_for_a_returned_call():
    def work(collective):
        stand_in(collective, blocks=False).timeout = 1
        if collective.rank == 0:
            collective.all_reduce(torch.ones(1))
        stay_away(collective)
        error, _ = error_of(collective.barrier)
        return type(error), error.ranks

    assert [ending.value for ending in endings_of(work, 2)] == [(CollectiveTimeoutError, (1,))] * 2


def test_a_pending_message_holds_up_no_later_call():
    def work(collective):
        stand_in(collective)
        receipt = collective.rank and collective.recv(torch.zeros(1), 0, async_op=True)
        for _ in range(300):
            collective.all_reduce(torch.ones(1))
        return receipt.wait().item() if receipt else collective.send(torch.ones(1), 1)

    assert on_ranks(work, 2) == [None, 1]


def test_a_finished_call_keeps_no_tensor():
    def work(collective):
        stand_in(collective, check=True)
        storage = weakref.ref(collective.all_reduce(torch.ones(10)).untyped_storage())
        time.sleep(0.5)
        return storage() is None

    assert on_ranks(work, 2) == [True, True]
