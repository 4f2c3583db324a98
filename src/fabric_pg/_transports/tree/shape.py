"""Who is whose parent in a group's tree. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

_BRANCHES = 8

# The members that share memory, by their index in the group. The first of each is its leader.
Hosts = Sequence[Sequence[int]]


class Place(NamedTuple):
    """One member's neighbours."""

    parent: int | None
    children: list[int]
    # Two leaders save the way back if each sends to the other, and works out the answer.
    twin: int | None = None


def place_of(member: int, hosts: Hosts) -> Place:
    """The members of a host are its leader's children, so only leaders talk between hosts."""
    index, (leader, *others) = next((index, host) for index, host in enumerate(hosts) if member in host)
    if member != leader:
        return Place(leader, [])
    if len(hosts) == 2:
        return Place(None, others, hosts[1 - index][0])
    parent, subtrees = _place_among(index, len(hosts))
    return Place(None if parent is None else hosts[parent][0], [*others, *(hosts[run.start][0] for run in subtrees)])


def _place_among(index: int, count: int) -> tuple[int | None, list[range]]:
    """The parent of `index`, and the subtree of each of its children, which is a run that begins with that child."""
    parent, run = None, range(count)
    while True:
        below = run[1:]
        width = -(-len(below) // _BRANCHES) or 1
        subtrees = [below[start : start + width] for start in range(0, len(below), width)]
        if run.start == index:
            return parent, subtrees
        parent, run = run.start, next(subtree for subtree in subtrees if index in subtree)
