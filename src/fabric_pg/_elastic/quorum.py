"""Decides from the survivors' ballots whether they may continue. Pure functions."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple


class Ballot(NamedTuple):
    """What a survivor tells the leader."""

    generation: int
    # Its own list of members, and the earlier ones that may still be in force on other ranks.
    memberships: Collection[frozenset[int]]
    # Exited for certain, and never part of a generation that this rank does not know.
    dead: list[int]
    # Not worth waiting for. They may still arrive, or continue elsewhere.
    suspects: list[int]
    min_ranks: int
    wants_to_stop: bool
    # On which it would serve the next generation's store, as its rank 0.
    port: int = 0
    # Those that it knows to stand by.
    spares: Collection[int] = ()
    is_spare: bool = False
    # Its `Member`, which the leader may not know.
    sender: Any = None


class Count(NamedTuple):
    """The result of counting the ballots so far."""

    present: list[int]
    # Those that may yet arrive, and of them those that are likely to.
    missing: list[int]
    expected: list[int]
    has_quorum: bool


def count(ballots: Mapping[int, Ballot], members: Collection[int], exited: Iterable[int]) -> Count:
    """`exited` is what the leader has seen for itself, whether or not that is proof."""
    dead = {peer for ballot in ballots.values() for peer in ballot.dead}
    suspects = {peer for ballot in ballots.values() for peer in ballot.suspects}
    possible = set(members) - dead - set(exited)
    present = possible & ballots.keys()
    memberships = {membership for ballot in ballots.values() for membership in ballot.memberships}
    has_quorum = bool(present) and all(_is_quorum(present, membership - dead) for membership in memberships)
    return Count(sorted(present), sorted(possible - present), sorted(possible - present - suspects), has_quorum)


def _is_quorum(present: set[int], living: frozenset[int]) -> bool:
    """No two sides of a network partition can both have one."""
    here = present & living
    return 2 * len(here) > len(living) or (2 * len(here) == len(living) > 0 and min(living) in here)
