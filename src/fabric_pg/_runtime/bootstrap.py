"""Finds the rank and the store of a job that starts without Lightning, and opens it."""

import contextlib
import functools
import os
import socket
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
from torch.distributed import Store, TCPStore

from fabric_pg._arguments import as_integer
from fabric_pg._control.plane import SLICE
from fabric_pg._control.store import count_jobs
from fabric_pg._elastic.invitation import Invitation
from fabric_pg._errors import CollectiveTimeoutError
from fabric_pg._network.ports import Address
from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline
from fabric_pg._runtime import joining
from fabric_pg._runtime.rendezvous import JobIsRunning
from fabric_pg._runtime.runtime import Runtime
from fabric_pg._runtime.world import WorldSpec, agent_has_store, connect_on_thread, on_store

# Rank 0 waits this long for the ranks of a new job to come, or for the invitation of a running one.
_KNOCK_SECONDS = 2.0
_FIRST_PAUSE = 0.002
_KNOCK_KEY = "fabric_pg/knocked"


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


def open_standalone(
    runtime: Runtime, spec: WorldSpec, init_method: str | None, host: str | None, port: Any, arguments: dict[str, Any]
) -> None:
    """Without a store in `spec`, it finds one, and makes torch's default group with `arguments`."""
    settings = runtime.settings
    settings.require_fit(0, settings.working_size(spec.size) if settings.spares else spec.size, spec.backend)
    if spec.store is not None:
        return joining.begin(runtime, spec, None)
    address = _main_address(init_method, host, port, spec.size)
    own_address = address if joining.may_be_restarted() else None
    spec = replace(spec, address_for_rejoining=own_address)
    connect = functools.partial(_find_store, init_method, address, spec, own_address is not None)
    while True:
        if own_address is None:
            found: Store | Invitation = connect_on_thread(connect)
        else:
            found = joining.find_store_or_job(runtime, connect, own_address, spec.rank, spec.size)
        store, invitation = (None, found) if isinstance(found, Invitation) else (found, None)
        with contextlib.suppress(JobIsRunning):
            return joining.begin(runtime, spec.owning_default_group(store, **arguments), invitation)


def connect_to_job(url: str, rank: int, size: int, seconds: float) -> Store:
    """Start or find the store of a job that is about to begin."""
    spec, address = on_store(None, rank, size, "gloo", seconds), _main_address(url, None, None, size)
    return connect_on_thread(lambda: _find_store(url, address, spec, is_new=False))


def _main_address(init_method: str | None, host: str | None, port: Any, size: int) -> Address | None:
    """None if the job needs no `TCPStore`."""
    url = urlparse(init_method or "env://")
    if url.scheme not in ("tcp", "env") or size == 1:
        return None
    if url.scheme == "tcp":
        host, port = url.hostname, url.port
    else:
        # The launcher knows better than the script, as in Lightning's own class.
        host, port = os.environ.get("MASTER_ADDR") or host, os.environ.get("MASTER_PORT") or port
    if not host or not str(port).isdecimal() or not 0 < int(port) < 1 << 16:
        raise ValueError(
            f"`setup()` needs `main_address` and a `main_port` from 1 to 65535, and has {host!r} and "
            f"{port!r}. Pass them, or set MASTER_ADDR and MASTER_PORT as torchrun does."
        )
    return Address(host, int(port))


def _find_store(init_method: str | None, address: Address | None, spec: WorldSpec, is_new: bool) -> Store:
    """Start or find the job's store. It may block. A process that `is_new` may have a running job to return to."""
    timeout = timedelta(seconds=spec.timeout)
    if urlparse(init_method or "env://").scheme not in ("tcp", "env"):
        store: Store = next(dist.rendezvous(str(init_method), spec.rank, spec.size, timeout=timeout))[0]
        return store
    if address is None:
        return dist.HashStore()
    open_store = functools.partial(TCPStore, *address, timeout=timeout)
    if agent_has_store():
        return open_store()
    if spec.rank == 0:
        store = open_store(is_master=True, wait_for_workers=False, multi_tenant=True)
        patience = Deadline(_KNOCK_SECONDS if is_new else 0)
        # No backoff: the store is in this process, and all ranks wait for this one.
        while patience.remaining and store.add(_KNOCK_KEY, 0) < spec.size - 1 and not Invitation.read(store):
            clock.sleep(_FIRST_PAUSE)
        return store
    deadline, pause = Deadline(spec.timeout), _FIRST_PAUSE
    while deadline.remaining:
        if (found := _store_of_new_job(open_store, address, spec, is_new)) is not None:
            return found
        clock.sleep(pause)
        pause = min(2 * pause, 2 * SLICE)
    raise CollectiveTimeoutError(
        f"rank 0 did not open the job's store at {address.host}:{address.port} within {spec.timeout:g} s. "
        "Is it running, and can this host reach that address?",
        ranks=[0],
        op="setup",
    )


def _store_of_new_job(open_store: Callable[[], Store], address: Address, spec: WorldSpec, is_new: bool) -> Store | None:
    with contextlib.suppress(OSError, dist.DistError):
        # torch's client would retry a closed port by itself, loudly and deaf to Ctrl+C.
        socket.create_connection(address, timeout=5).close()
        store = open_store()
        if is_new and Invitation.read(store) is not None:
            return store
        if store.add(f"{_KNOCK_KEY}/{spec.rank}", 1) == 1:
            store.add(_KNOCK_KEY, 1)
        # Straight after a teardown, the last job's store may still be on this port and about to go.
        joined, patience = count_jobs(store, spec.rank), Deadline(SLICE if is_new else 0)
        if patience.poll_until(lambda: count_jobs(store, 0) > joined, spec.size):
            return store
    return None
