"""What a collective keeps from one generation of its job to the next."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch.distributed import ProcessGroup

from fabric_pg._control.roster import Roster
from fabric_pg._network.standby import Address


@dataclass
class Lineage:
    own_id: int
    # These two are by id.
    roster: Roster
    addresses: dict[int, Address]
    # Tells this job's standby stores from others that have come to the same port.
    token: str
    generation: int = 0
    # As in a `Ballot`.
    memberships: list[list[int]] = field(default_factory=lambda: [[]])
    dead: set[int] = field(default_factory=set)
    # Until then, no generation can have formed without this rank. After that, a process may have ended in one.
    is_witness_until: float = 0.0
    # Whether the job goes on without this rank, or may do so.
    is_left_out: bool = False
    # Aborted groups. Dropping the last reference to one can block, so that must not be left to the program.
    retired: list[ProcessGroup] = field(default_factory=list)

    @property
    def members(self) -> list[int]:
        """The id of each rank."""
        return self.without(self.memberships[-1])

    def without(self, lost: Iterable[int]) -> list[int]:
        return sorted(self.addresses.keys() - set(lost))

    def adopt(self, generation: int, lost: list[int]) -> None:
        self.generation = generation
        self.memberships = [*(it for it in self.memberships if it != lost), lost]

    def confirm(self) -> None:
        """All members are known to have adopted this generation."""
        del self.memberships[:-1]

    def look_for_deaths(self) -> list[int]:
        ended = self.roster.ended(self.addresses)
        if time.monotonic() < self.is_witness_until:
            self.note_deaths(ended)
        return ended

    def note_deaths(self, ended: Iterable[int]) -> None:
        """A process at another address may have been cut off from this one, and have gone on before it ended."""
        own = self.addresses[self.own_id].host
        self.dead.update(peer for peer in ended if self.addresses[peer].host == own)
