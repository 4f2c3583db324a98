"""The port on which a rank would open a standby store. Until a recovery needs it, nothing listens there."""

import contextlib
import socket
import weakref
from typing import NamedTuple


class Address(NamedTuple):
    """A host and a TCP port."""

    host: str
    port: int


def reserve(address: Address) -> socket.socket:
    """It keeps other programs from being given the port, and `listen` can still take it."""
    holder = socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET)
    try:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(address)
    except OSError:
        holder.close()
        raise
    return holder


class PortHolder:
    """Keeps a port reserved until it is released or dropped."""

    def __init__(self) -> None:
        self._address: Address | None = None
        self._sockets = contextlib.ExitStack()
        weakref.finalize(self, self._sockets.close)

    def hold(self, address: Address) -> None:
        """Another program may have taken it since it was released. A rank that does not lead can do without."""
        if address != self._address:
            with contextlib.suppress(OSError):
                self._sockets.enter_context(reserve(address))
                self._address = address

    def release(self) -> None:
        self._address = None
        self._sockets.close()


def listen(address: Address) -> socket.socket:
    listener = reserve(address)
    listener.listen(socket.SOMAXCONN)
    return listener
