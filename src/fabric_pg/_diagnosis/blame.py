"""Decides which ranks are at fault for a departure, a broken connection or a mismatch."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.hints import for_a_call_alone
from fabric_pg._diagnosis.messages import MOST_ROWS
from fabric_pg._diagnosis.positions import record_call, record_earlier, tabulate
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._diagnosis.records import Comparison, OpRecord, Reports, for_display, record_error
from fabric_pg._process.fates import Fate, describe_fate
from fabric_pg._process.limits import resource_limit_hit
from fabric_pg._text import clip, clip_alike
from fabric_pg._transports.protocol import Call

_MOST_TERMS = 4


def awaited(rank: int, call: OpRecord, reports: Reports) -> list[int]:
    """The peers that have not entered this call of `rank`."""

    def has_entered(peer: int) -> bool:
        if peer not in reports or call["number"] is None:
            return False
        return reports[peer]["entered"].get(call["key"], -1) >= call["number"]

    late = [peer for peer in call["peers"] if peer != rank and not has_entered(peer)]
    remaining = [peer for peer in late if peer not in reports or not reports[peer]["has_left"]]
    return remaining if call["needs_one_peer"] and remaining else late


def blocked_by(rank: int, reports: Reports) -> dict[int, OpRecord]:
    """The peers that `rank` is blocked on, each with the call in which it is."""
    calls = reports[rank]["pending"] if rank in reports else []
    return {peer: call for call in calls if call["blocking"] for peer in awaited(rank, call, reports)}


def in_call(reason: Reason, culprits: Iterable[int], rank: int, call: OpRecord, **facts: Any) -> Cause:
    """A cause that `rank` has found while it waited in `call`."""
    return Cause(reason, tuple(culprits), {"rank": rank, "call": for_display(call), **facts}, call["group"], call["op"])


def for_exception(rank: int, error: BaseException) -> Cause:
    record, limit = record_error(error), resource_limit_hit(error)
    if not isinstance(error, Exception):
        return Cause(Reason.INTERRUPTED, (rank,), {"interruption": record})
    if limit is not None and limit not in record["summary"]:
        return Cause(Reason.RESOURCE_LIMIT, (rank,), {"error": record, "limit": limit})
    return Cause(Reason.RAISED, (rank,), {"error": record})


def for_deaths(fates: Mapping[int, Fate]) -> Cause:
    """`fates` is by rank."""
    texts = {rank: describe_fate(fate) for rank, fate in fates.items()}
    if not any(texts.values()):
        return Cause(Reason.DIED, tuple(fates))
    known = [f"for rank {rank}, {text}" for rank, text in texts.items() if text][:MOST_ROWS]
    fate = texts[min(texts)] if len(texts) == 1 else "; ".join(known)
    return Cause(Reason.DIED_OF, tuple(fates), {"fate": fate})


def for_departure(rank: int, call: OpRecord, reports: Reports) -> Cause | None:
    """Blame the awaited peers that have left the job, if any have."""
    left = [peer for peer in awaited(rank, call, reports) if peer in reports and reports[peer]["has_left"]]
    if not left:
        return None
    if error := next(filter(None, (reports[peer]["error"] for peer in left)), None):
        return in_call(Reason.LEFT_RAISING, left, rank, call, error=error)
    return in_call(Reason.LEFT, left, rank, call, advice=for_a_call_alone(call))


def for_unopenable_group(
    rank: int, call: OpRecord, declared: Mapping[int, list[int]], reports: Reports, is_overdue: bool
) -> Cause | None:
    """Why the group that `rank` is opening can never open, if that is certain.

    That a peer has declared other members is not enough: it may yet destroy its group and open ours.
    """
    late = [peer for peer in awaited(rank, call, reports) if peer in reports]
    dissenters = [peer for peer in late if declared.get(peer, call["peers"]) != call["peers"]]

    def needs_this_rank(peer: int) -> bool:
        theirs = blocked_by(peer, reports).get(rank)
        return theirs is not None and not theirs["needs_one_peer"]

    if not any(is_overdue or reports[peer]["has_left"] or needs_this_rank(peer) for peer in dissenters):
        return for_departure(rank, call, reports)
    values = {peer: f"ranks={ranks}" for peer, ranks in declared.items()}
    return for_disagreement(Reason.MEMBERS_DIFFER, values, call["group"], call["op"])


def for_broken_connection(rank: int, call: OpRecord, reports: Reports, detail: str) -> Cause:
    key, silent = call["key"], [peer for peer in call["peers"] if peer != rank and peer not in reports]
    # A silent rank may only be busy. But in torch's own calls, which have no key, one that left may be done.
    if (key or not silent) and (departure := for_departure(rank, call, reports)):
        return departure
    if closed := [
        peer
        for peer in call["peers"]
        if key and peer in reports and key not in reports[peer]["entered"] and not call["is_foreign"]
    ]:
        return in_call(Reason.GROUP_DESTROYED, closed, rank, call)
    return in_call(Reason.DISCONNECTED if silent else Reason.CONNECTION_LOST, silent, rank, call, detail=clip(detail))


def for_mismatch(group: str, calls: Mapping[int, Call], members: Sequence[int]) -> Cause:
    """For calls that have failed the check. `calls` is by global rank."""
    numbers, calls = {call.number for call in calls.values()}, _without_common_terms(calls)
    values = {rank: call.in_full() for rank, call in calls.items()}
    if len(numbers) > 1:
        values = {rank: f"{value}, its call {calls[rank].number}" for rank, value in values.items()}
    first, ops = calls[min(calls)], Counter(call.op for call in calls.values())
    number = min(filter(None, numbers), default=None)
    if len(set(values.values())) == 1 and first.sends:
        return _for_pieces(group, number, calls, members)
    if first.api:
        return _for_foreign_calls(group, calls, values, ops.most_common(1)[0][0])
    if first.number is None:
        reason = Reason.P2P_DIFFERS
    elif len(numbers) > 1:
        reason = Reason.NUMBERS_DIFFER
    elif len(ops) == 1 and len({"grad" in value for value in values.values()}) > 1:
        reason = Reason.GRADIENTS_DIFFER
    else:
        reason = Reason.CALLS_DIFFER
    sources = {rank: call.source for rank, call in calls.items()}
    return for_disagreement(reason, values, group, ops.most_common(1)[0][0], sources, number)


def for_disagreement(
    reason: Reason,
    values: Mapping[int, str],
    group: str,
    op: str,
    sources: Mapping[int, str] | None = None,
    number: int | None = None,
) -> Cause:
    """`values` and `sources` are by rank."""
    facts = {"comparison": compare(values, sources or {}), "number": number}
    return Cause(reason, tuple(minority(values) or values), facts, group, op)


def minority(values: Mapping[int, Hashable]) -> list[int]:
    """The ranks that lack the most common value: all on a tie, and none if they agree."""
    (commonest, votes), *others = Counter(values.values()).most_common(2)
    is_tie = any(count == votes for _, count in others)
    return [rank for rank, value in values.items() if is_tie or value != commonest]


def compare(values: Mapping[int, str], sources: Mapping[int, str]) -> Comparison:
    """Ranks with the same value and source line share a row. Its size does not grow with the values."""
    rows: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank, value in sorted(values.items()):
        rows[value, sources.get(rank, "")].append(rank)
    shown = sorted(rows.items(), key=lambda row: -len(row[1]))[:MOST_ROWS]
    quotes = clip_alike([value for (value, _), _ in shown])
    table = [(ranks, quote, source) for ((_, source), ranks), quote in zip(shown, quotes, strict=True)]
    return Comparison(rows=table, omitted=len(rows) - len(shown))


def _for_foreign_calls(group: str, calls: Mapping[int, Call], values: Mapping[int, str], op: str) -> Cause:
    records = {rank: record_call(group, call) for rank, call in calls.items()}
    positions = tabulate(records, {rank: record_earlier(call.earlier) for rank, call in calls.items()})
    facts = {"number": calls[min(calls)].number, "torch_group": group, "positions": positions}
    return Cause(Reason.FOREIGN_CALLS_DIFFER, tuple(minority(values) or values), facts, group, op)


def _without_common_terms(calls: Mapping[int, Call]) -> Mapping[int, Call]:
    """One missing key among twenty should be plain to see."""
    if max(len(call.terms) for call in calls.values()) <= _MOST_TERMS:
        return calls
    common = set.intersection(*(set(call.terms) for call in calls.values()))
    rest = [f"{len(common)} more alike"] if common else []
    shortened = {
        rank: replace(call, terms=(*(term for term in call.terms if term not in common), *rest))
        for rank, call in calls.items()
    }
    still_differ = len({call.terms for call in shortened.values()}) == len({call.terms for call in calls.values()})
    return shortened if still_differ else calls


def _for_pieces(group: str, number: int | None, calls: Mapping[int, Call], members: Sequence[int]) -> Cause:
    """In `all_to_all`, blame the ranks that are at an end of the most pieces that do not fit."""
    pieces, faults = [], Counter[int]()
    for sender_index, sender in enumerate(members):
        for receiver_index, receiver in enumerate(members):
            sent, expected = calls[sender].sends[receiver_index], calls[receiver].receives[sender_index]
            if sent != expected:
                faults.update((sender, receiver))
                pieces.append((sender, sent, calls[sender].source, receiver, expected, calls[receiver].source))
    most = max(faults.values(), default=0)
    culprits = tuple(rank for rank, count in faults.items() if count == most)
    facts = {"number": number, "pieces": pieces[:MOST_ROWS]}
    return Cause(Reason.PIECES_DIFFER, culprits, facts, group, calls[members[0]].op)
