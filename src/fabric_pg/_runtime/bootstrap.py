"""Finds the rank and the store of a job that starts without Lightning."""

import contextlib
import functools
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
from torch.distributed import Store, TCPStore

from fabric_pg._arguments import as_integer
from fabric_pg._control.plane import SLICE
from fabric_pg._control.store import count_jobs
from fabric_pg._errors import CollectiveTimeoutError
from fabric_pg._process import clock
from fabric_pg._process.clock import Deadline
from fabric_pg._runtime.world import agent_has_store, connect_on_thread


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


def connect_to_job(
    init_method: str | None, address: str | None, port: Any, rank: int, size: int, seconds: float
) -> Store:
    """Start or find the job's store."""
    url = urlparse(init_method or "env://")
    if url.scheme == "tcp":
        address, port = url.hostname, url.port
    elif url.scheme == "env":
        # The launcher knows better than the script, as in Lightning's own class.
        address, port = os.environ.get("MASTER_ADDR") or address, os.environ.get("MASTER_PORT") or port
    else:
        meeting = dist.rendezvous(str(init_method), rank, size, timeout=timedelta(seconds=seconds))
        store: Store = connect_on_thread(lambda: next(meeting)[0])
        return store
    if size == 1:
        return dist.HashStore()
    if not address or not str(port).isdecimal() or not 0 < int(port) < 1 << 16:
        raise ValueError(
            f"`setup()` needs `main_address` and a `main_port` from 1 to 65535, and has {address!r} and "
            f"{port!r}. Pass them, or set MASTER_ADDR and MASTER_PORT as torchrun does."
        )
    open_store = functools.partial(TCPStore, address, int(port), timeout=timedelta(seconds=seconds))
    if agent_has_store():
        return connect_on_thread(open_store)
    if rank == 0:
        return open_store(is_master=True, wait_for_workers=False, multi_tenant=True)
    deadline = Deadline(seconds)
    while deadline.remaining:
        found = connect_on_thread(lambda: _store_of_new_job(open_store, (address, int(port)), rank))
        if found is not None:
            return found
        clock.sleep(2 * SLICE)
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
