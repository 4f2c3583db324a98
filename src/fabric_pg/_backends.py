"""Makes the native backends of a job's groups, on devices and store connections that they share."""

import threading
from dataclasses import replace

import torch.distributed as dist
from torch.distributed import PrefixStore, ProcessGroup, Store

from fabric_pg import _compat
from fabric_pg._compat import Backend, GlooDevice
from fabric_pg._control.board import own_connection
from fabric_pg._control.cause import Cause
from fabric_pg._network.offers import Binding
from fabric_pg._network.trial import CONNECT_SECONDS
from fabric_pg._ops.members import Members
from fabric_pg._site import Site
from fabric_pg._transports.gloo import GlooTransport
from fabric_pg._transports.gloo_lazy import Anchors
from fabric_pg._transports.nccl_watchdog import muzzled_watchdog
from fabric_pg._transports.pieces import MissingTransport
from fabric_pg._transports.process_groups import GroupName, OwnedGroup
from fabric_pg._transports.protocol import Transport


def without_gloo(cause: Cause) -> str:
    return f"This needs Gloo, and the job was started with NCCL alone, because {cause.message}"


class Backends:
    """Making one blocks in native code until all members have come, so callers do it on a spare thread."""

    def __init__(self, site: Site, prefix: str, binding: Binding | Cause, anchors: Anchors, is_checked: bool) -> None:
        self._site = site
        self._prefix = prefix
        self._binding = binding
        self._anchors = anchors
        self._is_checked = is_checked
        self._devices: list[GlooDevice] = []
        self._idle_stores: list[Store] = []
        self._lock = threading.Lock()

    def release(self) -> None:
        """Drop the sockets that all groups have shared."""
        self._devices.clear()
        self._idle_stores.clear()
        self._site = replace(self._site, store=None)

    def plan_process_group(self, members: Members, key: str, backend: str, timeout: float) -> OwnedGroup:
        in_tables = self._site.default_group != "none" or self._site.is_attached
        name = GroupName(key, is_shared=in_tables)

        def make() -> tuple[ProcessGroup, Store]:
            store = self._prefixed(self._site.store if members.size > 1 else None, f"{key}/public")
            if backend == "nccl":
                with muzzled_watchdog():
                    native = _compat.new_nccl_backend(store, members.index, members.ranks, name.text, timeout)
            else:
                native = self._new_gloo(members, f"{key}/public", timeout)
            return _compat.new_process_group(store, native, name.text, members.name), store

        return OwnedGroup(make, members.ranks, name, in_tables)

    def new_transport(self, members: Members, key: str, timeout: float) -> Transport:
        if not isinstance(self._binding, Binding):
            return MissingTransport()
        return GlooTransport(self._new_gloo(members, f"{key}/calls", timeout), self._is_checked, self._binding.is_lazy)

    def keys_of(self, key: str, members: Members) -> list[str]:
        """Where Gloo has published this member's addresses. A lazy backend may still have to read them."""
        if not isinstance(self._binding, Binding) or self._binding.is_lazy:
            return []
        devices = range(len(self._binding.endpoints))
        return [f"{key}/{backend}/{device}/{members.index}" for backend in ("calls", "public") for device in devices]

    def _new_gloo(self, members: Members, key: str, timeout: float) -> Backend:
        if not isinstance(binding := self._binding, Binding):
            raise RuntimeError(without_gloo(binding))
        binding.require_room(self._site.rank, members.size)
        with self._lock:
            devices = self._devices or binding.open_devices()
            # A lazy device shuts down with the first of its backends that ends.
            self._devices = [] if binding.is_lazy else devices
            # Gloo blocks its store's connection while it connects, so threads that open groups need one each.
            store = self._idle_stores.pop() if self._idle_stores and members.size > 1 else None
        if store is None and members.size > 1:
            assert self._site.store is not None
            store = own_connection(self._site.store)
        backend = _compat.new_gloo_backend(
            self._prefixed(store, key), members.index, members.size, devices, max(timeout, CONNECT_SECONDS)
        )
        if binding.is_lazy:
            self._anchors.cast(key.partition("/")[0], backend)
        _compat.set_gloo_timeout(backend, timeout)
        if store is not None:
            self._idle_stores.append(store)
        return backend

    def _prefixed(self, store: Store | None, key: str) -> Store:
        return dist.HashStore() if store is None else PrefixStore(f"{self._prefix}/{key}", store)
