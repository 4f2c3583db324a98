"""Serving torch's `TCPStore`, and connecting to one."""

import socket
import uuid
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store, TCPStore

from fabric_pg._c10d.backends import distributed_c10d


def serve_store(listener: socket.socket, seconds: float) -> dist.TCPStore:
    """Takes over the socket. On one of its own, torch would listen on all interfaces."""
    host, port = listener.getsockname()[:2]
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timedelta(seconds=seconds),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.8.0a0",
    )


def default_store() -> Store:
    return distributed_c10d._get_default_store()  # type: ignore[no-any-return]


def tcp_client_of(store: Store) -> TCPStore | None:
    """There is one if the store lives in some process, and ends with it."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, TCPStore) else None


def own_connection(store: Store, is_shared: bool = False) -> Store:
    """A `TCPStore` client takes one request at a time, so another thread's wait would block ours.

    Use it sparingly: torch looks up the peer's name for each connection, which can take seconds. With `is_shared`
    it gives the same keys on the connection that there is.
    """
    if (client := tcp_client_of(store)) is None:
        return store
    if hasattr(store, "clone"):
        return store if is_shared else cast(Store, store.clone())
    # Before 2.8, torch does not tell a store's prefixes, so a name that is kept under them stands in.
    name = store.compare_set("fabric_pg/name", "", uuid.uuid4().hex).decode()
    return PrefixStore(name, client if is_shared else TCPStore(client.host, client.port))
