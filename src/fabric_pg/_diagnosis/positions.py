"""Where each rank is in its program, for the errors about foreign calls."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from fabric_pg._diagnosis.hints import likely_cause
from fabric_pg._diagnosis.messages import MOST_ROWS
from fabric_pg._diagnosis.records import CallRecord, Position, Positions
from fabric_pg._text import clip
from fabric_pg._transports.protocol import Call, EarlierCall, Moment

_EARLIER = 3


def record_call(group: str, call: Call) -> CallRecord:
    return CallRecord(
        group=group, number=call.number, call=str(call), api=call.api, moment=call.moment, source=clip(call.source)
    )


def record_earlier(calls: Iterable[EarlierCall]) -> list[CallRecord]:
    return [
        record_call(group, Call(op, tuple(terms), (), (), number, source, api, Moment(*moment)))
        for group, number, op, terms, api, moment, source in calls
    ]


def tabulate(calls: Mapping[int, CallRecord], earlier: Mapping[int, list[CallRecord]]) -> Positions:
    """Both are by rank. Ranks in the same call at the same place share a row, with the history of the first."""
    alike: dict[str, list[int]] = defaultdict(list)
    for rank, call in sorted(calls.items()):
        alike[repr({**call, "moment": list(call["moment"])})].append(rank)
    # The smallest sets are the likeliest culprits, so they are never the ones left out.
    shown = sorted(sorted(alike.values(), key=len)[:MOST_ROWS])
    rows = [
        Position(ranks=ranks, call=calls[ranks[0]], earlier=earlier.get(ranks[0], [])[-_EARLIER:]) for ranks in shown
    ]
    return Positions(rows=rows, omitted=len(alike) - len(rows), hint=likely_cause(rows))
