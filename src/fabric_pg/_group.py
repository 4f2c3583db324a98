"""The handle of a named group."""

from typing import Any

from torch.distributed import ProcessGroup
from typing_extensions import Self

from fabric_pg._formats import FORMAT_VERSION, require_known_format
from fabric_pg._operations import Operations
from fabric_pg._ops.channel import Channel
from fabric_pg._scope import Scope, State
from fabric_pg._settings import BUILT_IN


class Group(Operations):
    """A named group of a collective. Get one as ``collective[name]``.

    A handle holds a name and no native object, so it can be copied, pickled and saved in a checkpoint. Once its
    group is destroyed it stays closed, even if the name is used again.
    """

    def __init__(self, scope: Scope, name: str) -> None:
        super().__init__()
        self._scope, self._lease = scope, scope.lease()
        self._name = name
        self._epoch = scope.epochs[name]

    @property
    def name(self) -> str:
        return self._name

    @property
    def ranks(self) -> tuple[int, ...]:
        """The members' global ranks, in the group's order."""
        return self._channel().members.ranks

    @property
    def rank(self) -> int:
        """This rank's index in `ranks`, or -1 on a non-member."""
        return self._channel().members.index

    @property
    def world_size(self) -> int:
        """The number of members."""
        return self._channel().members.size

    @property
    def is_member(self) -> bool:
        return self.rank >= 0

    @property
    def transport(self) -> str:
        """What the group's CPU tensors travel by, such as ``"tcp"``."""
        return self._channel().transport_name

    @property
    def group(self) -> ProcessGroup:
        """A real process group of the same members, for DDP, FSDP and ``torch.distributed.*``.

        Local, for members only. Its sockets stay open for as long as it is held.
        """
        return self._channel().hand_out_process_group()

    def setup(self, **kwargs: Any) -> Self:
        """Does nothing: a group opens with its collective, or with ``groups.create``."""
        return self

    def create_group(self, **kwargs: Any) -> Self:
        raise RuntimeError(f"{self!r} already owns a group. Make another with `collective.groups.create`.")

    def teardown(self) -> Self:
        """Destroy the group, unless it is built in or already closed. Every member calls this."""
        scope = self._bound_scope()
        is_current = scope.is_open and self._name in scope.channels and self._epoch >= scope.epochs[self._name]
        if is_current and self._name not in BUILT_IN:
            scope.destroy([self._name])
        return self

    def _channel(self) -> Channel:
        return self._bound_scope().channel(self._name, self._epoch)

    def _handle(self) -> "Group":
        return self

    def _bound_scope(self) -> Scope:
        scope = self._scope
        if scope.state is State.NEW and (acting := scope.acting()) is not scope:
            # Epochs mean nothing to another collective than the one that counted them.
            if acting.uid != scope.origin:
                self._epoch = acting.epochs[self._name]
            self._scope, self._lease = acting, acting.lease()
        return self._scope

    def __repr__(self) -> str:
        return f"Group({self._name!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and self.__getstate__() == other.__getstate__()

    def __hash__(self) -> int:
        return hash(self._name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        collective = self._scope.origin or self._scope.uid
        return {"version": FORMAT_VERSION, "collective": collective, "name": self._name, "epoch": self._epoch}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(self, state)
        self._group = None
        self._scope, self._name, self._epoch = (
            Scope(origin=state["collective"]),
            state["name"],
            state["epoch"],
        )
