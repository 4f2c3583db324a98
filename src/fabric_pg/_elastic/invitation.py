"""How a process that is started again finds its job: by an invitation in the store at the job's main address."""

import json
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from torch.distributed import Store

from fabric_pg._control.store import INVITATION_KEY
from fabric_pg._elastic.membership import Charter, Member, Membership
from fabric_pg._elastic.seating import Seats, occupants
from fabric_pg._network.ports import Address
from fabric_pg._transports.check import digest

_JOB_VARIABLES = ("SLURM_JOB_ID", "LSB_JOBID", "PBS_JOBID", "TORCHELASTIC_RUN_ID")
_ASPECTS = ("its command line", "its scheduler's job id", "the arguments of its collective")


def identity(settings: str) -> list[int]:
    """Of this process. As digests, since a command line may have secrets."""
    command = (*map(os.path.basename, sys.argv[:1]), *sys.argv[1:])
    return [digest(*command), digest(*map(os.environ.get, _JOB_VARIABLES)), digest(settings)]


class Invitation(NamedTuple):
    """All that a process needs to stand by for a running job."""

    charter: Charter
    known: dict[int, Member]
    generation: int
    seats: Seats
    # False once the job is past the point of the program at which a new process would begin.
    is_open: bool

    @classmethod
    def to(cls, membership: Membership, is_open: bool) -> "Invitation":
        known = {id_: member for id_, member in membership.known.items() if id_ < membership.charter.launched}
        return cls(membership.charter, known | membership.latecomers, membership.generation, membership.seats, is_open)

    @classmethod
    def read(cls, store: Store) -> "Invitation | None":
        if not store.check([INVITATION_KEY]) or not (text := store.get(INVITATION_KEY)):
            return None
        (token, identities, address), known, *rest = json.loads(text)
        members = {int(id_): Member.decode(member) for id_, member in known.items()}
        return cls(Charter(token, identities, Address(*address)), members, *rest)

    def encode(self) -> str:
        return json.dumps(self)

    def difference_from(self, rank: int, size: int, own: Sequence[int]) -> str | None:
        """What shows that a process is of another job."""
        if size != self.charter.launched:
            return f"its world size, which is {size} and not {self.charter.launched}"
        pairs = zip(_ASPECTS, own, self.charter.identities[rank], strict=True)
        return next((aspect for aspect, mine, theirs in pairs if mine != theirs), None)

    def holder_of(self, rank: int) -> Member | None:
        """The member that was launched with this rank's environment."""
        return next((self.known[id_] for id_ in occupants(self.seats) if id_ % self.charter.launched == rank), None)
