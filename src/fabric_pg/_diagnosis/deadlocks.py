"""Finds the ranks that can never go on, however long they wait.

Each rank has a host and a GPU stream, and either can wait for a call. What can be shown to finish is struck out, until
only that is left which waits for itself.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from fabric_pg._diagnosis import blame
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.positions import tabulate
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._diagnosis.records import CallRecord, OpRecord, Reports
from fabric_pg._diagnosis.stalls import outliers

# By rank, the call in which it is stuck.
Deadlock = dict[int, OpRecord]


class _Wait(NamedTuple):
    """A host, a stream or a call, with the others of these that it waits for."""

    needs: set[Hashable]
    needs_only_one: bool = False


def find(reports: Reports, free_ranks: frozenset[int] = frozenset()) -> Deadlock:
    """Empty if there is none. The hosts of `free_ranks` may yet make any call, on another thread."""
    waits, calls = _graph(reports, free_ranks)
    while finishing := [node for node, wait in waits.items() if _can_finish(wait, waits)]:
        for node in finishing:
            del waits[node]
    # A rank that only waits for the cycle is not at fault, unless it is in a call that is part of the cycle.
    while bystanders := waits.keys() - {other for wait in waits.values() for other in wait.needs}:
        for node in bystanders:
            del waits[node]
    stuck: Deadlock = {}
    for rank, node, call in calls:
        if node in waits:
            stuck.setdefault(rank, call)
    return stuck


def find_unlike_messages(reports: Reports) -> Deadlock:
    """A `send` and a `recv` that wait for each other, and differ. No other thread could put that right."""
    for rank, report in reports.items():
        for call in report["pending"]:
            if call["op"] == "send" and _waits_in_vain(rank, call, reports):
                for other in _counterparts(rank, call, reports):
                    if _waits_in_vain(call["peers"][0], other, reports):
                        return {rank: call, call["peers"][0]: other}
    return {}


def is_unchanged(before: Deadlock, after: Deadlock) -> bool:
    """Reports are not written at one instant. Two roll calls that find the same calls show that they overlap."""
    return bool(after) and all(rank in before and before[rank]["started"] == after[rank]["started"] for rank in after)


def for_deadlock(stuck: Deadlock, reports: Reports) -> Cause:
    """`reports` are full ones."""
    calls = {rank: _record(call, reports, rank) for rank, call in stuck.items()}
    earlier = {rank: _before(call, reports[rank]["recent"]) for rank, call in calls.items()}
    facts, first = {"positions": tabulate(calls, earlier)}, stuck[min(stuck)]
    return Cause(Reason.DEADLOCKED, tuple(outliers(sorted(stuck), stuck)), facts, first["group"], first["op"])


def for_unlike_messages(pair: Deadlock) -> Cause:
    values, sources = ({rank: call[field] for rank, call in pair.items()} for field in ("call", "source"))
    return blame.for_disagreement(Reason.P2P_DIFFERS, values, pair[min(pair)]["group"], "send", sources)


def _record(call: OpRecord, reports: Reports, rank: int) -> CallRecord:
    """Our own calls do not note where they are made, but their rank is still there."""
    moment = call["moment"] if call["is_foreign"] else reports[rank]["moment"]
    source = call["source"] or reports[rank]["line"]
    return CallRecord(
        group=call["group"], number=call["number"], call=call["call"], api=call["api"], moment=moment, source=source
    )


def _before(call: CallRecord, recent: list[CallRecord]) -> list[CallRecord]:
    return list(itertools.takewhile(lambda other: other != call, recent))


def _can_finish(wait: _Wait, waits: dict[Hashable, _Wait]) -> bool:
    return not wait.needs <= waits.keys() if wait.needs_only_one else wait.needs.isdisjoint(waits)


def _graph(
    reports: Reports, free_ranks: frozenset[int]
) -> tuple[dict[Hashable, _Wait], list[tuple[int, Hashable, OpRecord]]]:
    """What is not in it waits for nothing. Also gives each rank's calls with their nodes, oldest first."""
    waits: dict[Hashable, _Wait] = {}
    calls: list[tuple[int, Hashable, OpRecord]] = []
    in_flight = _messages_in_flight(reports)
    for rank, report in reports.items():
        threads: set[Hashable] = set()
        ahead: Hashable = None
        for call in sorted(report["pending"], key=lambda call: call["started"]) if not report["has_left"] else ():
            node: Hashable = (call["key"], call["number"])
            if call["holds_stream"]:
                if node not in waits:
                    late = blame.awaited(rank, call, reports)
                    waits[node] = _Wait({(part, peer) for peer in late for part in ("host", "stream")})
                waits[node].needs.update([ahead] if ahead else [])
                waits["stream", rank], ahead = _Wait({node}), node
                calls.append((rank, node, call))
            if call["holds_thread"]:
                if call["number"] is None:
                    node = (rank, call["started"])
                    is_coming = call["op"] == "recv" and in_flight[rank] > 0
                    waits[node] = _Wait(set()) if is_coming else _wait_of_message(rank, call, reports)
                elif not (call["holds_stream"] and call["op"] == "barrier"):
                    # The host waits for its peers to make the call, and not for their streams.
                    node = ("made", call["key"], call["number"])
                    if node not in waits:
                        waits[node] = _Wait({("host", peer) for peer in blame.awaited(rank, call, reports)})
                threads.add(node)
                calls.append((rank, node, call))
        if threads and rank not in free_ranks and report["is_complete"]:
            waits["host", rank] = _Wait(threads, needs_only_one=True)
    return waits, calls


def _wait_of_message(rank: int, call: OpRecord, reports: Reports) -> _Wait:
    # Other waits without a number, such as `monitored_barrier`, end in ways that reports do not show.
    if call["op"] not in ("send", "recv") or _is_matched(rank, call, reports):
        return _Wait(set())
    return _Wait({("host", peer) for peer in call["peers"]}, call["needs_one_peer"])


def _waits_in_vain(rank: int, call: OpRecord, reports: Reports) -> bool:
    is_over_gloo = call["is_foreign"] and not call["is_on_gpu"]
    return is_over_gloo and call["holds_thread"] and not call["needs_one_peer"] and not _is_matched(rank, call, reports)


def _is_matched(rank: int, call: OpRecord, reports: Reports) -> bool:
    return any(other["data"] == call["data"] for other in _counterparts(rank, call, reports))


def _counterparts(rank: int, call: OpRecord, reports: Reports) -> Iterator[OpRecord]:
    wanted = (call["key"], call["tag"], "recv" if call["op"] == "send" else "send")
    for peer in call["peers"]:
        for other in reports[peer]["pending"] if peer in reports else ():
            if (other["key"], other["tag"], other["op"]) == wanted and rank in other["peers"]:
                yield other


def _messages_in_flight(reports: Reports) -> Counter[int]:
    """By receiver. A `send` ends once its data is on its way."""
    counts: Counter[int] = Counter()
    for rank, report in reports.items():
        counts.update({int(peer): count for peer, count in report["sent"].items()})
        counts[rank] -= report["received"]
    return counts
