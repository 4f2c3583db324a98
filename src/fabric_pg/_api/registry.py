"""`Registry`: what `collective.groups` returns."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, overload

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from fabric_pg._api.group import Group
from fabric_pg._api.lookup import acting
from fabric_pg._arguments import (
    Duration,
    as_backend,
    as_integer,
    as_name,
    as_optional_seconds,
    as_ranks,
    require_in_world,
)
from fabric_pg._c10d.backends import require_known_backend
from fabric_pg._c10d.tables import is_registered
from fabric_pg._comm.plan import Plan
from fabric_pg._control.tracker import WORLD
from fabric_pg._ops import objects
from fabric_pg._runtime.runtime import Runtime
from fabric_pg._runtime.settings import BUILT_IN
from fabric_pg._transports.protocol import Call

_NO_DEFAULT: Any = object()


class Registry(Mapping[str, Group]):
    """The open groups of one collective, by name. Thread-safe."""

    def __init__(self, runtime: Runtime) -> None:
        self._own_runtime, self._lease = runtime, runtime.lease()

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
        runtime = self._runtime
        require_in_world("ranks", members, runtime.groups.factory.control.size)
        runtime.groups.create(name, members, backend=backend, timeout=seconds)
        return Group(runtime, name)

    def split(self, name: str, color: int | str | None, key: int | None = None) -> Group:
        """Open a group for each `color`, ordered by `key` and then by rank. Every rank of the world calls this.

        A rank whose `color` is None stays out, and gets a non-member's handle.
        """
        runtime = self._runtime
        world = runtime.groups.get(WORLD)

        def prepare() -> Plan[objects.Unpickle]:
            own_color = color if color is None or isinstance(color, str | bool) else as_integer("color", color)
            choice = (own_color, world.members.index if key is None else as_integer("key", key))
            call = Call("split", (repr(as_name("name", name)),))
            return objects.all_gather(world.members, call, choice, [None] * world.members.size)

        def find_ranks() -> tuple[int, ...]:
            choices = world.run(prepare, None)()
            own = choices[world.members.index][0]
            keys = {rank: key for rank, (other, key) in enumerate(choices) if own is not None and other == own}
            return tuple(sorted(keys, key=keys.__getitem__))

        runtime.groups.create(name, find_ranks)
        return Group(runtime, name)

    def adopt(self, name: str, process_group: ProcessGroup) -> Group:
        """Give a name to a group made elsewhere. It is held weakly, and never destroyed.

        Every member calls this, and waits for the others. A rank to which torch gave `NON_GROUP_MEMBER` gets a
        non-member's handle at once.
        """
        name, runtime = as_name("name", name), self._runtime
        given: object = process_group
        if given == dist.GroupMember.NON_GROUP_MEMBER:
            runtime.groups.create(name, ())
            return Group(runtime, name)
        if not isinstance(given, ProcessGroup):
            raise TypeError(f"`process_group` must be a torch `ProcessGroup`, not {given!r}.")
        if not is_registered(given):
            raise ValueError("torch does not know `process_group`. Pass a live one from `new_group` or a mesh.")
        require_known_backend(given, runtime.current.spec.device_type)
        control = runtime.groups.factory.control
        if (dist.get_rank(), dist.get_world_size()) != (control.rank, control.size):
            raise ValueError("`process_group` counts its ranks in another world than this collective's.")
        ranks = tuple(dist.get_process_group_ranks(given))
        runtime.groups.create(name, ranks, borrowed=given)
        return Group(runtime, name)

    def destroy(self, name: str) -> None:
        """Close a group and free its sockets, threads and memory. Every member calls this, in its own time."""
        self._runtime.groups.destroy([name])

    def destroy_all(self) -> None:
        """Destroy every group but the built-in ones."""
        self._runtime.groups.destroy(name for name in self if name not in BUILT_IN)

    def __getitem__(self, name: str) -> Group:
        runtime = self._runtime
        # A module may take the handle of a declared group before launch.
        if not (runtime.groups.is_new and name in runtime.groups.declared):
            runtime.groups.get(name)
        return Group(runtime, name)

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
    def _runtime(self) -> Runtime:
        return acting(self._own_runtime)

    def _names(self) -> list[str]:
        table = self._runtime.groups
        return list(table.comms) if table.is_open else []
