"""Builds the native backends of a generation's groups."""

import functools
import threading
from collections.abc import Iterable

import torch.distributed as dist
from torch.distributed import PrefixStore, ProcessGroup, Store

from fabric_pg._c10d.backends import (
    Backend,
    GlooDevice,
    new_gloo_backend,
    new_process_group,
    set_gloo_timeout,
)
from fabric_pg._c10d.groups import GroupName, OwnedGroup
from fabric_pg._c10d.nccl import new_nccl_backend
from fabric_pg._c10d.nccl_watchdog import nccl_watchdog_disabled
from fabric_pg._c10d.stores import own_connection
from fabric_pg._comm.members import Members
from fabric_pg._network.gloo_network import GlooNetwork
from fabric_pg._network.probe import CONNECT_SECONDS
from fabric_pg._process.limits import require_resources
from fabric_pg._runtime.settings import NODE
from fabric_pg._runtime.world import WorldSpec
from fabric_pg._transports.gloo.mesh import Mesh


class BackendFactory:
    """Shares Gloo's devices and store connections among them. Building blocks until all members have arrived."""

    def __init__(self, spec: WorldSpec, prefix: str, network: GlooNetwork) -> None:
        self._rank, self._store = spec.rank, spec.store
        self._uses_torchs_tables = spec.default_group != "none" or spec.is_attached
        self._prefix = prefix
        self._network = network
        self._devices: list[GlooDevice] = []
        self.has_built_mesh = False
        self.transport_name = "none" if network.binding is None else network.binding.transport
        self._idle_stores: list[Store] = []
        self._lock = threading.Lock()

    def release(self) -> None:
        """Drop the sockets that all groups have shared."""
        self._devices.clear()
        self._idle_stores.clear()
        self._store = None

    def new_group(self, members: Members, key: str, backend: str, timeout: float) -> OwnedGroup:
        """Its process group is built on first use."""
        name = GroupName(key, is_shared=self._uses_torchs_tables)

        def build() -> tuple[ProcessGroup, Store]:
            store = self._prefixed(self._store if members.size > 1 else None, f"{key}/public")
            if backend == "nccl":
                # Every job has the group of a host, and few send anything in it.
                has_pairs = members.size > 2 and members.name != NODE
                with nccl_watchdog_disabled():
                    native = new_nccl_backend(store, members.index, members.ranks, name.text, timeout, has_pairs)
            else:
                native = self.new_gloo(members, f"{key}/public", timeout)
            return new_process_group(store, native, name.text, members.name), store

        return OwnedGroup(build, members.ranks, name, self._uses_torchs_tables)

    def new_mesh(self, members: Members, key: str) -> Mesh:
        return Mesh(functools.partial(self.new_gloo, members, key), members.index, members.size, self._network.is_lazy)

    def new_pair(self, store: Store, peer: int) -> Backend:
        """For messages between this rank and one other, which need no worker threads and one interface."""
        assert self._network.binding is not None
        require_resources(self._rank, sockets=len(self._network.binding.endpoints), threads=1)
        devices = self._shared_devices()
        device = devices[(self._rank + peer) % len(devices)]
        return new_gloo_backend(store, int(self._rank > peer), 2, [device], CONNECT_SECONDS, _threads=0)

    def keys_of(self, key: str, index: int, backends: Iterable[str]) -> list[str]:
        """Where Gloo has published a member's addresses. A lazy backend may still have to read them."""
        binding = self._network.binding
        devices = range(0 if binding is None or binding.is_lazy else len(binding.endpoints))
        return [f"{key}/{backend}/{device}/{index}" for backend in backends for device in devices]

    def new_gloo(self, members: Members, key: str, timeout: float) -> Backend:
        if (binding := self._network.binding) is None:
            raise RuntimeError(self._network.why_missing)
        binding.require_resources(self._rank, members.size)
        self.has_built_mesh |= members.size > 1
        # A lazy device shuts down with the first of its backends that ends.
        devices = binding.open_devices() if binding.is_lazy else self._shared_devices()
        with self._lock:
            # Gloo blocks its store's connection while it connects, so threads that open groups need one each.
            store = self._idle_stores.pop() if self._idle_stores and members.size > 1 else None
        if store is None and members.size > 1:
            assert self._store is not None
            store = own_connection(self._store)
        seconds = max(timeout, CONNECT_SECONDS)
        backend = new_gloo_backend(self._prefixed(store, key), members.index, members.size, devices, seconds)
        if binding.is_lazy:
            self._network.abort_handles.add(key.partition("/")[0], backend)
        set_gloo_timeout(backend, timeout)
        if store is not None:
            self._idle_stores.append(store)
        return backend

    def _shared_devices(self) -> list[GlooDevice]:
        with self._lock:
            self._devices = self._devices or self._network.open_eager_devices()
            return self._devices

    def _prefixed(self, store: Store | None, key: str) -> Store:
        return dist.HashStore() if store is None else PrefixStore(f"{self._prefix}/{key}", store)
