"""Who waits for whom, and who is at the end of that chain. Pure functions."""

from collections import Counter, defaultdict
from typing import NamedTuple

from fabric_pg._control.blame import Reports, awaited, blocked_by, for_disagreement, place
from fabric_pg._control.cause import Cause, name_ranks
from fabric_pg._control.ledger import WaitReport
from fabric_pg._control.roster import Roster
from fabric_pg._errors import CollectiveTimeoutError

_MOST_LINES = 20


class Delay(NamedTuple):
    text: str
    culprits: tuple[int, ...]
    # Whether more time would not help.
    is_hopeless: bool = False


def for_timeout(rank: int, wait: WaitReport, seconds: float, reports: Reports, roster: Roster) -> Cause:
    delay = explain(rank, wait, reports, roster, verb="never arrived")
    message = f"{place(wait)} timed out after {seconds:g} s on rank {rank}\n{delay.text}"
    if not delay.is_hopeless:
        message += "\nIf that much time is expected, raise `timeout`."
    return Cause(CollectiveTimeoutError, message, delay.culprits, wait["group"], wait["op"])


def explain(rank: int, wait: WaitReport, reports: Reports, roster: Roster, verb: str = "still to arrive") -> Delay:
    """Follow who waits for whom, and blame those who wait for nobody."""
    if crossed := _crossed_calls(wait, reports):
        return crossed
    late = awaited(rank, wait, reports)
    if not late:
        return Delay("All members have arrived, but the data has not. Is the network slow or broken?", ())
    waits_for, calls = {rank: late}, {rank: wait}
    # Ranks that wait for the same ranks in the same call share a line.
    rows: dict[tuple[str, str], list[int]] = defaultdict(list)
    rows[name_ranks(late), ""] = sorted({rank, *_in_same_call(wait, reports)})
    reached = list(late)
    for peer in reached:
        if peer not in waits_for:
            blockers = blocked_by(peer, reports)
            waits_for[peer] = list(blockers)
            reached.extend(other for other in blockers if other not in waits_for)
            if blockers:
                calls[peer] = next(iter(blockers.values()))
                rows[name_ranks(blockers), f" in {place(calls[peer])}"].append(peer)
    lines = [f"  {name_ranks(who)} wait{'s' * (len(who) == 1)} for {whom}{call}" for (whom, call), who in rows.items()]
    del lines[_MOST_LINES:]
    if culprits := sorted(peer for peer, blockers in waits_for.items() if not blockers):
        lines += [f"{roster.describe(culprits)} {verb}.", *_whereabouts(culprits, reports)]
        return Delay("\n".join(lines), tuple(culprits))
    circle = " -> ".join(map(str, _one_circle(rank, waits_for)))
    lines.append(f"They wait for each other in a circle: {circle}. Make these calls in one order on all ranks.")
    calls |= dict.fromkeys(_in_same_call(wait, reports), wait)
    return Delay("\n".join(lines), _strays(_without_bystanders(waits_for), calls), is_hopeless=True)


def _crossed_calls(wait: WaitReport, reports: Reports) -> Delay | None:
    """Nothing checks torch's own calls beforehand, but the ranks' records show where they have parted."""
    key = wait["key"]
    known = {peer: reports[peer] for peer in wait["peers"] if peer in reports and key in reports[peer]["history"]}
    numbers = {it["number"] or 0 for report in known.values() for it in report["waits"] if it["key"] == key}
    for number in sorted(numbers):
        names = {
            peer: name
            for peer, report in known.items()
            if 0 <= (back := report["entered"][key] - number) < len(report["history"][key])
            and (name := report["history"][key][-1 - back])
        }
        if len(set(names.values())) > 1:
            lines = {peer: known[peer]["line"] for peer in names}
            title = f"The ranks are in different calls of torch's, as its call {number}:"
            cause = for_disagreement(
                title, names, "Is one under a condition that differs between ranks?", sources=lines
            )
            return Delay(cause.message, cause.ranks, is_hopeless=True)
    return None


def _in_same_call(wait: WaitReport, reports: Reports) -> list[int]:
    def is_same(other: WaitReport) -> bool:
        return wait["number"] is not None and (other["key"], other["number"]) == (wait["key"], wait["number"])

    return [peer for peer in wait["peers"] if peer in reports and any(map(is_same, reports[peer]["waits"]))]


def _whereabouts(ranks: list[int], reports: Reports) -> list[str]:
    rows: dict[str, list[int]] = defaultdict(list)
    for rank in ranks:
        report = reports.get(rank)
        rows["no sign of life" if report is None else "closed" if report["left"] else f"at {report['line']}"].append(
            rank
        )
    return [f"  {name_ranks(who)}: {where}" for where, who in rows.items()][:_MOST_LINES]


def _one_circle(rank: int, waits_for: dict[int, list[int]]) -> list[int]:
    path: dict[int, int] = {}
    while rank not in path:
        path[rank] = len(path)
        rank = waits_for[rank][0]
    return [*list(path)[path[rank] :], rank]


def _strays(circle: tuple[int, ...], calls: dict[int, WaitReport]) -> tuple[int, ...]:
    """If most of the circle are in one call, the others. Else all."""
    places = {rank: (calls[rank]["key"], calls[rank]["number"]) for rank in circle}
    ((commonest, count),) = Counter(places.values()).most_common(1)
    has_majority = commonest[1] is not None and len(circle) > count > len(circle) / 2
    return tuple(rank for rank in circle if not (has_majority and places[rank] == commonest))


def _without_bystanders(waits_for: dict[int, list[int]]) -> tuple[int, ...]:
    """A rank that waits for the circle, and for which the circle does not wait, is not at fault."""
    ranks = set(waits_for)
    while ranks != (needed := {peer for rank in ranks for peer in waits_for[rank]}):
        ranks = needed
    return tuple(sorted(ranks))
