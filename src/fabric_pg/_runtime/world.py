"""Describes the world in which a collective opens: its rank, its size and its store."""

import functools
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, ProcessGroup, Store

from fabric_pg._c10d.backends import backend_name, require_known_backend, timeout_of
from fabric_pg._c10d.stores import default_store, tcp_client_of
from fabric_pg._control.attempts import join_attempt
from fabric_pg._control.plane import SLICE
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._elastic.membership import Membership
from fabric_pg._network.offers import Binding
from fabric_pg._network.ports import Address
from fabric_pg._process.processes import ProcessTable
from fabric_pg._process.threads import Task

T = TypeVar("T")

DEFAULT_TIMEOUT = 1800.0
# Ranks start at different times, which says nothing about how long one operation may take.
_LAUNCH_SECONDS = 60.0

# By default group: the store of the last job on it, and its ranks.
_FORMER_JOBS: "weakref.WeakKeyDictionary[ProcessGroup, tuple[Store, ProcessTable]]" = weakref.WeakKeyDictionary()


class Handover(NamedTuple):
    """What a generation after the first need not find out again."""

    generation: int
    member_ids: list[int]
    # What each rank is in the job at its full size, and that size.
    seats: list[int]
    full_size: int
    # None on a spare.
    processes: ProcessTable | None
    network: Binding | Cause
    # False when a recovered job is opened once more, after an orderly end.
    lacks_default_group: bool

    @classmethod
    def within(cls, membership: Membership, network: Binding | Cause, lacks_default_group: bool) -> "Handover":
        members, seats = membership.members, (membership.taken_seats, len(membership.seats))
        processes = membership.processes.renumbered(members) if membership.is_seated else None
        return cls(membership.generation, members, *seats, processes, network, lacks_default_group)


@dataclass(frozen=True)
class WorldSpec:
    """Where one generation runs. The functions below make one for each way of starting."""

    rank: int
    size: int
    store: Store | None
    timeout: float
    backend: str
    # What torch's default group is to this collective. "none" keeps out of torch's tables altogether.
    default_group: Literal["none", "borrowed", "owned"] = "none"
    # Arguments for `init_process_group`, if it is "owned" or a recovery makes it anew.
    init_arguments: dict[str, Any] = field(default_factory=dict)
    # Attached to Fabric or Trainer, a collective aborts every process group in the process.
    is_attached: bool = False
    device_type: str = "cpu"
    handover: Handover | None = None
    # Whether torch has made rank 0 wait until all ranks had connected to its store.
    all_have_connected: bool = False
    # Of the last job on the same default group.
    former_processes: ProcessTable | None = None
    # Whether `store` is known to hold no keys of workers that torchrun has ended.
    is_of_this_attempt: bool = False
    # Where a process that is started again in place of one of these would look for the job.
    address_for_rejoining: Address | None = None

    @property
    def launch_timeout(self) -> float:
        return max(self.timeout, _LAUNCH_SECONDS)

    @property
    def member_ids(self) -> list[int]:
        """The id of each rank."""
        return list(range(self.size)) if self.handover is None else self.handover.member_ids

    @property
    def seats(self) -> list[int]:
        """The rank that each would have in the job at its full size."""
        return list(range(self.size)) if self.handover is None else self.handover.seats

    @property
    def full_size(self) -> int:
        return self.size if self.handover is None else self.handover.full_size

    @property
    def store_host(self) -> int | None:
        """The rank whose end would be the store's end."""
        is_ours = self.store is not None and tcp_client_of(self.store) is not None and not _is_the_agents(self.store)
        return 0 if is_ours or (self.handover is not None and self.handover.generation > 0) else None

    @property
    def main_address(self) -> str | None:
        if self.store is None or self.size == 1:
            return None
        client = tcp_client_of(self.store)
        return os.environ.get("MASTER_ADDR") if client is None else client.host

    def for_this_attempt(self, warn_after: float | None) -> "WorldSpec":
        """Every rank calls this. torchrun's store still has the keys of the workers that it has restarted."""
        if (store := self.store) is None or self.size == 1 or self.is_of_this_attempt or not _is_the_agents(store):
            return self
        join = functools.partial(join_attempt, store, self.rank, self.size, self.launch_timeout, warn_after)
        return replace(self, store=connect_on_thread(join), is_of_this_attempt=True)

    def owning_default_group(self, store: Store | None, backend: str | None = None, **arguments: Any) -> "WorldSpec":
        return replace(self, store=store, default_group="owned", init_arguments={"backend": backend, **arguments})


def on_default_group(backend: str | None, timeout: float | None, device: torch.device | None = None) -> WorldSpec:
    """`device` is Lightning's, and makes the collective an attached one."""
    group = dist.group.WORLD
    assert group is not None
    require_known_backend(group, device.type if device else None)
    backend = backend or backend_name(group)
    store, processes = _FORMER_JOBS.get(group, (None, None))
    return WorldSpec(
        rank=group.rank(),
        size=group.size(),
        store=store or default_store(),
        timeout=timeout or timeout_of(group) or DEFAULT_TIMEOUT,
        backend=backend,
        default_group="borrowed",
        is_attached=device is not None,
        device_type=device.type if device else _device_type(backend),
        former_processes=processes,
        is_of_this_attempt=store is not None,
    )


def remember_job(spec: WorldSpec, processes: ProcessTable) -> None:
    """For the next job on the default group, which may belong to another collective."""
    if spec.default_group == "borrowed" and spec.store is not None and dist.group.WORLD is not None:
        _FORMER_JOBS[dist.group.WORLD] = (spec.store, processes)


def after_rendezvous(store: Store, rank: int, size: int, timeout: float, device: torch.device) -> WorldSpec:
    """A job of ours can keep a store alive that torch has let go of, and then torch finds its old keys in it."""
    if _is_the_agents(store):
        return ahead_of_default_group(store, rank, size, timeout, device)
    count = store.add(f"fabric_pg/default-groups/{rank}", 1)
    spec = ahead_of_default_group(PrefixStore(f"default-group-{count}", store), rank, size, timeout, device)
    return replace(spec, all_have_connected=count == 1 and tcp_client_of(store) is not None)


def ahead_of_default_group(
    store: Store | None, rank: int, size: int, timeout: float, device: torch.device
) -> WorldSpec:
    """While Lightning makes its default group, before any backend connects."""
    return WorldSpec(rank, size, store, timeout, "gloo", "borrowed", {}, True, device.type)


def on_one_device(backend: str | None, timeout: float | None, device: torch.device) -> WorldSpec:
    backend = backend or ("nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo")
    return WorldSpec(0, 1, None, timeout or DEFAULT_TIMEOUT, backend, is_attached=True, device_type=device.type)


def on_store(store: Store | None, rank: int, size: int, backend: str, timeout: float) -> WorldSpec:
    return WorldSpec(rank, size, store, timeout, backend, device_type=_device_type(backend))


def connect_on_thread(function: Callable[[], T]) -> T:
    """Keeps the caller responsive to Ctrl+C."""
    task = Task("connect", function)
    while not task.poll(SLICE):
        pass
    return task.result()


def agent_has_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _is_the_agents(store: Store) -> bool:
    """The store of a recovery is not, and a later job may run on that."""
    client = tcp_client_of(store)
    return agent_has_store() and client is not None and str(client.port) == os.environ.get("MASTER_PORT")


def _device_type(backend: str) -> str:
    return "cuda" if backend == "nccl" else "cpu"
