"""Plain torch, without the package, behaves on the simulator as on GPUs. On real GPUs these tests check that claim."""

import ctypes
import faulthandler
import functools
import multiprocessing
import signal
import threading
import time
from concurrent.futures import Future, wait

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from gpus import IS_SIMULATED, contexts, device_of, fail_nccl, host_waits, needs_simulator
from harness import FOREVER, die, endings_of_processes, error_of, event, in_processes

from fabric_pg._process.clock import Deadline

pytestmark = pytest.mark.nccl

# A call that has not ended after this many seconds counts as hanging. One that should end gets far longer.
HANG, PATIENCE = 1.5, 30
# In float32 elements, and more than real NCCL buffers too.
LARGE = 1 << 23
NCCL_SUCCESS, NCCL_SYSTEM_ERROR, NCCL_REMOTE_ERROR = 0, 2, 6
WRONG_VALUE, HANGS = "ends with a wrong value and no error", "hangs"


def start(call):
    """Run `call` on this rank's GPU, on a thread that may hang for good."""
    future, device = Future(), torch.cuda.current_device()

    def run():
        torch.cuda.set_device(device)
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def hangs(future):
    return not wait([future], HANG).done


def connect(rank):
    """Open the world and make its communicator, as Lightning does."""
    torch.cuda.set_device(device := device_of(rank))
    dist.init_process_group("nccl", device_id=device)
    dist.all_reduce(total := torch.ones(1, device=device))
    assert total.item() == dist.get_world_size()


def on_plain_ranks(fn, size):
    """No rank exits before all have returned, since its peers could notice that."""
    everyone = multiprocessing.get_context("fork").Barrier(size)

    def main(rank):
        connect(rank)
        try:
            return fn(rank)
        finally:
            everyone.wait(FOREVER)

    return in_processes(main, size)


def backend():
    return dist.group.WORLD._get_backend(torch.device("cuda"))


def is_nccl2():
    return backend().name() == "nccl2"


def call_nccl(function, *arguments):
    """On the world's communicator, past torch."""
    library = ctypes.CDLL(None if IS_SIMULATED else "libnccl.so.2")
    assert getattr(library, function)(ctypes.c_void_p(backend()._comm_ptr()), *arguments) == NCCL_SUCCESS


def async_error():
    call_nccl("ncclCommGetAsyncError", ctypes.byref(error := ctypes.c_int()))
    return error.value


def keep_busy(seconds):
    # It counts cycles. The simulated clock has 1 GHz, and real ones up to twice that.
    torch.cuda._sleep(int(seconds * 1e9))


@pytest.fixture
def no_watchdog(monkeypatch):
    """Otherwise the old backend ends a process whose communicator has an error."""
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    monkeypatch.setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "10")


def abort_on_a_thread_each(older, newer):
    for group in (newer, older):
        start(group.abort)
        time.sleep(0.2)


def abort_one_after_the_other(older, newer):
    newer.abort()
    older.abort()


def shut_down(older, newer):
    older.shutdown()


def abort_through_torch(older, newer):
    dist.distributed_c10d._abort_process_group()


# `on_an_h100` was measured with torch 2.11's old backend and NCCL 2.28. The simulated abort is modelled on those
# measurements, so agreement is no prediction. `with_nccl2` has been seen on the simulator only.
@pytest.mark.parametrize(
    ("rescue", "on_an_h100", "with_nccl2"),
    [
        # The two groups share a mutex, which nccl2 holds while the first abort waits for the other group's kernel.
        (abort_on_a_thread_each, WRONG_VALUE, HANGS),
        (abort_one_after_the_other, HANGS, HANGS),
        (shut_down, HANGS, HANGS),
        (abort_through_torch, HANGS, HANGS),
    ],
    ids=["thread-each", "one-after-the-other", "shutdown", "abort_process_group"],
)
def test_a_rank_that_is_stuck_in_two_groups(rescue, on_an_h100, with_nccl2):
    def main(rank):
        older, newer = dist.group.WORLD, dist.new_group()
        dist.all_reduce(total := torch.ones(1, device="cuda"), group=newer)
        assert total.item() == 2
        if rank == 1:
            return
        for group in (older, newer):
            dist.all_reduce(total, group=group)
        expected = with_nccl2 if is_nccl2() else on_an_h100
        reading = start(total.item)
        time.sleep(0.3)
        assert not reading.done()
        start(lambda: rescue(older, newer))
        if expected == HANGS:
            assert hangs(reading)
        else:
            assert reading.result(PATIENCE) != 8

    on_plain_ranks(main, 2)


def test_the_host_runs_ahead_of_the_gpu():
    def main(rank):
        x = torch.ones(4, device=device_of(rank))
        assert (x * 2).sum().item() == 8
        keep_busy(2)
        total = (x * 3).sum()
        return torch.cuda.current_stream().query(), total.item()

    assert in_processes(main, 1) == [(False, 12)]


@needs_simulator
def test_only_calls_that_block_count_as_host_waits():
    def main(rank):
        x = torch.ones(4, device=device_of(rank))

        def waits_of(call):
            before = host_waits()
            call()
            return host_waits() - before

        blocking = [x[0].item, x.cpu, x.nonzero, torch.cuda.synchronize, lambda: torch.ones(1).cuda()]
        others = [x.sum, torch.cuda.current_stream().query, lambda: x.to("cpu", non_blocking=True)]
        return [list(map(waits_of, calls)) for calls in (blocking, others)]

    assert in_processes(main, 1) == [[[1] * 5, [0] * 3]]


def test_a_context_is_made_only_on_the_gpu_in_use():
    def main(rank):
        before = contexts()
        torch.cuda.set_device(device := device_of(rank))
        torch.ones(1, device=device).item()
        return before, contexts() - {device.index}, len(contexts())

    assert in_processes(main, 2) == [(set(), set(), 1)] * 2


def test_the_host_cannot_read_device_memory():
    def main(rank):
        faulthandler.disable()
        return ctypes.string_at(torch.ones(1, device=device_of(rank)).data_ptr(), 4)

    assert f"exit code {-signal.SIGSEGV}" in str(endings_of_processes(main, 1)[0].error)


FAILING_OPERATORS = {
    "embedding": lambda table, index: F.embedding(index, table),
    "index": lambda table, index: table[index],
    "assert_async": lambda table, index: torch._assert_async(table[0, 0]),
}


@pytest.mark.parametrize("busy_seconds", [0, 0.5], ids=["idle", "busy"])
@pytest.mark.parametrize("operator", FAILING_OPERATORS)
def test_a_device_side_assert_raises_in_every_later_call(operator, busy_seconds):
    def main(rank):
        table, index = torch.zeros(3, 2, device=device_of(rank)), torch.tensor([3], device="cuda")
        stream, pinned = torch.cuda.current_stream(), torch.ones(3, 2).pin_memory()
        earlier = stream.record_event()
        if busy_seconds:
            keep_busy(busy_seconds)
        FAILING_OPERATORS[operator](table, index)
        if busy_seconds:
            pinned.copy_(table, non_blocking=True)
        calls = [torch.cuda.synchronize, stream.query, earlier.query, table.cpu, table[0, 0].item, table.neg_]
        for call in calls:
            with pytest.raises(RuntimeError, match="device-side assert triggered"):
                call()
        return pinned.unique().tolist()

    assert in_processes(main, 1) == [[1]]


def test_a_mistake_that_the_host_can_see_raises_at_once_and_spoils_nothing():
    def main(rank):
        x = torch.ones(2, 3, device=device_of(rank))
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            x @ x
        with pytest.raises(IndexError, match="Dimension out of range"):
            x.sum(5)
        return x.sum().item()

    assert in_processes(main, 1) == [6]


@pytest.mark.usefixtures("no_watchdog")
def test_nccl_does_not_run_after_a_device_side_assert(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0")

    def main(rank):
        total, zero = torch.ones(1, device="cuda"), torch.zeros((), device="cuda")
        if rank == 0:
            keep_busy(0.5)
            torch._assert_async(zero)
        dist.all_reduce(total)
        if rank == 0:
            return "device-side assert" in str(error_of(total.item)[0])
        return hangs(start(total.item))

    assert on_plain_ranks(main, 2) == [True, True]


def exchange_in_a_ring(length):
    """In one ncclGroup, with the send first."""
    rank, size = dist.get_rank(), dist.get_world_size()
    own, taken = torch.full([length], float(rank), device="cuda"), torch.empty(length, device="cuda")
    calls = [dist.P2POp(dist.isend, own, (rank + 1) % size), dist.P2POp(dist.irecv, taken, (rank - 1) % size)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    return taken[-1].item()


def test_the_messages_of_one_group_connect_and_run_together():
    assert on_plain_ranks(lambda rank: exchange_in_a_ring(LARGE), 3) == [2, 0, 1]


def test_a_ring_in_which_all_send_first_deadlocks_unless_the_messages_are_small():
    def send_first(rank, length):
        dist.send(torch.full([length], float(rank), device="cuda"), (rank + 1) % 3)
        dist.recv(taken := torch.empty(length, device="cuda"), (rank - 1) % 3)
        return taken[-1].item()

    def main(rank):
        exchange_in_a_ring(1)
        return send_first(rank, 1), hangs(start(lambda: send_first(rank, LARGE)))

    assert on_plain_ranks(main, 3) == [(2, True), (0, True), (1, True)]


@pytest.mark.parametrize("early", [0, 1], ids=["send", "recv"])
def test_only_the_first_message_blocks_the_host_until_the_peer_comes(early):
    may_come = [event(), event()]

    def main(rank):
        message = torch.full([1], 7.0 - rank, device="cuda")
        call = functools.partial(dist.recv if rank else dist.send, message, 1 - rank)
        if rank == early:
            first = start(call)
            assert hangs(first)
            may_come[0].set()
            first.result(PATIENCE)
            start(call).result(PATIENCE)
            may_come[1].set()
        else:
            for permission in may_come:
                assert permission.wait(PATIENCE)
                call()
        return message.item()

    assert on_plain_ranks(main, 2) == [7, 7]


@pytest.mark.parametrize("way", ["abort", "revoke"])
def test_a_host_that_waits_to_connect_can_be_freed(way):
    def main(rank):
        if rank == 1:
            return
        receiving = start(lambda: dist.recv(torch.ones(1, device="cuda"), 1))
        assert hangs(receiving)
        if way == "abort":
            start(dist.group.WORLD.abort)
            if not is_nccl2():
                assert "NCCL" in str(receiving.exception(PATIENCE))
                return
            # nccl2's abort does not get as far as NCCL: it needs a mutex that the waiting call holds.
            assert hangs(receiving)
        call_nccl("ncclCommRevoke", 0)
        assert "NCCL" in str(receiving.exception(PATIENCE))

    on_plain_ranks(main, 2)


@pytest.mark.usefixtures("no_watchdog")
def test_a_dead_peer_is_reported_only_over_a_network(either_link):
    def main(rank):
        connect(rank)
        if rank == 1:
            time.sleep(0.5)
            die()
        dist.all_reduce(total := torch.ones(1, device="cuda"))
        reading = start(total.item)
        Deadline(PATIENCE if either_link == "network" else 2 * HANG).poll_until(async_error)
        return async_error(), reading.done()

    ending = endings_of_processes(main, 2)[0]
    assert ending.value == (NCCL_REMOTE_ERROR if either_link == "network" else NCCL_SUCCESS, False), ending.trace


def test_making_a_communicator_waits_for_a_dead_peer():
    def main(rank):
        torch.cuda.set_device(device := device_of(rank))
        store, _, size = next(dist.rendezvous("env://"))
        if rank == 1:
            die()
        arguments = {"store": store, "rank": rank, "world_size": size, "device_id": device}
        return hangs(start(lambda: dist.init_process_group("nccl", **arguments)))

    assert endings_of_processes(main, 2)[0].value is True


@needs_simulator
@pytest.mark.usefixtures("no_watchdog")
def test_a_communicator_can_be_made_to_fail_while_its_peers_live():
    def main(rank):
        if rank == 0:
            fail_nccl()
            return async_error()
        dist.all_reduce(total := torch.ones(1, device="cuda"))
        assert hangs(start(total.item))
        return async_error()

    assert on_plain_ranks(main, 2) == [NCCL_SYSTEM_ERROR, NCCL_SUCCESS]
