"""Each fault ends on every rank, with the right error and the right culprit."""

import io
import os
import pdb
import signal
import time

import psutil
import pytest
import torch
from harness import endings_of, error_of, event, message_of, on_ranks, soon, stay_away

from fabric_pg import CollectiveTimeoutError, MismatchError, PeerFailedError
from fabric_pg._process.clock import Deadline

pytestmark = pytest.mark.usefixtures("either_transport")

F32 = torch.ones(512)


def summary(error):
    return type(error), error.ranks


@pytest.mark.sample("shm-dtype", "shm-kind", "tcp-root", "tcp-size")
@pytest.mark.parametrize(
    ("usual", "odd", "shown"),
    [
        (lambda it: it.all_reduce(F32), lambda it: it.all_reduce(F32.int()), "all_reduce(int32[512], sum)"),
        (lambda it: it.all_reduce(F32), lambda it: it.all_reduce(F32, "max"), "all_reduce(float32[512], max)"),
        (lambda it: it.all_reduce(F32), lambda it: it.all_reduce(torch.ones(70_000)), "float32[70000]"),
        (lambda it: it.all_reduce(F32), lambda it: it.all_reduce(F32.view(2, -1)), "float32[2, 256]"),
        (lambda it: it.all_reduce(F32), lambda it: it.barrier(), "barrier()"),
        (lambda it: it.broadcast(F32, 0), lambda it: it.broadcast(F32, 1), "src=1"),
        (lambda it: it.broadcast_object_list([1]), lambda it: it.broadcast_object_list([1, 2]), "2 objects"),
    ],
    ids=["dtype", "op", "size", "shape", "kind", "root", "objects"],
)
def test_a_mismatch_names_the_minority_and_writes_nothing(usual, odd, shown):
    def work(collective):
        return error_of(lambda: (odd if collective.rank == 2 else usual)(collective))[0], F32.sum().item()

    for error, untouched in on_ranks(work, 4):
        assert (*summary(error), error.group, untouched) == (MismatchError, (2,), "world", 512)
        title, majority, minority, _ = message_of(error).splitlines()
        assert title == "ranks of group 'world' disagree on call 1"
        assert majority.startswith("  ranks 0, 1, 3 ")
        assert shown in minority
        assert "test_faults.py:" in minority


def test_a_tie_blames_all():
    errors = on_ranks(lambda it: error_of(lambda: it.all_reduce(torch.ones(1 + it.rank)))[0], 2)
    assert [summary(error) for error in errors] == [(MismatchError, (0, 1))] * 2


def test_one_wrong_piece_of_all_to_all():
    def work(collective):
        outputs = [torch.ones(3 if (collective.rank, member) == (2, 1) else 2) for member in range(3)]
        return error_of(lambda: collective.all_to_all(outputs, [torch.ones(2)] * 3))[0]

    for error in on_ranks(work, 3):
        assert summary(error) == (MismatchError, (1, 2))
        assert "rank 1 sends float32[2]" in str(error)


@pytest.mark.parametrize("sent", [1, 700])
def test_a_message_of_the_wrong_size(sent):
    def work(collective):
        call = collective.send if collective.rank else collective.recv
        return error_of(lambda: call(torch.ones(sent if collective.rank else 512), 1 - collective.rank))[0]

    assert [summary(error) for error in on_ranks(work, 2)] == [(MismatchError, (0, 1))] * 2


def test_a_rank_that_skips_a_bad_call_is_not_paired_with_it():
    def work(collective):
        if collective.rank == 1:
            error_of(lambda: collective.all_reduce(F32, "median"))
        return error_of(lambda: collective.all_reduce(F32))[0]

    assert [summary(error) for error in on_ranks(work, 3)] == [(MismatchError, (1,))] * 3


def test_a_timeout_blames_the_end_of_the_chain():
    def work(collective):
        calls = [lambda: collective["a"].barrier(timeout=1), collective["b"].barrier]
        if collective.rank == 2:
            stay_away(collective)
        return error_of([*calls, collective.barrier][collective.rank])[0]

    for error in on_ranks(work, 3, groups={"a": [0, 1], "b": [1, 2]}):
        assert (*summary(error), error.group, error.op) == (CollectiveTimeoutError, (2,), "a", "barrier")
        assert isinstance(error, TimeoutError)
        assert "rank 1 waits for rank 2" in str(error)


def test_a_cycle_is_shown():
    def work(collective):
        return error_of(lambda: collective["ab"[collective.rank]].barrier(timeout=1))[0]

    for error in on_ranks(work, 2, groups={"a": [0, 1], "b": [0, 1]}):
        assert summary(error) == (CollectiveTimeoutError, (0, 1))
        assert "cycle" in str(error)


@pytest.mark.parametrize(
    "call",
    [
        lambda it: it.monitored_barrier(timeout=0.5),
        lambda it: it.recv(F32, 1, timeout=0.5),
        lambda it: it.barrier(async_op=True).wait(timeout=0.5),
        lambda it: (it.barrier(async_op=True, timeout=0.5), stay_away(it), it.barrier()),
    ],
    ids=["monitored_barrier", "recv", "wait", "unwaited"],
)
def test_every_wait_keeps_its_deadline(call):
    def work(collective):
        return stay_away(collective) if collective.rank else summary(error_of(lambda: call(collective))[0])

    assert on_ranks(work, 2)[0] == (CollectiveTimeoutError, (1,))


def test_a_call_may_wait_longer_than_its_group():
    def work(collective):
        group = collective.groups.create("pair", [0, 1], timeout=1)
        time.sleep(2.0 * collective.rank)
        return group.all_reduce(torch.ones(5000), timeout=60)[0].item()

    assert on_ranks(work, 2) == [2, 2]


@pytest.mark.both_transports
@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_is_named_by_all(victim):
    def work(collective):
        collective.barrier()
        if collective.rank == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        collective.barrier()

    endings = endings_of(work, 4)
    assert "exit code -9" in str(endings.pop(victim).error)
    assert [summary(ending.error) for ending in endings] == [(PeerFailedError, (victim,))] * 3


@pytest.mark.parametrize("victim", [0, 1])
def test_a_frozen_rank_is_named_by_all(victim):
    raised = [event() for _ in range(3)]

    def work(collective):
        pids = collective.all_gather_object([None] * 3, os.getpid())
        if collective.rank == victim:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGSTOP)
        error, _ = error_of(collective.barrier)
        raised[collective.rank].set()
        if collective.rank == 2:
            raised[1 - victim].wait(30)
            os.kill(pids[victim], signal.SIGKILL)
        return summary(error)

    endings = endings_of(work, 3, heartbeat_timeout=2)
    del endings[victim]
    assert [ending.value for ending in endings] == [(PeerFailedError, (victim,))] * 2


def test_a_job_that_is_suspended_as_a_whole_goes_on():
    def work(collective):
        pids = collective.all_gather_object([None] * 2, os.getpid())
        if collective.rank:
            time.sleep(0.3)
            if (child := os.fork()) == 0:
                for action, pause in ((signal.SIGSTOP, 4), (signal.SIGCONT, 0)):
                    for pid in pids:
                        os.kill(pid, action)
                    time.sleep(pause)
                os._exit(0)
            psutil.Process(child).wait()
        return collective.all_reduce(torch.ones(1), timeout=3).item()

    assert on_ranks(work, 2, heartbeat_timeout=2) == [2, 2]


def test_a_rank_in_pdb_is_not_dead():
    def work(collective):
        if collective.rank:
            keyboard, fingers = os.pipe()
            timer = soon(lambda: os.write(fingers, b"continue\n"), 4)
            with open(keyboard) as typed:
                pdb.Pdb(stdin=typed, stdout=io.StringIO()).set_trace()
                assert timer.finished.wait(1), "pdb did not stop"
        return collective.all_reduce(torch.ones(1)).item()

    assert on_ranks(work, 2, heartbeat_timeout=2) == [2, 2]


@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_that_finishes_long_after_the_others(late):
    def work(collective):
        time.sleep(4 * (collective.rank == late))
        return collective.status().failure

    assert on_ranks(work, 3, heartbeat_timeout=2) == [None] * 3


def test_a_forked_worker_does_not_beat_for_its_frozen_rank():
    def work(collective):
        pids = collective.all_gather_object([None] * 2, os.getpid())
        batches = iter(torch.utils.data.DataLoader(torch.ones(8), num_workers=1))
        next(batches)
        if collective.rank:
            os.kill(os.getpid(), signal.SIGSTOP)
        error, _ = error_of(collective.barrier)
        for process in [*psutil.Process(pids[1]).children(), psutil.Process(pids[1])]:
            process.kill()
        return summary(error)

    assert endings_of(work, 2, heartbeat_timeout=2)[0].value == (PeerFailedError, (1,))


def test_a_slow_rank_is_not_dead():
    def work(collective):
        deadline = Deadline(3.0 * collective.rank)
        while deadline.remaining:
            pass
        return collective.all_reduce(torch.ones(1)).item()

    assert on_ranks(work, 2, heartbeat_timeout=2) == [2, 2]


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_rank_that_returns_while_it_is_awaited(leaver):
    def work(collective):
        return collective.rank != leaver and error_of(collective.barrier)[0]

    for error in filter(None, errors := on_ranks(work, 3)):
        assert summary(error) == (PeerFailedError, (leaver,))
        assert "left the job" in str(error)
    assert errors.count(False) == 1


def test_a_group_that_one_member_has_destroyed():
    def work(collective):
        if collective.rank:
            collective.groups.destroy("pair")
            return stay_away(collective)
        return error_of(collective["pair"].barrier)[0]

    error = on_ranks(work, 2, groups={"pair": [0, 1]})[0]
    assert summary(error) == (PeerFailedError, (1,))
    assert "destroyed the group" in str(error)


def test_a_forked_child_cannot_use_or_harm_the_groups():
    def work(collective):
        if (child := os.fork()) == 0:
            refused = "forked" in str(error_of(collective.barrier)[0])
            collective.teardown()
            os._exit(0 if refused else 1)
        return psutil.Process(child).wait(), collective.all_reduce(torch.ones(1)).item()

    assert on_ranks(work, 2) == [(0, 2)] * 2


def test_without_the_check_a_skipped_call_is_still_never_paired():
    def work(collective):
        error_of(lambda: collective.all_reduce(F32, "median"))
        together = collective.all_reduce(torch.ones(1)).item()
        if collective.rank == 1:
            error_of(lambda: collective.all_reduce(F32, "median"))
        return together, summary(error_of(lambda: collective.all_reduce(F32))[0])

    assert on_ranks(work, 3, check=False) == [(3, (MismatchError, (1,)))] * 3


def test_a_rank_that_loses_a_peer_in_torchs_own_call_is_not_blamed():
    def work(collective):
        collective.barrier()
        if collective.rank == 2:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        if collective.rank == 1:
            torch.distributed.recv(F32, 2)
        collective.barrier()

    assert [summary(ending.error) for ending in endings_of(work, 3)[:2]] == [(PeerFailedError, (2,))] * 2


def test_receiving_from_any_sender_ends_when_all_have_left():
    errors = on_ranks(lambda it: it.rank == 1 and summary(error_of(lambda: it.recv(F32))[0]), 3)
    assert errors[1] == (PeerFailedError, (0, 2))


def test_receiving_from_any_sender_does_not_blame_one_that_is_done():
    def work(collective):
        if collective.rank == 2:
            stay_away(collective)
        return collective.rank == 0 and summary(error_of(lambda: collective.recv(F32, timeout=2))[0])

    assert on_ranks(work, 3)[0] == (CollectiveTimeoutError, (2,))


def test_a_forked_child_cannot_abort_its_rank():
    def work(collective):
        if (child := os.fork()) == 0:
            error, _ = error_of(collective.abort)
            os._exit(0 if "forked from a rank" in str(error) else 1)
        return os.waitpid(child, 0)[1], collective.all_reduce(torch.ones(1)).item()

    assert on_ranks(work, 2) == [(0, 2)] * 2
