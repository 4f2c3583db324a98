"""`Group`: the handle of a named group."""

from typing import Any

from torch.distributed import ProcessGroup
from typing_extensions import Self

from fabric_pg._api.lookup import acting
from fabric_pg._api.operations import Operations
from fabric_pg._comm.communicator import Communicator
from fabric_pg._formats import FORMAT_VERSION, require_known_format
from fabric_pg._runtime.runtime import Runtime
from fabric_pg._runtime.settings import BUILT_IN, Settings


class Group(Operations):
    """A named group of a collective. Get one as ``collective[name]``.

    A handle holds a name and no native object, so it can be copied, pickled and saved in a checkpoint. Once its
    group is destroyed it stays closed, even if the name is used again.
    """

    def __init__(self, runtime: Runtime, name: str) -> None:
        super().__init__()
        self._runtime, self._lease = runtime, runtime.lease()
        self._name = name
        self._epoch = runtime.groups.epochs[name]

    @property
    def name(self) -> str:
        """The group's name in its collective."""
        return self._name

    @property
    def ranks(self) -> tuple[int, ...]:
        """The members' global ranks, in the group's order."""
        return self._comm().members.ranks

    @property
    def rank(self) -> int:
        """This rank's index in `ranks`, or -1 on a non-member."""
        return self._comm().members.index

    @property
    def world_size(self) -> int:
        """The number of members."""
        return self._comm().members.size

    @property
    def is_member(self) -> bool:
        """Whether this rank is in the group."""
        return self.rank >= 0

    @property
    def transport(self) -> str:
        """What the group's CPU tensors travel by, such as ``"tcp"``."""
        return self._comm().transport_name

    @property
    def group(self) -> ProcessGroup:
        """A real process group of the same members, for DDP, FSDP and ``torch.distributed.*``.

        For members only. The others need not read it, but on Gloo the first read waits for a thread of each to
        connect. Its sockets stay open for as long as it is held.
        """
        return self._comm().expose_process_group()

    def setup(self, **kwargs: Any) -> Self:
        """Does nothing: a group opens with its collective, or with ``groups.create``."""
        return self

    def create_group(self, **kwargs: Any) -> Self:
        """Raises, since a group has its members. See ``groups.create``."""
        raise RuntimeError(f"{self!r} already owns a group. Make another with `collective.groups.create`.")

    def teardown(self) -> Self:
        """Destroy the group, unless it is built in or already closed. Every member calls this."""
        runtime = self._bound_runtime()
        table = runtime.groups
        is_current = self._name in table.comms and self._epoch >= table.epochs[self._name]
        if runtime.has_open_groups and is_current and self._name not in BUILT_IN:
            table.destroy([self._name])
        return self

    def _comm(self) -> Communicator:
        return self._bound_runtime().groups.get(self._name, self._epoch)

    def _handle(self) -> "Group":
        return self

    def _bound_runtime(self) -> Runtime:
        """A copy binds to the runtime that it finds first."""
        runtime = self._runtime
        if runtime.groups.is_new and (other := acting(runtime)) is not runtime:
            # Epochs mean nothing to another collective than the one that counted them.
            if other.uid != runtime.origin:
                self._epoch = other.groups.epochs[self._name]
            self._runtime, self._lease = other, other.lease()
        return self._runtime

    def __repr__(self) -> str:
        return f"Group({self._name!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and self.__getstate__() == other.__getstate__()

    def __hash__(self) -> int:
        return hash(self._name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        collective = self._runtime.origin or self._runtime.uid
        return {"version": FORMAT_VERSION, "collective": collective, "name": self._name, "epoch": self._epoch}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(self, state)
        self._group = None
        self._runtime = Runtime(Settings.parse(), origin=state["collective"])
        self._name, self._epoch = state["name"], state["epoch"]
