"""`collective.groups`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, overload

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from fabric_pg import _compat
from fabric_pg._arguments import (
    Duration,
    as_backend,
    as_integer,
    as_name,
    as_optional_seconds,
    as_ranks,
    require_in_world,
)
from fabric_pg._connector import Connector
from fabric_pg._group import Group
from fabric_pg._ops import objects
from fabric_pg._ops.channel import Channel
from fabric_pg._ops.plan import Plan
from fabric_pg._scope import Scope, State
from fabric_pg._settings import BUILT_IN, WORLD
from fabric_pg._transports.protocol import Call

_NO_DEFAULT: Any = object()


class Registry(Mapping[str, Group]):
    """The open groups of one collective, by name. Thread-safe."""

    def __init__(self, scope: Scope) -> None:
        self._own_scope, self._lease = scope, scope.lease()

    def create(
        self,
        name: str,
        ranks: Iterable[int] | Tensor,
        *,
        backend: str | None = None,
        timeout: Duration | None = None,
    ) -> Group:
        """Open a group of these global ranks, in this order.

        Every member calls this, and waits for the others. Other ranks need not; if they do, they get a
        non-member's handle at once. `backend` and `timeout` default to the collective's.
        """
        name, members = as_name("name", name), as_ranks("ranks", ranks)
        backend, seconds = as_backend(backend), as_optional_seconds("timeout", timeout)
        scope = self._scope
        require_in_world("ranks", members, scope.connector.job.size)
        scope.add(name, lambda connector: connector.open(name, members, backend, seconds))
        return Group(scope, name)

    def split(self, name: str, color: int | str | None, key: int | None = None) -> Group:
        """Open a group for each `color`, ordered by `key` and then by rank. Every rank of the world calls this.

        A rank whose `color` is None stays out, and gets a non-member's handle.
        """
        scope = self._scope
        world = scope.channel(WORLD)

        def prepare() -> Plan[objects.Unpickle]:
            own_color = color if color is None or isinstance(color, str | bool) else as_integer("color", color)
            choice = (own_color, world.members.index if key is None else as_integer("key", key))
            call = Call("split", (repr(as_name("name", name)),))
            return objects.all_gather(world.members, call, choice, [None] * world.members.size)

        def open_channel(connector: Connector) -> Channel:
            choices = world.run(prepare, None)()
            own = choices[world.members.index][0]
            keys = {rank: key for rank, (other, key) in enumerate(choices) if own is not None and other == own}
            return connector.open(name, tuple(sorted(keys, key=keys.__getitem__)))

        scope.add(name, open_channel)
        return Group(scope, name)

    def adopt(self, name: str, process_group: ProcessGroup) -> Group:
        """Give a name to a group made elsewhere. It is held weakly, and never destroyed.

        Every member calls this, and waits for the others. A rank to which torch gave `NON_GROUP_MEMBER` gets a
        non-member's handle at once.
        """
        name, scope = as_name("name", name), self._scope
        given: object = process_group
        if given == dist.GroupMember.NON_GROUP_MEMBER:
            scope.add(name, lambda connector: connector.open(name, ()))
            return Group(scope, name)
        if not isinstance(given, ProcessGroup):
            raise TypeError(f"`process_group` must be a torch `ProcessGroup`, not {given!r}.")
        if not _compat.is_registered(given):
            raise ValueError("torch does not know `process_group`. Pass a live one from `new_group` or a mesh.")
        job = scope.connector.job
        if (dist.get_rank(), dist.get_world_size()) != (job.rank, job.size):
            raise ValueError("`process_group` counts its ranks in another world than this collective's.")
        ranks = tuple(dist.get_process_group_ranks(given))
        scope.add(name, lambda connector: connector.open(name, ranks, borrowed=given))
        return Group(scope, name)

    def destroy(self, name: str) -> None:
        """Close a group and free its sockets, threads and memory. Every member calls this, in its own time."""
        self._scope.destroy([name])

    def destroy_all(self) -> None:
        """Destroy every group but the built-in ones."""
        self._scope.destroy(name for name in self if name not in BUILT_IN)

    def __getitem__(self, name: str) -> Group:
        scope = self._scope
        # A module may take the handle of a declared group before launch.
        if not (scope.state is State.NEW and name in scope.declared):
            scope.channel(name)
        return Group(scope, name)

    @overload
    def get(self, name: str, /) -> Group: ...
    @overload
    def get(self, name: str, default: Any) -> Any: ...
    def get(self, name: str, default: Any = _NO_DEFAULT) -> Any:
        """Like ``[name]``, it raises for an unknown or destroyed name, unless it is given a default."""
        return self[name] if default is _NO_DEFAULT or name in self else default

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __repr__(self) -> str:
        return f"<groups {self._names()}>"

    @property
    def _scope(self) -> Scope:
        return self._own_scope.acting()

    def _names(self) -> list[str]:
        scope = self._scope
        return list(scope.channels) if scope.state is State.OPEN else []
