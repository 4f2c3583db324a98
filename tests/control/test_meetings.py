"""What the ranks tell each other through the store stays small in a large job."""

import time

import pytest
import torch
import torch.distributed as dist
from harness import endings_of
from hypothesis import given
from hypothesis import strategies as st

from fabric_pg._control.rank_lists import pack_ranks, unpack_ranks
from fabric_pg._control.store import ControlStore
from fabric_pg._control.tracker import OpTracker, PendingOp


@given(st.lists(st.integers(0, 50), unique=True))
def test_a_list_of_ranks_comes_back_in_its_order(ranks):
    assert unpack_ranks(pack_ranks(ranks)) == ranks


def test_a_regular_group_takes_a_few_bytes():
    assert (pack_ranks(range(16_384)), pack_ranks(range(3, 16_384, 8))) == ("0:1:16384", "3:8:2048")


def test_a_report_does_not_grow_with_the_job():
    store, tracker = dist.HashStore(), OpTracker()
    tracker.begin(PendingOp.on_world("key", "barrier", 16_384, 1))
    ControlStore(store, "job", 5).report(tracker.report())
    assert len(store.get("job/report/5")) < 1000
    assert ControlStore(store, "job", 0).reports([5])[5]["pending"][0]["peers"] == list(range(16_384))


@pytest.mark.parametrize(
    ("value_of", "most_bytes"),
    [
        (lambda rank: "create on nccl", 100),
        (lambda rank: [f"host-{rank // 8}", 5000 + rank * 7, "the same" * 50], 16_000),
    ],
    ids=["alike", "a process each"],
)
def test_a_meeting_of_a_thousand_is_read_in_few_bytes_and_leaves_nothing(value_of, most_bytes):
    store, size = dist.HashStore(), 1024
    clients = [ControlStore(store, "job", rank) for rank in range(size)]
    for rank in reversed(range(size)):
        assert clients[0].collect("meeting", size) == {}
        clients[rank].arrive("meeting", value_of(rank), size)
    assert len(store.get("job/meeting/minutes")) < most_bytes
    store.add("job/meeting/read", size - 1)
    assert clients[7].collect("meeting", size) == {rank: value_of(rank) for rank in range(size)}
    assert store.num_keys() == 0


def test_a_meeting_ends_although_the_last_to_arrive_writes_no_minutes():
    def work(collective):
        if collective.rank:
            ControlStore._write_minutes = lambda self, meeting: None
            collective.recv(torch.zeros(1), 0)
            time.sleep(0.2)
        else:
            collective.send(torch.zeros(1), 1)
        return collective._runtime.current.exchange("test", collective.rank)

    assert [ending.value for ending in endings_of(work, 2)] == [{0: 0, 1: 1}] * 2
