"""`send` and `recv`, through shared memory and over Gloo."""

import os
import random
import struct
import tempfile
import threading
import time

import pytest
import torch
from harness import die, endings_of, error_of, fake, on_ranks, stay_away

from fabric_pg import CollectiveTimeoutError, MismatchError, PeerFailedError
from fabric_pg._process.clock import Deadline
from fabric_pg._transports.p2p import progress
from fabric_pg._transports.shm import native

pytestmark = pytest.mark.usefixtures("either_transport")


def content(length, seed):
    return torch.randint(256, [length], dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


@pytest.mark.both_transports
def test_every_length_around_the_limits_arrives_whole():
    lengths = [0, 1, *(limit + step for limit in (16 << 10, 64 << 10, 130 << 10, 256 << 10) for step in (-33, 0, 1))]

    def work(collective):
        rank = collective.rank
        for seed, length in enumerate([*lengths, 5_000_001] * 2):
            if rank == seed % 3:
                collective.send(content(length, seed), (rank + 1) % 3)
            elif rank == (seed + 1) % 3:
                received = collective.recv(torch.empty(length, dtype=torch.uint8), (rank - 1) % 3)
                assert torch.equal(received, content(length, seed)), length

    on_ranks(work, 3)


@pytest.mark.both_transports
def test_random_traffic_keeps_its_order_within_each_pair_and_tag():
    draw = random.Random(0)
    lengths = [draw.choice([1, 100, 20_000, 300_000]) for _ in range(5)]
    messages = [(*draw.sample(range(3), 2), draw.randrange(5), seed) for seed in range(300)]

    def work(collective):
        rank, works = collective.rank, []
        # Each rank takes the tags in an order of its own.
        for sender, receiver, tag, seed in sorted(messages, key=lambda message: (message[2] + rank) % 5):
            data = content(lengths[tag], seed)
            if rank == sender:
                works.append((collective.send(data, receiver, tag, async_op=True), None))
            elif rank == receiver:
                works.append((collective.recv(torch.empty_like(data), sender, tag, async_op=True), data))
        random.Random(rank).shuffle(works)
        return all(work.wait() is None if data is None else torch.equal(work.wait(), data) for work, data in works)

    assert on_ranks(work, 3) == [True] * 3


@pytest.mark.both_transports
def test_any_source_takes_each_message_once_also_from_a_rank_that_it_has_never_talked_to():
    def work(collective):
        if collective.rank != 1:
            return [collective.send(torch.tensor([collective.rank, turn]), 1, tag=7) for turn in range(20)] and None
        return [collective.recv(torch.empty(2, dtype=torch.int64), tag=7).tolist() for _ in range(60)]

    received = on_ranks(work, 4)[1]
    assert sorted(received, key=lambda pair: pair[0]) == [[rank, turn] for rank in (0, 2, 3) for turn in range(20)]


@pytest.mark.both_transports
def test_a_thousand_pending_messages_share_their_threads_and_move_with_nobody_waiting():
    def work(collective):
        call, peer = collective.recv if collective.rank else collective.send, 1 - collective.rank
        tensors = [torch.full([1 + index % 2 * 9000], index * peer) for index in range(1000)]
        before = threading.active_count()
        time.sleep(0.2 * collective.rank)
        works, most = [call(tensor, peer, async_op=True) for tensor in tensors], threading.active_count()
        while not works[-1].is_completed():
            most = max(most, threading.active_count())
            time.sleep(0.005)
        for work in works:
            work.wait()
        return most - before <= 3, [tensor[-1].item() for tensor in tensors] == list(range(1000))

    assert on_ranks(work, 2) == [(True, True)] * 2


@pytest.mark.parametrize("first", ["send", "recv"])
def test_a_message_ends_although_later_ones_fill_the_pipe(first):
    def work(collective):
        if collective.rank == 0:
            ahead = getattr(collective, first)(torch.ones(1), 1, tag=1, async_op=True)
            Deadline(30).poll_until(ahead.is_completed if first == "recv" else lambda: True)
            works = [collective.send(torch.ones(4000), 1, async_op=True) for _ in range(60)]
            ahead.wait()
            collective.barrier()
            return [work.wait() for work in works].count(None)
        (collective.recv if first == "send" else collective.send)(torch.ones(1), 0, tag=1)
        collective.barrier()
        return sum(collective.recv(torch.zeros(4000), 0)[-1].item() for _ in range(60))

    assert on_ranks(work, 2) == [60, 60]


def test_an_error_on_the_thread_that_moves_messages_fails_the_job():
    def work(collective):
        if collective.rank == 0:
            fake(progress._AnyOf, lambda messages: 1 / 0)
            collective.recv(torch.zeros(1), 1, async_op=True)
        stay_away(collective)
        collective.barrier()

    assert all("rank 0" in (text := str(it.error)) and "ZeroDivisionError" in text for it in endings_of(work, 2))


def test_groups_do_not_take_each_others_messages():
    def work(collective):
        groups = [collective["world"], collective["reversed"]]
        if collective.rank == 0:
            works = [group.send(torch.tensor(index), 1, async_op=True) for index, group in enumerate(groups)]
            return [work.wait() for work in works]
        return [group.recv(torch.tensor(-1), 0).item() for group in reversed(groups)]

    assert on_ranks(work, 2, groups={"reversed": [1, 0]})[1] == [1, 0]


def test_threads_exchange_messages_side_by_side():
    def work(collective):
        def rally(tag):
            ball, peer = torch.tensor(0), 1 - collective.rank
            for turn in range(200):
                collective.send(ball + 1, peer, tag) if turn % 2 == peer else collective.recv(ball, peer, tag)
            totals[tag] = ball.item()

        totals, threads = {}, [threading.Thread(target=rally, args=(tag,)) for tag in range(3)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        return totals

    assert on_ranks(work, 2) == [dict.fromkeys(range(3), 199), dict.fromkeys(range(3), 200)]


def exchange(group, tensor, **options):
    return group.recv(tensor, 0, **options) if group.rank else group.send(tensor, 1, **options)


@pytest.mark.both_transports
def test_a_replayed_message_that_differs_writes_nothing_and_shows_both_lines():
    def work(collective):
        for length in (2, 2, 3):
            exchange(collective, torch.zeros(length))
        tensor = torch.full([2 + collective.rank], float(collective.rank))
        error, _ = error_of(lambda: exchange(collective, tensor))
        return type(error), str(error), tensor.unique().tolist(), collective._comm().plan_cache.totals()[0]

    line = f"test_messages.py:{exchange.__code__.co_firstlineno + 1}"
    for rank, (kind, message, values, replayed) in enumerate(on_ranks(work, 2)):
        assert (kind, values, replayed, message.count(line)) == (MismatchError, [rank], 3, 2), message
        assert "send(float32[2], dst=1)" in message
        assert "recv(float32[3], src=0)" in message


@pytest.mark.both_transports
def test_messages_that_differ_both_ways_fail_the_job_with_nobody_waiting():
    def work(collective):
        peer, length = 1 - collective.rank, 3 + collective.rank
        exchange(collective, torch.zeros(1))
        receive = collective.recv(torch.empty(length), peer, async_op=True)
        collective.barrier()
        # So that both offers are on their way before either is refused.
        with collective._comm().cpu.channel.mailbox._lock:
            collective.send(torch.ones(length), peer, async_op=True)
            time.sleep(0.2)
        assert Deadline(10).poll_until(receive.is_completed)
        receive.wait()

    for ending in endings_of(work, 2):
        assert isinstance(ending.error, MismatchError), ending.trace
        assert "disagree on a point-to-point call" in str(ending.error)


def test_a_deadlock_of_messages_shows_their_tags_and_says_what_pairs():
    for ending in endings_of(lambda it: exchange(it, torch.zeros(1), tag=it.rank + 1), 2):
        for part in ("dst=1, tag=1)", "src=0, tag=2)", "use `sendrecv`"):
            assert part in str(ending.error)


def test_a_replayed_message_has_its_deadline():
    def work(collective):
        for _ in range(2):
            exchange(collective, torch.zeros(2), timeout=2)
        return stay_away(collective) if collective.rank else exchange(collective, torch.zeros(2), timeout=2)

    error = endings_of(work, 2)[0].error
    assert (type(error), error.ranks) == (CollectiveTimeoutError, (1,))


@pytest.mark.both_transports
@pytest.mark.parametrize("fault", ["destroys the group", "leaves", "dies"])
def test_a_first_message_to_a_rank_that_has_gone_names_it(fault):
    def work(collective):
        group = collective["all"]
        if collective.rank == 1:
            time.sleep(0.3)
            group.recv(torch.zeros(1), 2)
        if collective.rank == 2 and fault != "destroys the group":
            return die() if fault == "dies" else None
        if collective.rank == 2:
            group.teardown()
        return stay_away(collective)

    error = endings_of(work, 3, groups={"all": [0, 1, 2]})[1].error
    assert (type(error), error.ranks) == (PeerFailedError, (2,)), error


def test_nonsense_in_a_pipe_stays_within_it(either_transport):
    """The sanitizers see more of this than the margins do."""
    draw, errors = random.Random(0), 0
    for _ in range(200):
        with tempfile.TemporaryFile() as file:
            file.truncate(2 * native.REGION_BYTES)
            with open(f"/proc/self/fd/{file.fileno()}", "r+b") as again:
                writer, reader = (
                    native.Pipes(native.Link(it.fileno(), rank, 2)) for rank, it in enumerate((file, again))
                )
            writer.put(1, b"marker")
            frame = os.pread(file.fileno(), native.REGION_BYTES, native.REGION_BYTES).index(b"marker")
            # The frame's length, and the two counters.
            place = native.REGION_BYTES + frame - draw.choice([4, 132, 260])
            os.pwrite(file.fileno(), struct.pack("=I", draw.choice([0, 3, 11, 1 << 19, draw.getrandbits(32)])), place)
            target = torch.ones(1000 + 128, dtype=torch.uint8)
            try:
                reader.take(0)
                reader.read(0, target.data_ptr() + 64, 1000)
                writer.write(1, target.data_ptr() + 64, 1000)
            except ConnectionError:
                errors += 1
            assert target[:64].all()
            assert target[-64:].all()
    assert 0 < errors < 200
