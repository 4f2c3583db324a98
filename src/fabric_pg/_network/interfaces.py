"""This host's network interfaces, and its routes."""

import contextlib
import ipaddress
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

FAMILIES = ("IPv4", "IPv6")
_INFINIBAND = Path("/sys/class/infiniband")


class Interface(NamedTuple):
    """A network interface of this host."""

    name: str
    # Without IPv6's link-local ones, which mean nothing to another host without a scope.
    addresses: tuple[str, ...]
    is_up: bool = True

    def __str__(self) -> str:
        return f"{self.name} ({', '.join(self.addresses or ['no address']) if self.is_up else 'down'})"

    @property
    def is_usable(self) -> bool:
        return self.is_up and bool(self.addresses)

    @property
    def is_local_bridge(self) -> bool:
        """Most hosts have one, with the same address on each."""
        return self.name.startswith(("docker", "virbr", "br-", "kube-", "cni"))

    @property
    def is_loopback(self) -> bool:
        return bool(self.addresses) and is_loopback(self.addresses[0])


class Pattern(NamedTuple):
    """As in `NCCL_SOCKET_IFNAME`: prefixes, with `=` in front for whole names and `^` for all but these."""

    names: tuple[str, ...]
    is_negated: bool
    is_exact: bool

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        text = text.strip()
        rest = text.removeprefix("^")
        names = (name.strip() for name in rest.removeprefix("=").split(","))
        return cls(tuple(filter(None, names)), rest != text, rest.startswith("="))

    def matches(self, name: str) -> bool:
        return (name in self.names if self.is_exact else name.startswith(self.names)) != self.is_negated

    def is_list_of(self, interfaces: Iterable[Interface]) -> bool:
        """Whether it is a plain list of these interfaces' names, which is what Gloo's own variable takes."""
        return not self.is_negated and set(self.names) <= {interface.name for interface in interfaces}


def find_all() -> list[Interface]:
    states = psutil.net_if_stats()
    return [
        Interface(
            name,
            tuple(entry.address for entry in entries if _is_reachable(entry.family, entry.address)),
            # An alias such as eth0:1 has no state of its own.
            name not in states or states[name].isup,
        )
        for name, entries in psutil.net_if_addrs().items()
    ]


def infiniband_devices() -> list[str]:
    return sorted(path.name for path in _INFINIBAND.glob("*"))


def holder_of(address: str, interfaces: Iterable[Interface]) -> Interface | None:
    """All of 127.0.0.0/8 is on the loopback interface, which lists only one address."""
    holders = (
        candidate
        for candidate in interfaces
        if address in candidate.addresses or (candidate.is_loopback and address.startswith("127."))
    )
    return next(holders, None)


def resolve(host: str) -> list[str]:
    """May wait for DNS."""
    with contextlib.suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
        return list(dict.fromkeys(str(entry[4][0]) for entry in found if _is_reachable(entry[0], str(entry[4][0]))))
    return []


def source_towards(address: str) -> str | None:
    """The address from which this host would send there. Connecting a UDP socket sends nothing."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        source = str(probe.getsockname()[0])
        return source if _is_reachable(family, source) else None
    return None


def family_of(address: str) -> str:
    return FAMILIES[":" in address]


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _is_reachable(family: int, address: str) -> bool:
    return family == socket.AF_INET or (family == socket.AF_INET6 and not ipaddress.ip_address(address).is_link_local)
