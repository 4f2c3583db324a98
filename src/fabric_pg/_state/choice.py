"""Chooses the commit to restore, from what the ranks hold. Pure functions."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fabric_pg._state.snapshot import CommitId, Snapshot


class Holding(NamedTuple):
    """What one rank has of one commit."""

    id: CommitId
    seats: list[int]
    are_generators_alike: bool
    # The fingerprint of each index that it holds, and those of all seats if it knows them.
    held: dict[int, int]
    fingerprints: dict[int, int]
    is_unshared: bool

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Holding":
        held = {seat: index.fingerprint for seat, index in snapshot.indexes.items()}
        return cls(
            snapshot.id,
            snapshot.seats,
            snapshot.are_generators_alike,
            held,
            snapshot.fingerprints,
            snapshot.is_unshared,
        )


class Choice(NamedTuple):
    """A commit, and where its parts are."""

    id: CommitId
    seats: list[int]
    are_generators_alike: bool
    # By seat, the ranks that hold its state.
    holders: dict[int, list[int]]
    fingerprints: dict[int, int]

    @property
    def lost(self) -> list[int]:
        """The seats whose state nobody has, nor an equal one."""
        available = {self.fingerprints[seat] for seat in self.holders}
        return [seat for seat in self.seats if self.fingerprints.get(seat) not in available]

    def source_for(self, seat: int, columns: Mapping[int, int]) -> int:
        """The seat whose state this one gets: its own, an equal one, or one in the same place of another row."""
        if seat in self.holders:
            return seat
        if seat not in self.seats:
            seat = next(other for other in self.seats if columns[other] == columns[seat])
        equal = [other for other in self.holders if self.fingerprints[other] == self.fingerprints[seat]]
        return min(equal, key=lambda other: (other != seat, columns[other] != columns[seat], other))

    def distinct_seats(self, columns: Mapping[int, int]) -> set[int]:
        """Between them they have every piece that a rank may need."""
        return set({(columns[seat], self.fingerprints[seat]): seat for seat in sorted(self.holders)}.values())


def choices(holdings: Sequence[Sequence[Holding]]) -> list[Choice]:
    """The newest comes first, unless it has not reached all partners, and so would not outlive the next loss."""
    found: dict[CommitId, Choice] = {}
    for rank, own in enumerate(holdings):
        for holding in own:
            choice = found.setdefault(holding.id, Choice(*holding[:3], {}, {}))
            choice.fingerprints.update(holding.fingerprints | holding.held)
            for seat in holding.held:
                choice.holders.setdefault(seat, []).append(rank)
    unshared = {holding.id for own in holdings for holding in own if holding.is_unshared}
    return [found[id_] for id_ in sorted(found, key=lambda id_: (id_ not in unshared, id_), reverse=True)]
