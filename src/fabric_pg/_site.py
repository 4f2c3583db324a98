"""Where a collective opens: which rank it is, and on which store. From Lightning, torch, or `setup()`."""

import contextlib
import functools
import os
import socket
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, ProcessGroup, Store, TCPStore

from fabric_pg import _compat
from fabric_pg._arguments import as_integer
from fabric_pg._control.attempts import join_attempt
from fabric_pg._control.board import client_behind, count_jobs, is_served
from fabric_pg._control.cause import Cause
from fabric_pg._control.job import SLICE
from fabric_pg._control.roster import Roster
from fabric_pg._errors import CollectiveTimeoutError
from fabric_pg._network.offers import Binding
from fabric_pg._threads import Deadline, Task

T = TypeVar("T")

DEFAULT_TIMEOUT = 1800.0
# Ranks start at different times, which says nothing about how long one operation may take.
_LAUNCH_SECONDS = 60.0

# By default group: the store of the last job on it, and its ranks.
_FORMER_JOBS: "weakref.WeakKeyDictionary[ProcessGroup, tuple[Store, Roster]]" = weakref.WeakKeyDictionary()


class Heritage(NamedTuple):
    """What a generation after the first need not find out again."""

    generation: int
    # What each rank was in the first.
    ids: list[int]
    roster: Roster
    binding: Binding | Cause
    # False when a recovered job is opened once more, after an orderly end.
    lacks_default_group: bool


@dataclass(frozen=True)
class Site:
    rank: int
    size: int
    store: Store | None
    timeout: float
    backend: str
    # What torch's default group is to this collective. "none" keeps out of torch's tables altogether.
    default_group: Literal["none", "borrowed", "owned"] = "none"
    # Arguments for `init_process_group`, if it is "owned" or a recovery makes it anew.
    init_arguments: dict[str, Any] = field(default_factory=dict)
    # Attached to Fabric or Trainer, a collective speaks for the job, and aborts every group in the process.
    is_attached: bool = False
    device_type: str = "cpu"
    heritage: Heritage | None = None
    # Whether torch has made rank 0 wait until all ranks had connected to its store.
    all_have_connected: bool = False
    # Of the last job on the same default group.
    former_roster: Roster | None = None
    # Whether `store` is known to hold no keys of workers that torchrun has ended.
    is_of_this_attempt: bool = False

    @property
    def launch_timeout(self) -> float:
        return max(self.timeout, _LAUNCH_SECONDS)

    @property
    def store_host(self) -> int | None:
        """The rank whose end would be the store's end."""
        is_ours = self.store is not None and is_served(self.store) and not _is_the_agents(self.store)
        return 0 if is_ours or self.heritage is not None else None

    @property
    def main_address(self) -> str | None:
        if self.store is None or self.size == 1:
            return None
        client = client_behind(self.store)
        return os.environ.get("MASTER_ADDR") if client is None else client.host

    def for_this_attempt(self, warn_after: float | None) -> "Site":
        """Every rank calls this. torchrun's store still has the keys of the workers that it has restarted."""
        if (store := self.store) is None or self.size == 1 or self.is_of_this_attempt or not _is_the_agents(store):
            return self
        join = functools.partial(join_attempt, store, self.rank, self.size, self.launch_timeout, warn_after)
        return replace(self, store=_interruptibly(join), is_of_this_attempt=True)

    def owning_default_group(self, store: Store, backend: str | None = None, **arguments: Any) -> "Site":
        return replace(self, store=store, default_group="owned", init_arguments={"backend": backend, **arguments})


def on_default_group(backend: str | None, timeout: float | None, device: torch.device | None = None) -> Site:
    """`device` is Lightning's, and makes the site an attached one."""
    group = dist.group.WORLD
    assert group is not None
    backend = backend or _compat.backend_name(group)
    store, roster = _FORMER_JOBS.get(group, (None, None))
    return Site(
        rank=group.rank(),
        size=group.size(),
        store=store or _compat.default_store(),
        timeout=timeout or _compat.timeout_of(group) or DEFAULT_TIMEOUT,
        backend=backend,
        default_group="borrowed",
        is_attached=device is not None,
        device_type=device.type if device else _device_type(backend),
        former_roster=roster,
        is_of_this_attempt=store is not None,
    )


def note_job(site: Site, roster: Roster) -> None:
    """For the next job on the default group, which may belong to another collective."""
    if site.default_group == "borrowed" and site.store is not None and dist.group.WORLD is not None:
        _FORMER_JOBS[dist.group.WORLD] = (site.store, roster)


def after_rendezvous(store: Store, rank: int, size: int, timeout: float, device: torch.device) -> Site:
    """A job of ours can keep a store alive that torch has let go of, and then torch finds its old keys in it."""
    if _is_the_agents(store):
        return ahead_of_default_group(store, rank, size, timeout, device)
    count = store.add(f"fabric_pg/default-groups/{rank}", 1)
    site = ahead_of_default_group(PrefixStore(f"default-group-{count}", store), rank, size, timeout, device)
    return replace(site, all_have_connected=count == 1 and is_served(store))


def ahead_of_default_group(store: Store, rank: int, size: int, timeout: float, device: torch.device) -> Site:
    """While Lightning makes its default group, before any backend connects."""
    return Site(rank, size, store, timeout, "gloo", "borrowed", {}, True, device.type)


def on_one_device(backend: str | None, timeout: float | None, device: torch.device) -> Site:
    backend = backend or ("nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo")
    return Site(0, 1, None, timeout or DEFAULT_TIMEOUT, backend, is_attached=True, device_type=device.type)


def on_store(store: Store | None, rank: int, size: int, backend: str, timeout: float) -> Site:
    return Site(rank, size, store, timeout, backend, device_type=_device_type(backend))


def has_nccl() -> bool:
    # Unlike `is_available`, counting leaves this process free to fork workers that use CUDA.
    return dist.is_nccl_available() and torch.cuda.device_count() > 0


def find_rank(rank: Any, world_size: Any, init_method: str | None) -> tuple[int, int]:
    """From the arguments, else from the URL, else from the launcher's environment."""
    query = dict(parse_qsl(urlparse(init_method or "").query))
    found = []
    for argument, value in (("rank", rank), ("world_size", world_size)):
        if value is None or (isinstance(value, int) and value == -1):
            text = query.get(argument) or os.environ.get(argument.upper())
            if not text:
                raise ValueError(
                    f"`setup()` needs `{argument}`. Pass it, or set {argument.upper()} as torchrun does. "
                    "With Fabric or Trainer, pass the collective in `plugins=[...]` instead."
                )
            value = int(text)
        found.append(as_integer(argument, value))
    rank, size = found
    if not 0 <= rank < size:
        raise ValueError(f"`rank` is {rank}, which is out of range for `world_size` {size}. Ranks count from 0.")
    return rank, size


def connect(init_method: str | None, address: str | None, port: Any, rank: int, size: int, seconds: float) -> Store:
    """Start or find the job's store."""
    url = urlparse(init_method or "env://")
    if url.scheme == "tcp":
        address, port = url.hostname, url.port
    elif url.scheme == "env":
        # The launcher knows better than the script, as in Lightning's own class.
        address, port = os.environ.get("MASTER_ADDR") or address, os.environ.get("MASTER_PORT") or port
    else:
        meeting = dist.rendezvous(str(init_method), rank, size, timeout=timedelta(seconds=seconds))
        store: Store = _interruptibly(lambda: next(meeting)[0])
        return store
    if size == 1:
        return dist.HashStore()
    if not address or not str(port).isdecimal() or not 0 < int(port) < 1 << 16:
        raise ValueError(
            f"`setup()` needs `main_address` and a `main_port` from 1 to 65535, and has {address!r} and "
            f"{port!r}. Pass them, or set MASTER_ADDR and MASTER_PORT as torchrun does."
        )
    open_store = functools.partial(TCPStore, address, int(port), timeout=timedelta(seconds=seconds))
    if _agent_has_store():
        return _interruptibly(open_store)
    if rank == 0:
        return open_store(is_master=True, wait_for_workers=False, multi_tenant=True)
    deadline = Deadline(seconds)
    while deadline.remaining:
        found = _interruptibly(lambda: _store_of_new_job(open_store, (address, int(port)), rank))
        if found is not None:
            return found
        time.sleep(2 * SLICE)
    raise CollectiveTimeoutError(
        f"rank 0 did not open the job's store at {address}:{port} within {seconds:g} s. "
        "Is it running, and can this host reach that address?",
        ranks=[0],
        op="setup",
    )


def _store_of_new_job(open_store: Callable[[], Store], address: tuple[str, int], rank: int) -> Store | None:
    with contextlib.suppress(OSError, dist.DistError):
        # torch's client would retry a closed port by itself, loudly and deaf to Ctrl+C.
        socket.create_connection(address, timeout=5).close()
        store = open_store()
        # Straight after a teardown, the last job's store may still be on this port and about to go.
        if count_jobs(store, 0) > count_jobs(store, rank):
            return store
    return None


def _interruptibly(function: Callable[[], T]) -> T:
    task = Task("connect", function)
    while not task.poll(SLICE):
        pass
    return task.result()


def _agent_has_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _is_the_agents(store: Store) -> bool:
    """The store of a recovery is not, and a later job may run on that."""
    client = client_behind(store)
    return _agent_has_store() and client is not None and str(client.port) == os.environ.get("MASTER_PORT")


def _device_type(backend: str) -> str:
    return "cuda" if backend == "nccl" else "cpu"
