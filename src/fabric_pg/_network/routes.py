"""The address by which the other ranks can best reach this one: the one on the way to the job's store."""

from collections.abc import Iterable
from typing import NamedTuple

from fabric_pg._control.roster import namespace
from fabric_pg._network import interfaces
from fabric_pg._network.interfaces import is_loopback

_LOOPBACK = "127.0.0.1"
# Bridges that most hosts have, with the same address on each.
_LOCAL_BRIDGES = ("docker", "virbr", "br-")


class Sighting(NamedTuple):
    """The main address as one rank sees it."""

    # Equal where loopback leads to the same place. Containers can share a host name and not their network.
    network: str
    main: str | None
    source: str | None

    @classmethod
    def take(cls, main_address: str | None) -> "Sighting":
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
    address: str
    reason: str


def find_route(own: Sighting, sightings: Iterable[Sighting]) -> Route:
    remote = [other for other in sightings if other.network != own.network]
    here = interfaces.find_all()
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
    outward = [it for it in here if it.is_usable and not it.is_loopback and not it.name.startswith(_LOCAL_BRIDGES)]
    if outward:
        return Route(outward[0].addresses[0], "the first interface, for want of a main address")
    return Route(_LOOPBACK, "there is no other interface")
