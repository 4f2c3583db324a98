"""From what the ranks report to whose fault it is. Pure functions."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fabric_pg._control.cause import Cause, name_ranks
from fabric_pg._control.ledger import Report, Wait, WaitReport, describe
from fabric_pg._control.roster import Roster
from fabric_pg._errors import MismatchError, PeerFailedError
from fabric_pg._text import clip_alike
from fabric_pg._transports.protocol import Call

_MOST_TERMS = 4
_MOST_ROWS = 20

# Only the ranks that answered the roll call.
Reports = Mapping[int, Report]


def awaited(rank: int, wait: WaitReport, reports: Reports) -> list[int]:
    """The peers that have not come to this call of `rank`."""

    def has_come(peer: int) -> bool:
        if peer not in reports or wait["number"] is None:
            return False
        return reports[peer]["entered"].get(wait["key"], -1) >= wait["number"]

    late = [peer for peer in wait["peers"] if peer != rank and not has_come(peer)]
    still_here = [peer for peer in late if peer not in reports or not reports[peer]["left"]]
    return still_here if wait["takes_any"] and still_here else late


def blocked_by(rank: int, reports: Reports) -> dict[int, WaitReport]:
    """The peers for which `rank` stands still, each with the call in which it does."""
    waits = reports[rank]["waits"] if rank in reports else []
    return {peer: wait for wait in waits if wait["blocking"] for peer in awaited(rank, wait, reports)}


def for_silence(ranks: Sequence[int], seconds: float, roster: Roster) -> Cause:
    message = (
        f"{roster.describe(ranks)} froze or was cut off: no heartbeat for {seconds:g} s. "
        "For a debugger that stops all threads, set `heartbeat_timeout=None`."
    )
    return Cause(PeerFailedError, message, tuple(ranks), is_loss=True)


def for_departure(rank: int, wait: WaitReport, reports: Reports, roster: Roster) -> Cause | None:
    """Blame the awaited peers that have left the job, if any have."""
    late = awaited(rank, wait, reports)
    left = [peer for peer in late if peer in reports and reports[peer]["left"]]
    if not left:
        return None
    message = f"{roster.describe(left)} left the job while rank {rank} waited in {place(wait)}."
    if last_words := next(filter(None, (reports[peer]["last_words"] for peer in left)), None):
        message += f"\nIt was handling {last_words}"
    else:
        message += "\nDid it run out of data, or return early?"
    return Cause(PeerFailedError, message, tuple(left), wait["group"], wait["op"], is_loss=True)


def for_dead_end(
    rank: int, wait: Wait, declared: Mapping[int, list[int]], reports: Reports, roster: Roster
) -> Cause | None:
    """Why the group that `rank` is opening can never open, if that is certain.

    Having given other ranks is not enough: the peer may yet destroy its group and open ours.
    """
    late = [peer for peer in awaited(rank, describe(wait), reports) if peer in reports]
    dissenters = [peer for peer in late if tuple(declared.get(peer, wait.peers)) != wait.peers]

    def needs_us(peer: int) -> bool:
        call = blocked_by(peer, reports).get(rank)
        return call is not None and not call["takes_any"]

    is_overdue = wait.waited >= wait.timeout - 0.5
    if not any(is_overdue or reports[peer]["left"] or needs_us(peer) for peer in dissenters):
        return for_departure(rank, describe(wait), reports, roster)
    texts = {peer: f"ranks={ranks}" for peer, ranks in declared.items()}
    title = f"ranks disagree on the members of group {wait.group!r}"
    advice = "Every member must give the same `ranks`, in the same order."
    return for_disagreement(title, texts, advice, group=wait.group, op=wait.call.op)


def for_broken_connection(rank: int, wait: Wait, reports: Reports, roster: Roster, detail: str) -> Cause:
    call = place(describe(wait))
    silent = [peer for peer in wait.peers if peer != rank and peer not in reports]
    # A silent rank may only be busy. But in torch's own calls, which have no key, one that left may be done.
    if (wait.key or not silent) and (departure := for_departure(rank, describe(wait), reports, roster)):
        return departure
    answered = [peer for peer in wait.peers if peer in reports]
    if closed := [peer for peer in answered if wait.key and wait.key not in reports[peer]["entered"]]:
        message = f"{roster.describe(closed)} destroyed the group while rank {rank} waited in {call}."
        return Cause(PeerFailedError, message, tuple(closed), wait.group, wait.call.op)
    if silent:
        message = f"{roster.describe(silent)} died or was cut off while rank {rank} waited in {call}: {detail}"
        return Cause(PeerFailedError, message, tuple(silent), wait.group, wait.call.op, is_loss=True)
    message = f"rank {rank} lost a connection in {call}, although all its peers are alive: {detail}"
    return Cause(PeerFailedError, message, (), wait.group, wait.call.op)


def for_mismatch(group: str, calls: Mapping[int, Call], members: Sequence[int]) -> Cause:
    """`calls` is by global rank."""
    numbers, calls = {call.number for call in calls.values()}, _without_common_terms(calls)
    texts = {rank: call.in_full() for rank, call in calls.items()}
    if len(numbers) > 1:
        texts = {rank: f"{text}, its call {calls[rank].number}" for rank, text in texts.items()}
    first = calls[min(calls)]
    subject = "a message" if first.number is None else f"call {min(filter(None, numbers))}"
    title = f"ranks of group {group!r} disagree on {subject}"
    if len(set(texts.values())) == 1 and first.gives:
        return _for_pieces(title, group, calls, members)
    if first.number is None:
        advice = "The sender's and the receiver's tensor must have the same dtype and shape."
    elif len(numbers) > 1:
        advice = "A call that raised, as for a bad argument, counts too. Did one rank catch that error and go on?"
    elif len({call.op for call in calls.values()}) == 1 and len({"grad" in text for text in texts.values()}) > 1:
        advice = "A tensor needs a gradient on some members only. One without data can use `requires_grad=True`."
    else:
        advice = (
            "Every member must make the same calls in the same order. "
            "Is one of these lines under a condition that differs between ranks?"
        )
    majority_op = Counter(call.op for call in calls.values()).most_common(1)[0][0]
    sources = {rank: call.source for rank, call in calls.items()}
    return for_disagreement(title, texts, advice, sources=sources, group=group, op=majority_op)


def for_disagreement(
    title: str,
    texts: Mapping[int, str],
    advice: str,
    *,
    sources: Mapping[int, str] | None = None,
    group: str | None = None,
    op: str | None = None,
) -> Cause:
    """Show who said what, and blame the minority, or everybody on a tie."""
    rows: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank, text in sorted(texts.items()):
        rows[text, sources[rank] if sources else ""].append(rank)
    (commonest, votes), *others = Counter(texts.values()).most_common(2)
    is_tie = not others or others[0][1] == votes
    culprits = [rank for rank, text in texts.items() if text != commonest or is_tie]
    shown = sorted(rows.items(), key=lambda item: -len(item[1]))[:_MOST_ROWS]
    quotes = clip_alike([text for (text, _), _ in shown])
    table = [(name_ranks(ranks), quote, source) for ((_, source), ranks), quote in zip(shown, quotes, strict=True)]
    who, what = (max(len(row[column]) for row in table) for column in (0, 1))
    lines = [f"  {ranks:{who}}  {text:{what}}  {source}".rstrip() for ranks, text, source in table]
    if len(rows) > len(shown):
        lines.append(f"  and {len(rows) - len(shown):,} more")
    return Cause(MismatchError, "\n".join([title, *lines, advice]), tuple(culprits), group, op)


def _without_common_terms(calls: Mapping[int, Call]) -> Mapping[int, Call]:
    """One missing key among twenty should be plain to see."""
    if max(len(call.terms) for call in calls.values()) <= _MOST_TERMS:
        return calls
    common = set.intersection(*(set(call.terms) for call in calls.values()))

    def shorten(call: Call) -> Call:
        own = [term for term in call.terms if term not in common]
        return replace(call, terms=(*own, *[f"{len(common)} more alike"] * bool(common)))

    shortened = {rank: shorten(call) for rank, call in calls.items()}
    is_clear = len({it.terms for it in shortened.values()}) == len({it.terms for it in calls.values()})
    return shortened if is_clear else calls


def _for_pieces(title: str, group: str, calls: Mapping[int, Call], members: Sequence[int]) -> Cause:
    lines: list[str] = []
    faults: Counter[int] = Counter()
    for giver_index, giver in enumerate(members):
        for taker_index, taker in enumerate(members):
            given, taken = calls[giver].gives[taker_index], calls[taker].takes[giver_index]
            if given != taken:
                faults.update((giver, taker))
                lines.append(
                    f"  rank {giver} sends {given} ({calls[giver].source}), "
                    f"rank {taker} expects {taken} ({calls[taker].source})"
                )
    most = max(faults.values(), default=0)
    culprits = tuple(rank for rank, count in faults.items() if count == most)
    advice = "Each piece must have the dtype and shape of the tensor that receives it."
    return Cause(MismatchError, "\n".join([title, *lines[:_MOST_ROWS], advice]), culprits, group, calls[members[0]].op)


def place(wait: WaitReport) -> str:
    group = f"group {wait['group']!r}"
    call = f"{wait['call']}, call {wait['number']} of {group}" if wait["number"] else f"{wait['call']} of {group}"
    return f"{call} ({wait['source']})" if wait["source"] else call
