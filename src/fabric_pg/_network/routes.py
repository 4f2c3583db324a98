"""The address by which the other ranks can best reach this one: the one on the way to the job's store."""

import socket
from collections.abc import Iterable
from typing import NamedTuple

from fabric_pg._network import interfaces
from fabric_pg._network.interfaces import Interface, is_loopback
from fabric_pg._process.logs import log
from fabric_pg._process.processes import namespace
from fabric_pg._process.threads import Task

_LOOPBACK = "127.0.0.1"


class RouteProbe(NamedTuple):
    """The main address as one rank sees it."""

    # Equal where loopback leads to the same place. Containers can share a host name and not their network.
    network: str
    main: str | None
    source: str | None

    @classmethod
    def take(cls, main_address: str | None) -> "RouteProbe":
        """May wait for DNS."""
        network = namespace("net")
        for address in interfaces.resolve(main_address) if main_address else ():
            if source := interfaces.source_towards(address):
                return cls(network, address, source)
        return cls(network, None, None)

    @property
    def is_on_main_host(self) -> bool:
        return self.main is not None and (self.main == self.source or is_loopback(self.main))


class Route(NamedTuple):
    """The local address by which a rank is best reached, and why."""

    address: str
    reason: str


def find_route(own: RouteProbe, route_probes: Iterable[RouteProbe]) -> Route:
    """May wait for DNS."""
    remote = [other for other in route_probes if other.network != own.network]
    here = interfaces.find_all()
    if own.source is not None and not is_loopback(own.source) and any(other.source == own.source for other in remote):
        # Such as a Kubernetes service's address, which every node holds.
        return route_by_name() or _any_way_out(here)
    if own.is_on_main_host:
        # The main host's own name often leads to 127.0.1.1 there, so only the others know where it is.
        for main in dict.fromkeys(other.main for other in remote if other.main and not is_loopback(other.main)):
            if interfaces.holder_of(main, here):
                return Route(main, "where the other hosts find the main address")
    if own.source is not None and not (remote and is_loopback(own.source)):
        return Route(own.source, f"the route to {own.main}")
    if not remote:
        return Route(_LOOPBACK, "all ranks are on this host")
    for peer in dict.fromkeys(other.source for other in remote if other.source and not is_loopback(other.source)):
        if source := interfaces.source_towards(peer):
            return Route(source, f"the route to {peer}")
    return route_by_name() or _any_way_out(here)


def warn_if_unknown(main_address: str) -> None:
    """No error: a scheduler may publish the name only once the main host is up."""
    lookup = Task("probe", lambda: interfaces.resolve(main_address), may_run_inline=True)
    if lookup.poll(1) and not lookup.result():
        log.warning("The main address %r does not resolve. torch keeps trying until its timeout.", main_address)


def route_by_name() -> Route | None:
    """What torch alone would bind, if other hosts can reach that. May wait for DNS."""
    here, addresses = interfaces.find_all(), interfaces.resolve(socket.gethostname())
    own = (address for address in addresses if not is_loopback(address) and interfaces.holder_of(address, here))
    return next((Route(address, "the address of this host's name") for address in own), None)


def _any_way_out(here: list[Interface]) -> Route:
    outward = [
        interface
        for interface in here
        if interface.is_usable and not (interface.is_loopback or interface.is_local_bridge)
    ]
    if outward:
        return Route(outward[0].addresses[0], "the first interface, for want of a main address")
    return Route(_LOOPBACK, "there is no other interface")
