"""What a collective keeps from one generation of its job to the next."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from torch.distributed import ProcessGroup

from fabric_pg._control.cause import Cause
from fabric_pg._control.roster import Roster
from fabric_pg._network.offers import Binding
from fabric_pg._network.standby import Address
from fabric_pg._settings import Settings
from fabric_pg._site import Heritage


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
    # The one that the last recovery has made.
    default_group: Callable[[], ProcessGroup | None] = lambda: None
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

    def heritage(self, binding: Binding | Cause, lacks_default_group: bool) -> Heritage:
        members = self.members
        return Heritage(self.generation, members, self.roster.renumbered(members), binding, lacks_default_group)

    def renumber(self, ids: Iterable[int]) -> tuple[int, ...]:
        """The ranks of those that are still members."""
        ranks = {peer: rank for rank, peer in enumerate(self.members)}
        return tuple(ranks[peer] for peer in ids if peer in ranks)

    def adapt(self, settings: Settings) -> Settings:
        return replace(settings, groups={name: self.renumber(ids) for name, ids in settings.groups.items()})

    def note_deaths(self, ended: Iterable[int]) -> None:
        """A process at another address may have been cut off from this one, and have gone on before it ended."""
        own = self.addresses[self.own_id].host
        self.dead.update(peer for peer in ended if self.addresses[peer].host == own)
