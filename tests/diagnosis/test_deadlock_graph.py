"""From the ranks' reports to a deadlock. No rank runs here."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from fabric_pg._control.tracker import OpTracker, PendingOp
from fabric_pg._diagnosis import deadlocks
from fabric_pg._transports.protocol import Call

_starts = itertools.count()


def op(group, peers=(0, 1), name="all_reduce", number=1, terms=(), **fields):
    fields = fields if "holds_stream" in fields else {"thread": 1, **fields}
    return PendingOp(
        group, group, Call(name, terms, number=number), peers, 1, started=next(_starts), is_foreign=True, **fields
    )


def message(name, peer, data="float32[1]", **fields):
    return op("world", (peer,), name, None, (data,), **fields)


def reports(*pending, ended=()):
    trackers = [OpTracker() for _ in pending]
    for tracker, ops in zip(trackers, pending, strict=True):
        for each in ops:
            tracker.begin(each)
    for rank, each in ended:
        trackers[rank].begin(each), trackers[rank].end(each)
    return {rank: tracker.report() for rank, tracker in enumerate(trackers)}


def test_a_rank_with_a_free_thread_breaks_a_cycle():
    cycle = reports([op("a")], [op("b")])
    assert (set(deadlocks.find(cycle)), deadlocks.find(cycle, frozenset([1]))) == ({0, 1}, {})


def test_a_rank_is_stuck_only_if_all_its_threads_are():
    assert deadlocks.find(reports([op("a"), op("c", (0, 2), thread=2)], [op("b")], [])) == {}


def test_a_receive_from_any_source_is_stuck_only_if_all_its_peers_are():
    receive = op("world", (1, 2), "recv", None, ("float32[1]",))
    assert deadlocks.find(reports([receive], [op("a")], [])) == {}
    assert set(deadlocks.find(reports([receive], [op("a")], [op("b", (0, 2))]))) == {0, 1, 2}


def test_a_message_that_is_on_its_way_is_no_deadlock():
    assert deadlocks.find(reports([message("send", 1)], [message("recv", 0)])) == {}
    waits = [[op("a")], [message("recv", 0)]]
    assert deadlocks.find(reports(*waits, ended=[(0, message("send", 1))])) == {}
    assert set(deadlocks.find(reports(*waits))) == {0, 1}


def test_messages_differ_only_if_neither_has_a_match():
    send, receive = message("send", 1), message("recv", 0, "int32[1]")
    assert set(deadlocks.find_unlike_messages(reports([send], [receive]))) == {0, 1}
    assert deadlocks.find_unlike_messages(reports([send], [receive, message("recv", 0, thread=None)])) == {}


def test_a_stream_that_waits_does_not_stop_its_host():
    assert deadlocks.find(reports([op("a", holds_stream=True)], [op("b")])) == {}
    assert set(deadlocks.find(reports([op("a", holds_stream=True)], [op("b", holds_stream=True)]))) == {0, 1}


GROUPS = {"a": (0, 1), "b": (1, 2), "c": (0, 2), "d": (0, 1, 2)}


@given(st.tuples(*(st.permutations([name for name, ranks in GROUPS.items() if rank in ranks]) for rank in range(3))))
def test_streams_are_deadlocked_just_if_they_cannot_be_run_to_their_end(orders):
    queues = [list(order) for order in orders]
    while ready := [name for name, ranks in GROUPS.items() if all(queues[rank][:1] == [name] for rank in ranks)]:
        for rank in GROUPS[ready[0]]:
            del queues[rank][0]
    pending = [[op(name, GROUPS[name], holds_stream=True) for name in order] for order in orders]
    assert bool(deadlocks.find(reports(*pending))) == any(queues)
