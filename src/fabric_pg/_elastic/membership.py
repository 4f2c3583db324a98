"""The list of a job's members, from one generation to the next."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fabric_pg._elastic.seating import Seats, occupants
from fabric_pg._network.ports import Address
from fabric_pg._process.processes import ProcessId, ProcessTable


class Member(NamedTuple):
    """A process of the job. Travels as JSON."""

    process: ProcessId
    # Where it opens its standby store in a recovery.
    address: Address

    @classmethod
    def decode(cls, data: Sequence[Any]) -> "Member":
        return cls(ProcessId(*data[0]), Address(*data[1]))


class Charter(NamedTuple):
    """What is settled at launch, and holds in all generations."""

    # Tells this job's standby stores from others that have come to use the same port.
    token: str
    # By launched rank, what a process must be like to join with that rank's environment.
    identities: Sequence[Sequence[int]]
    # Of the store in which the ranks first met, if a process that is started again would look there.
    main_address: Address | None

    @property
    def launched(self) -> int:
        return len(self.identities)


class Membership:
    """The members of the current generation, as this process knows them."""

    def __init__(self, own_id: int, known: Mapping[int, Member], charter: Charter, seats: Seats) -> None:
        self.own_id = own_id
        self.charter = charter
        # By id, every process of the job that this one has heard of.
        self.known: dict[int, Member] = {}
        self.meet(known)
        self.generation = 0
        self.seats = seats
        # The id of each rank. The first hosts the generation's store.
        self.members = occupants(seats)
        # Those that stood by when they were last heard of.
        self.spares = set(range(len(seats), charter.launched))
        # Earlier lists that may still be in force on other ranks.
        self.unconfirmed: set[frozenset[int]] = set()
        self.dead: set[int] = set()
        # Whether the job continues without this process, or may do so.
        self.is_left_out = False

    @property
    def own(self) -> Member:
        return self.known[self.own_id]

    @property
    def former_members(self) -> set[int]:
        return self.known.keys() - set(self.members) - self.spares

    @property
    def is_seated(self) -> bool:
        return self.own_id in self.members

    @property
    def taken_seats(self) -> list[int]:
        """The seat of each rank."""
        return [seat for seat, id_ in enumerate(self.seats) if id_ is not None]

    @property
    def has_use_for_spares(self) -> bool:
        """Whether a process that was launched has no rank."""
        return len(self.members) < self.charter.launched

    @property
    def latecomers(self) -> dict[int, Member]:
        """The members that were not there at launch."""
        return {id_: self.known[id_] for id_ in self.members if id_ >= self.charter.launched}

    def meet(self, others: Mapping[int, Member]) -> None:
        if others.keys() - self.known.keys():
            self.known |= others
            self.processes = ProcessTable(self.own_id, {id_: member.process for id_, member in self.known.items()})

    def adopt(self, generation: int, seats: Seats, spares: Iterable[int]) -> None:
        if self.is_seated:
            self.unconfirmed.add(frozenset(self.members))
        self.generation, self.seats, self.members, self.spares = generation, seats, occupants(seats), set(spares)

    def confirm(self) -> None:
        """All members are known to have adopted this generation."""
        self.unconfirmed.clear()

    def leave(self) -> None:
        self.is_left_out = True

    def note_spares(self, ids: Iterable[int]) -> None:
        self.spares.update(ids)

    def forget_spares(self) -> None:
        self.spares = set()

    def ranks_of(self, ids: Iterable[int]) -> tuple[int, ...]:
        """Of those that are still members, in the order given."""
        ranks = {id_: rank for rank, id_ in enumerate(self.members)}
        return tuple(ranks[id_] for id_ in ids if id_ in ranks)

    def ranks_in(self, seats: Iterable[int]) -> tuple[int, ...]:
        """Of those that are taken, in the order given. A seat that the job never had stays as it is, to be refused."""
        ranks = {seat: rank for rank, seat in enumerate(self.taken_seats)}
        return tuple(ranks.get(seat, seat) for seat in seats if seat in ranks or seat >= len(self.seats))

    def note_deaths(self, exited: Iterable[int]) -> None:
        """A process at another address may have been cut off from this one, and have continued before it exited."""
        own_host = self.own.address.host
        self.dead.update(id_ for id_ in exited if self.known[id_].address.host == own_host)
