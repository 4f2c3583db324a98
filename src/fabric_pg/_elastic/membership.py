"""The list of a job's members, from one generation to the next."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fabric_pg._network.ports import Address
from fabric_pg._process.processes import ProcessId, ProcessTable


class Member(NamedTuple):
    """A process of the job."""

    process: ProcessId
    # Where it opens its standby store in a recovery.
    address: Address


class Membership:
    """The members of the current generation, as this process knows them."""

    def __init__(self, own_id: int, founders: Mapping[int, Member], token: str) -> None:
        self.own_id = own_id
        # By id, everybody who has ever been a member.
        self.known = founders
        self.processes = ProcessTable(own_id, {id_: member.process for id_, member in founders.items()})
        # Tells this job's standby stores from others that have come to use the same port.
        self.token = token
        self.generation = 0
        # The id of each rank. The first is the leader, which hosts the generation's store.
        self.members = sorted(founders)
        # Earlier lists that may still be in force on other ranks.
        self.unconfirmed: set[frozenset[int]] = set()
        self.dead: set[int] = set()
        # Whether the job continues without this process, or may do so.
        self.is_left_out = False

    @property
    def former_members(self) -> set[int]:
        return self.known.keys() - set(self.members)

    def adopt(self, generation: int, members: Iterable[int]) -> None:
        self.unconfirmed.add(frozenset(self.members))
        self.generation, self.members = generation, sorted(members)

    def confirm(self) -> None:
        """All members are known to have adopted this generation."""
        self.unconfirmed.clear()

    def leave(self) -> None:
        self.is_left_out = True

    def ranks_of(self, ids: Iterable[int]) -> tuple[int, ...]:
        """Of those that are still members, in the order given."""
        ranks = {id_: rank for rank, id_ in enumerate(self.members)}
        return tuple(ranks[id_] for id_ in ids if id_ in ranks)

    def note_deaths(self, exited: Iterable[int]) -> None:
        """A process at another address may have been cut off from this one, and have continued before it exited."""
        own_host = self.known[self.own_id].address.host
        self.dead.update(id_ for id_ in exited if self.known[id_].address.host == own_host)
