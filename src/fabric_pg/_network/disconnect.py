"""Ending the requests that wait for a store which will never answer.

Its host's forked children keep its sockets open for some seconds. A thread that came back from such a request while the
interpreter exits would abort the process.
"""

import contextlib
import os
import socket

import psutil

from fabric_pg._network import interfaces


def disconnect_from(host: str, port: int) -> None:
    """May wait for DNS."""
    addresses = {(prefix + address, port) for address in interfaces.resolve(host) for prefix in ("", "::ffff:")}
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr in addresses and connection.fd >= 0:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as twin:
                # The descriptor may have gone to another socket since.
                if twin.getpeername()[:2] in addresses:
                    twin.shutdown(socket.SHUT_RDWR)
