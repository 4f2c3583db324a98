"""Decides which ranks hold up a call, by following the graph of who waits for whom."""

from collections import Counter, defaultdict

from fabric_pg._diagnosis import blame
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.messages import MOST_ROWS, describe_call, describe_place
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._diagnosis.records import OpRecord, Place, RankState, Reports, Stall, for_display


def for_timeout(rank: int, call: OpRecord, seconds: float, reports: Reports) -> Cause:
    stall, culprits = explain(rank, call, reports)
    reason = Reason.DEADLOCK if "cycle" in stall else Reason.TIMEOUT
    return blame.in_call(reason, culprits, rank, call, seconds=seconds, stall=stall)


def explain(rank: int, call: OpRecord, reports: Reports) -> tuple[Stall, list[int]]:
    """The stall, and the ranks at fault: those that wait for nobody, or else those in a cycle."""
    late = blame.awaited(rank, call, reports)
    if not late:
        return Stall(), []
    waits_for, calls, companions = {rank: late}, {rank: call}, _in_same_call(call, reports)
    chain: list[tuple[list[int], list[int], OpRecord | None]] = [(sorted({rank, *companions}), late, None)]
    # Ranks that wait for the same ranks in the same call share a link of the chain.
    links: dict[tuple[tuple[int, ...], str], list[int]] = {}
    reached = list(late)
    for peer in reached:
        if peer in waits_for:
            continue
        blockers = blame.blocked_by(peer, reports)
        waits_for[peer] = list(blockers)
        reached.extend(other for other in blockers if other not in waits_for)
        if blockers:
            calls[peer] = next(iter(blockers.values()))
            link = (tuple(sorted(blockers)), describe_call(calls[peer]))
            if link not in links:
                links[link] = []
                chain.append((links[link], waits_for[peer], for_display(calls[peer])))
            links[link].append(peer)
    del chain[MOST_ROWS:]
    if culprits := sorted(peer for peer, blockers in waits_for.items() if not blockers):
        return Stall(chain=chain, places=_locate(culprits, reports)), culprits
    calls |= dict.fromkeys(companions, call)
    return Stall(chain=chain, cycle=_find_cycle(rank, waits_for)), outliers(_without_bystanders(waits_for), calls)


def _locate(ranks: list[int], reports: Reports) -> list[Place]:
    places: dict[tuple[RankState, str], list[int]] = defaultdict(list)
    for rank in ranks:
        if rank not in reports:
            places["silent", ""].append(rank)
        elif reports[rank]["has_left"]:
            places["closed", ""].append(rank)
        else:
            places["running", describe_place(reports[rank]["moment"], reports[rank]["line"])].append(rank)
    return [(there, *place) for place, there in places.items()][:MOST_ROWS]


def _in_same_call(call: OpRecord, reports: Reports) -> list[int]:
    def is_same(other: OpRecord) -> bool:
        return call["number"] is not None and (other["key"], other["number"]) == (call["key"], call["number"])

    return [peer for peer in call["peers"] if peer in reports and any(map(is_same, reports[peer]["pending"]))]


def _find_cycle(rank: int, waits_for: dict[int, list[int]]) -> list[int]:
    path: dict[int, int] = {}
    while rank not in path:
        path[rank] = len(path)
        rank = waits_for[rank][0]
    return [*list(path)[path[rank] :], rank]


def outliers(cycle: list[int], calls: dict[int, OpRecord]) -> list[int]:
    """If most ranks of the cycle are in one call, the others. Else all."""
    places = {rank: (calls[rank]["key"], calls[rank]["number"]) for rank in cycle}
    ((commonest, count),) = Counter(places.values()).most_common(1)
    has_majority = commonest[1] is not None and len(cycle) > count > len(cycle) / 2
    return [rank for rank in cycle if not (has_majority and places[rank] == commonest)]


def _without_bystanders(waits_for: dict[int, list[int]]) -> list[int]:
    """A rank that waits for the cycle, and for which the cycle does not wait, is not at fault."""
    ranks = set(waits_for)
    while ranks != (needed := {peer for rank in ranks for peer in waits_for[rank]}):
        ranks = needed
    return sorted(ranks)
