"""From who has come to who goes on. Pure."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple


class Ballot(NamedTuple):
    """What a survivor tells the chair. Travels as JSON. A membership is given as the ids that it lacks."""

    generation: int
    # Its own membership last. Before it, those that may still be in force for other ranks.
    memberships: list[list[int]]
    # Ended for certain, and never part of a generation that this rank does not know.
    dead: list[int]
    # Not worth waiting for. They may still come, or go on elsewhere.
    suspects: list[int]
    min_ranks: int
    wants_to_stop: bool


class Count(NamedTuple):
    present: list[int]
    # Those that may yet come, and of them those that are likely to.
    missing: list[int]
    expected: list[int]
    has_quorum: bool


def count(ballots: Mapping[int, Ballot], members: Collection[int], ended: Iterable[int], founders: int) -> Count:
    """`ended` is what the chair has seen for itself, whether or not that is proof."""
    dead = {peer for ballot in ballots.values() for peer in ballot.dead}
    suspects = {peer for ballot in ballots.values() for peer in ballot.suspects}
    possible = set(members) - dead - set(ended)
    present = possible & ballots.keys()
    memberships = {tuple(lost) for ballot in ballots.values() for lost in ballot.memberships}
    has_quorum = bool(present) and all(
        _is_quorum(present, set(range(founders)) - set(lost) - dead) for lost in memberships
    )
    return Count(sorted(present), sorted(possible - present), sorted(possible - present - suspects), has_quorum)


def _is_quorum(present: set[int], living: set[int]) -> bool:
    """No two sides of a cut can both have one."""
    here = present & living
    return 2 * len(here) > len(living) or (2 * len(here) == len(living) > 0 and min(living) in here)
