"""Finds the ranks that the others wait for.

Ranks that work together take the same time in all, so the one that waits least is the one that is waited for. That
compares lengths of time and never two clocks, and it sees through a chain of ranks that wait for each other.
"""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypedDict

# The share of the job's time that makes a straggler.
THRESHOLD = 0.1
_MOST_SLICES = 16
_FEWEST_ROUNDS = 6
# Less than this, in a round and in all, is the scheduler's noise.
_LEAST_IN_A_ROUND, _LEAST_IN_ALL = 0.001, 0.05
_P2P = ("send", "recv", "sendrecv", "dist.send", "dist.recv", "pipelining")


class Mark(NamedTuple):
    """A rank's running totals at the end of a round, which is an optimizer step if the program has any."""

    time: float
    waited: float
    waited_on_gpu: float
    loading: float
    saving: float


class Shares(NamedTuple):
    """A share of a rank's time: in all, and its lower and upper quartile over slices of a few rounds each."""

    mean: float
    low: float
    high: float


class Pace(TypedDict):
    """How a rank has spent its latest rounds."""

    # On the rank's clock.
    until: float
    seconds: float
    rounds: int
    waiting: Shares
    loading: Shares
    waiting_or_saving: Shares
    # The keys of the groups that it keeps using.
    groups: list[str]


class SiteRecord(TypedDict):
    """A rank's waits in one kind of call at one line."""

    key: str
    group: str
    call: str
    source: str
    seconds: float


class Timings(TypedDict):
    """A rank's part of a report."""

    seconds: float
    waited: float
    loading: float
    saving: float
    groups: list[str]
    sites: list[SiteRecord]
    pace: Pace


class Straggler(NamedTuple):
    """A rank, and the shares of the job's time by which it is late, in all and through loading data."""

    rank: int
    share: float
    loading: float


class SiteTime(NamedTuple):
    """What one rank has waited at one site, and by how much it was later there than most."""

    rank: int
    group: str
    call: str
    source: str
    waited: float
    waited_for: float


def pace_of(marks: Sequence[Mark], calls: Mapping[str, int]) -> Pace:
    """`calls` is by the key of the group."""
    rounds = len(marks) - 1
    count = min(max(rounds // 2, 1), _MOST_SLICES)
    edges = [marks[rounds * index // count] for index in range(count + 1)]
    whole, *slices = (_shares(*ends) for ends in [(marks[0], marks[-1]), *itertools.pairwise(edges)])

    def spread(column: int) -> Shares:
        ordered = sorted(shares[column] for shares in slices)
        return Shares(whole[column], ordered[count // 4], ordered[-1 - count // 4])

    return Pace(
        until=marks[-1].time,
        seconds=marks[-1].time - marks[0].time,
        rounds=rounds,
        waiting=spread(0),
        loading=spread(1),
        waiting_or_saving=spread(2),
        groups=[key for key, number in calls.items() if number >= _FEWEST_ROUNDS],
    )


def find_stragglers(paces: Mapping[int, Pace]) -> list[Straggler]:
    """Worst first. Each rank is compared with the members of its groups."""
    worst: dict[int, Straggler] = {}
    for members in _members_by_key({rank: pace["groups"] for rank, pace in paces.items()}).values():
        for found in _stragglers_among({rank: paces[rank] for rank in members}):
            worst[found.rank] = max(found, worst.get(found.rank, found))
    return sorted(worst.values(), key=lambda found: -found.share)


def attribute(timings: Mapping[int, Timings]) -> list[SiteTime]:
    """For each site and rank. In a point-to-point call the other end is at another site, so nobody is blamed there."""
    members = _members_by_key({rank: own["groups"] for rank, own in timings.items()})
    sites: dict[tuple[str, str, str, str], dict[int, float]] = defaultdict(dict)
    for rank, own in timings.items():
        for site in own["sites"]:
            sites[site["key"], site["group"], site["call"], site["source"]][rank] = site["seconds"]
    rows = []
    for (key, group, call, source), waits in sites.items():
        # A rank that never waits there may have no record of it.
        waits = waits if call in _P2P else dict.fromkeys(members[key], 0.0) | waits
        usual = 0.0 if call in _P2P else statistics.median_high(waits.values())
        rows += [SiteTime(rank, group, call, source, own, max(usual - own, 0)) for rank, own in sorted(waits.items())]
    return rows


def explain(straggler: Straggler, rows: Iterable[SiteTime]) -> str:
    doing = "loading data" if straggler.loading > straggler.share / 2 else "computing"
    text = f"while it is {doing}, the others lose {straggler.share:.0%} of their time waiting for it"
    own = [row for row in rows if row.rank == straggler.rank and row.waited_for]
    if (site := max(own, key=lambda row: (bool(row.source), row.waited_for), default=None)) is None:
        return text
    longest = max(own, key=lambda row: row.waited_for)
    site = site if site.waited_for > longest.waited_for / 4 else longest
    return f"{text}, mostly in {site.call}{f' at {site.source}' if site.source else ''}"


def _shares(first: Mark, last: Mark) -> tuple[float, float, float]:
    seconds, waited, on_gpu, loading, saving = (after - before for before, after in zip(first, last, strict=True))
    seconds = max(seconds, 1e-9)
    waiting = min(max(waited, on_gpu) / seconds, 1.0)
    return waiting, loading / seconds, min(waiting + saving / seconds, 1.0)


def _members_by_key(groups: Mapping[int, Iterable[str]]) -> dict[str, list[int]]:
    members = defaultdict(list)
    for rank, keys in groups.items():
        for key in keys:
            members[key].append(rank)
    return members


def _stragglers_among(paces: Mapping[int, Pace]) -> Iterable[Straggler]:
    """The mean leaves out ranks that take turns, and the quartiles those that are late only now and then."""
    everyones = list(paces.values())
    waiting = _usual(statistics.median_high, [pace["waiting"] for pace in everyones])
    waiting_or_saving = _usual(statistics.median_high, [pace["waiting_or_saving"] for pace in everyones])
    loading = _usual(statistics.median_low, [pace["loading"] for pace in everyones])
    seconds = statistics.median_high(pace["seconds"] for pace in everyones)
    rounds = statistics.median_high(pace["rounds"] for pace in everyones)
    for rank, pace in paces.items() if rounds >= _FEWEST_ROUNDS else ():
        own, own_loading = Shares(*pace["waiting"]), Shares(*pace["loading"])
        # `waiting_or_saving` excuses a rank that saves. `waiting` excuses one that works while another saves.
        after_saving = _gaps(waiting_or_saving, Shares(*pace["waiting_or_saving"]))
        share, *quartile_gaps = map(min, _gaps(waiting, own), after_saving)
        is_apart = waiting.low - own.high > THRESHOLD / 10
        is_steady = is_apart and min(quartile_gaps) > THRESHOLD / 2
        # A loader with several workers falls behind in bursts.
        stalls_often = min(own_loading.mean - loading.mean, own_loading.high - loading.high) > THRESHOLD
        is_noise = share * seconds < max(_LEAST_IN_A_ROUND * rounds, _LEAST_IN_ALL)
        if share > THRESHOLD and (is_steady or stalls_often) and not is_noise:
            yield Straggler(rank, share, own_loading.mean - loading.mean)


def _usual(median: Callable[[Iterable[float]], float], everyones: Sequence[Shares]) -> Shares:
    return Shares(*map(median, zip(*everyones, strict=True)))


def _gaps(usual: Shares, own: Shares) -> Shares:
    return Shares(usual.mean - own.mean, usual.low - own.low, usual.high - own.high)
