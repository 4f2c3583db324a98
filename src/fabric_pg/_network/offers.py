"""Where one rank can bind, going by its arguments, its variables and its route."""

import errno
import os
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fabric_pg._c10d.backends import HAS_LAZY_GLOO, GlooDevice, new_gloo_device
from fabric_pg._compat import TORCH_VERSION
from fabric_pg._network import interfaces, transports
from fabric_pg._network.interfaces import Interface, Pattern, family_of
from fabric_pg._network.options import NetworkOptions
from fabric_pg._network.routes import Route
from fabric_pg._process.limits import no_thread, require_resources

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
LAZY_VARIABLE = "TORCH_GLOO_LAZY_INIT"
INFINIBAND = "InfiniBand"
_INFINIBAND_VARIABLE = "TORCH_GLOO_IBV_NAME"
# The words that torch takes.
_FLAGS = dict.fromkeys(("1", "y", "yes", "t", "true"), True) | dict.fromkeys(("", "0", "n", "no", "f", "false"), False)


class Endpoint(NamedTuple):
    """An interface and an address on it, to which one Gloo device binds."""

    interface: str
    # Empty for an InfiniBand device.
    address: str

    def __str__(self) -> str:
        return f"{self.interface} {self.address}".strip()


@dataclass(frozen=True)
class Binding:
    """The transport and the endpoints that a rank's Gloo backends use."""

    transport: str
    endpoints: tuple[Endpoint, ...]
    is_lazy: bool = False

    def require_resources(self, rank: int, members: int) -> None:
        """For one more backend. Each of its devices has two workers, and may need a thread of its own."""
        devices = len(self.endpoints)
        require_resources(rank, 0 if self.is_lazy else members * devices, 3 * devices + 1)

    def open_devices(self) -> list[GlooDevice]:
        """By address: given an interface, Gloo takes its first address, of whatever family."""
        return [
            new_gloo_device(
                address=endpoint.address, interface="" if endpoint.address else endpoint.interface, lazy=self.is_lazy
            )
            for endpoint in self.endpoints
        ]


class Offer(NamedTuple):
    """Travels as JSON."""

    transport: str
    is_lazy: bool
    # By address family, the preferred one first.
    endpoints: dict[str, tuple[Endpoint, ...]]
    # The setting or the route that has led to them.
    reason: str
    is_on_route: bool
    # Why this rank can bind nowhere.
    problem: str = ""

    @classmethod
    def refusal(cls, problem: str) -> "Offer":
        return cls("", False, {}, "", False, problem)

    @classmethod
    def decode(cls, data: list[Any]) -> "Offer":
        offer = cls(*data)
        decoded = {family: tuple(Endpoint(*row) for row in listed) for family, listed in offer.endpoints.items()}
        return offer._replace(endpoints=decoded)

    def describe(self, family: str | None = None) -> str:
        if self.problem:
            return self.problem
        endpoints = ", ".join(map(str, self.binding(family).endpoints))
        return f"{'lazy ' * self.is_lazy}{self.transport} on {endpoints} ({self.reason})"

    def binding(self, family: str | None = None) -> Binding:
        return Binding(self.transport, self.endpoints[family or next(iter(self.endpoints))], self.is_lazy)


def make_offer(
    options: NetworkOptions,
    route: Route,
    other_variable: str | None = None,
    tried: dict[Binding, list[GlooDevice]] | None = None,
) -> Offer:
    """May wait for DNS.

    With `other_variable`, that variable alone names the interface. Of Gloo's own, only a request for TLS counts.
    The devices that it opens as a test are left in `tried`.
    """
    try:
        kind = _claim_transport(options, keep_only_tls=other_variable is not None)
        options.require_fit(kind)
        is_lazy = other_variable is None and _is_lazy(options, kind)
        variable = INTERFACE_VARIABLE if other_variable is None else other_variable
        endpoints, reason = _choose(options, route, variable) if kind.uses_ip else _choose_infiniband(options)
        names = {endpoint.interface for listed in endpoints.values() for endpoint in listed}
        holder = interfaces.holder_of(route.address, interfaces.find_all())
        offer = Offer(kind.name, is_lazy, endpoints, reason, holder is not None and names == {holder.name})
        devices = _try_devices(offer.binding())
        if tried is not None:
            tried[offer.binding()] = devices
    except ValueError as problem:
        return Offer.refusal(str(problem))
    return offer


def _claim_transport(options: NetworkOptions, keep_only_tls: bool) -> transports.Kind:
    if options.transport in transports.KINDS:
        return transports.claim(options.transport, "`transport`")
    if keep_only_tls and not transports.variable_asks_for_tls():
        return transports.claim(None, "")
    return transports.claim(transports.named_by_variable(), transports.VARIABLE)


def _is_lazy(options: NetworkOptions, kind: transports.Kind) -> bool:
    value = os.environ.get(LAZY_VARIABLE, "")
    is_lazy = _FLAGS.get(value.lower()) if options.lazy_init is None else options.lazy_init
    if is_lazy is None:
        raise ValueError(f"{LAZY_VARIABLE}={value} is neither on nor off. Set it to 1 or 0.")
    if is_lazy and not kind.can_be_lazy:
        raise ValueError(f"{LAZY_VARIABLE} is on, but {kind.name!r} cannot connect lazily. Pass `lazy_init=False`.")
    if options.lazy_init and not HAS_LAZY_GLOO:
        raise ValueError(f"`lazy_init` needs torch 2.8 or later, and this is {TORCH_VERSION}.")
    return is_lazy and HAS_LAZY_GLOO


def _choose(options: NetworkOptions, route: Route, variable: str) -> tuple[dict[str, tuple[Endpoint, ...]], str]:
    here = interfaces.find_all()
    if options.hostname is not None:
        return _for_hostname(options.hostname, here, route), f"hostname={options.hostname!r}"
    text = options.interface or os.environ.get(variable, "")
    if Pattern.parse(text).names:
        reason = f"interface={text!r}" if options.interface else f"{variable}={text}"
        if not (chosen := _match(Pattern.parse(text), here, route)):
            raise ValueError(f"{reason} matches no interface that is up and has an address. {_listing(here)}")
    else:
        holder = interfaces.holder_of(route.address, here)
        if holder is None:
            raise ValueError(f"No interface has {route.address} ({route.reason}). Name one. {_listing(here)}")
        chosen, reason = [holder], route.reason
    if not (endpoints := _by_family(chosen, route)):
        raise ValueError(f"{reason} names interfaces that have no address family in common. {_listing(here)}")
    return endpoints, reason


def _match(pattern: Pattern, here: list[Interface], route: Route) -> list[Interface]:
    """All of a list of whole names, as Gloo would. Of the matches of a pattern, the best one."""
    usable = {interface.name: interface for interface in here if interface.is_usable}
    if pattern.is_list_of(usable.values()) or (pattern.is_exact and not pattern.is_negated):
        return [usable[name] for name in pattern.names if name in usable]
    # The name of an interface that is down is no prefix: eth1 does not stand for eth10.
    down = {interface.name for interface in here if not interface.is_usable}
    if not pattern.is_negated:
        pattern = pattern._replace(names=tuple(name for name in pattern.names if name not in down))
    matches = [interface for interface in usable.values() if pattern.matches(interface.name)]
    holder = interfaces.holder_of(route.address, matches)
    return [holder] if holder else sorted(matches, key=lambda match: (match.is_loopback, match.is_local_bridge))[:1]


def _by_family(chosen: list[Interface], route: Route) -> dict[str, tuple[Endpoint, ...]]:
    endpoints = {}
    for family in _families(route):
        choices = [[address for address in interface.addresses if family_of(address) == family] for interface in chosen]
        if all(choices):
            endpoints[family] = tuple(
                Endpoint(interface.name, route.address if route.address in addresses else addresses[0])
                for interface, addresses in zip(chosen, choices, strict=True)
            )
    return endpoints


def _for_hostname(hostname: str, here: list[Interface], route: Route) -> dict[str, tuple[Endpoint, ...]]:
    addresses = interfaces.resolve(hostname)
    own = [Endpoint(holder.name, address) for address in addresses if (holder := interfaces.holder_of(address, here))]
    if not own:
        found = f"leads to {', '.join(addresses)}, which this host does not have" if addresses else "has no address"
        raise ValueError(f"hostname={hostname!r} {found}. It must name the rank's own host. {_listing(here)}")
    own.sort(
        key=lambda endpoint: (
            interfaces.is_loopback(endpoint.address),
            _families(route).index(family_of(endpoint.address)),
        )
    )
    endpoints: dict[str, tuple[Endpoint, ...]] = {}
    for endpoint in own:
        endpoints.setdefault(family_of(endpoint.address), (endpoint,))
    return endpoints


def _choose_infiniband(options: NetworkOptions) -> tuple[dict[str, tuple[Endpoint, ...]], str]:
    devices = interfaces.infiniband_devices()
    settings = {"interface": options.interface} | {
        name: os.environ.get(name) for name in (INTERFACE_VARIABLE, _INFINIBAND_VARIABLE)
    }
    source, text = next(((name, text) for name, text in settings.items() if text), ("", ""))
    pattern = Pattern.parse(text or "^")
    is_list = pattern.is_list_of(Interface(name, ()) for name in devices)
    names = list(pattern.names) if is_list else list(filter(pattern.matches, devices))[:1]
    reason = f"{source}={text}" if text else "the first InfiniBand device"
    if not names:
        raise ValueError(f"'ibverbs' finds no device for {reason}. This host has: {', '.join(devices) or 'none'}.")
    return {INFINIBAND: tuple(Endpoint(name, "") for name in names)}, reason


def _try_devices(binding: Binding) -> list[GlooDevice]:
    try:
        return replace(binding, is_lazy=False).open_devices()
    except RuntimeError as error:
        where = ", ".join(map(str, binding.endpoints))
        # All that Gloo says if the device's thread does not start.
        detail = f"this rank {no_thread()}" if os.strerror(errno.EAGAIN) in str(error) else str(error).splitlines()[0]
        raise ValueError(f"Gloo cannot open {where}: {detail}") from None


def _families(route: Route) -> list[str]:
    return sorted(interfaces.FAMILIES, key=lambda family: family != family_of(route.address))


def _listing(here: list[Interface]) -> str:
    return f"This host has: {', '.join(map(str, here))}."
