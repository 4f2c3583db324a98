"""From the ranks' reports to the ranks at fault. No rank runs here."""

import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabric_pg import CollectiveTimeoutError, MismatchError, PeerFailedError
from fabric_pg._diagnosis import blame, stalls
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._transports.protocol import NOWHERE, Call


def call(number=1, peers=(0, 1, 2, 3), key="world", op="barrier", **fields):
    record = {"group": key, "key": key, "op": op, "call": f"{op}()", "source": "train.py:1", "number": number}
    record |= {"api": "", "moment": NOWHERE, "is_foreign": False}
    return record | {"peers": list(peers), "blocking": True, "needs_one_peer": False} | fields


def report(*pending, entered=None, **fields):
    entered = {"world": 0, **{op["key"]: op["number"] or 0 for op in pending}, **(entered or {})}
    defaults = {"answers": 1, "has_left": False, "has_finished": False, "error": None, "line": "", "moment": NOWHERE}
    return defaults | {"entered": entered, "pending": list(pending)} | fields


def test_a_timeout_blames_the_ranks_that_have_not_arrived():
    reports = {0: report(call()), 1: report(call()), 2: report(line="load.py:7")}
    cause = stalls.for_timeout(0, call(), 30, reports)
    assert (cause.reason, cause.ranks, type(cause.error())) == (Reason.TIMEOUT, (2, 3), CollectiveTimeoutError)
    assert "load.py:7" in cause.message


def test_a_timeout_blames_the_end_of_a_chain_and_not_its_links():
    first, second = call(peers=[0, 1], key="a"), call(peers=[1, 2], key="b")
    reports = {0: report(first), 1: report(second, entered={"a": 0}), 2: report(entered={"b": 0})}
    assert stalls.for_timeout(0, first, 30, reports).ranks == (2,)


def test_a_cycle_is_a_deadlock_and_spares_the_rank_that_only_waits_for_it():
    waits = {0: call(peers=[0, 1], key="a"), 1: call(peers=[1, 2], key="b"), 2: call(peers=[1, 2], key="c")}
    cause = stalls.for_timeout(0, waits[0], 30, {rank: report(op) for rank, op in waits.items()})
    assert (cause.reason, cause.ranks) == (Reason.DEADLOCK, (1, 2))


def test_of_a_cycle_the_rank_in_another_call_is_at_fault():
    reports = {rank: report(call()) for rank in range(3)} | {3: report(call(key="other"))}
    assert stalls.for_timeout(0, call(), 30, reports).ranks == (3,)


def test_nobody_is_blamed_if_all_have_arrived():
    assert stalls.for_timeout(0, call(), 30, {rank: report(call()) for rank in range(4)}).ranks == ()


def test_only_a_rank_that_left_without_making_the_call_is_blamed():
    error = {"summary": "KeyError: 'batch'", "traceback": ""}
    reports = {1: report(entered={"world": 1}, has_left=True), 2: report(), 3: report(has_left=True, error=error)}
    cause = blame.for_departure(0, call(), reports)
    assert (cause.reason, cause.ranks, cause.is_loss) == (Reason.LEFT_RAISING, (3,), True)
    assert "KeyError: 'batch'" in cause.message
    assert blame.for_departure(0, call(), reports | {3: report()}) is None


def test_a_receive_from_any_source_needs_only_one_peer_to_stay():
    receive = call(None, peers=[1, 2], op="recv", needs_one_peer=True)
    assert blame.for_departure(0, receive, {1: report(has_left=True), 2: report()}) is None
    assert blame.for_departure(0, receive, {rank: report(has_left=True) for rank in (1, 2)}).ranks == (1, 2)


@pytest.mark.parametrize(
    ("last", "reason", "ranks"),
    [
        (None, Reason.DISCONNECTED, (3,)),
        (report(has_left=True), Reason.LEFT, (3,)),
        (report() | {"entered": {}}, Reason.GROUP_DESTROYED, (3,)),
        (report(call()), Reason.CONNECTION_LOST, ()),
    ],
)
def test_a_broken_connection(last, reason, ranks):
    reports = {rank: report(call()) for rank in range(3)} | ({} if last is None else {3: last})
    cause = blame.for_broken_connection(0, call(), reports, "reset by peer")
    assert (cause.reason, cause.ranks, type(cause.error())) == (reason, ranks, PeerFailedError)


def test_other_members_for_a_group_are_a_mismatch_only_once_that_is_certain():
    opening, declared = call(0, peers=[0, 1], key="new", op="create"), {0: [0, 1], 1: [1, 2]}
    reports = {0: report(opening), 1: report()}
    assert blame.for_unopenable_group(0, opening, declared, reports, is_overdue=False) is None
    assert blame.for_unopenable_group(0, opening, declared, reports, is_overdue=True).reason is Reason.MEMBERS_DIFFER


@given(st.lists(st.sampled_from("abc"), min_size=2, max_size=40))
def test_a_mismatch_blames_the_minority_or_on_a_tie_all(terms):
    if len(set(terms)) == 1:
        terms.append("d")
    cause = blame.for_mismatch("dp", {rank: Call("sum", (term,), number=7) for rank, term in enumerate(terms)}, [])
    winners = [term for term in set(terms) if terms.count(term) == max(map(terms.count, terms))]
    expected = [rank for rank, term in enumerate(terms) if len(winners) > 1 or term not in winners]
    assert (list(cause.ranks), type(cause.error()), cause.is_final) == (expected, MismatchError, True)
    assert Cause.decode(cause.encode()).message == cause.message


def test_a_message_stays_short_with_many_ranks_and_long_values():
    calls = {rank: Call("sum", (str(rank) * 10_000,), number=1) for rank in range(1000)}
    assert len(blame.for_mismatch("dp", calls, range(1000)).message) < 20_000


def test_a_cause_gives_the_same_error_after_its_way_through_the_store():
    reports = {0: report(call()), 1: report(call(peers=[1, 2], key="b")), 2: report(line="load.py:7")}
    for cause in (stalls.for_timeout(0, call(), 30, reports), blame.for_exception(1, KeyError("{batch}"))):
        own, theirs = cause.error(), Cause.decode(cause.encode()).error()
        assert (type(own), str(own), own.ranks, own.group) == (type(theirs), str(theirs), theirs.ranks, theirs.group)


def test_no_two_reasons_have_merged_and_every_template_parses():
    assert len(Reason.__members__) == len(Reason)
    assert all(list(string.Formatter().parse(reason.template)) for reason in Reason)


def test_a_cause_takes_a_few_bytes_for_each_rank():
    waiting = call(peers=range(8192))
    reports = {rank: report(line=f"a_long_file_name.py:{rank}") for rank in range(8192)} | {0: report(waiting)}
    assert len(stalls.for_timeout(0, waiting, 30, reports).encode()) < 15 * 8192
