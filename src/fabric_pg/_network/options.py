"""The network arguments of `GlooCollective`, checked as far as they can be without looking at the host."""

from dataclasses import dataclass
from typing import Any

from fabric_pg._network import transports
from fabric_pg._network.interfaces import Pattern


@dataclass(frozen=True)
class NetworkOptions:
    """The network arguments of a `GlooCollective`."""

    transport: str = "auto"
    interface: str | None = None
    hostname: str | None = None
    lazy_init: bool | None = None

    @classmethod
    def parse(
        cls, transport: Any = "auto", interface: Any = None, hostname: Any = None, lazy_init: Any = None
    ) -> "NetworkOptions":
        names = ("auto", *transports.NAMES)
        if not isinstance(transport, str) or transport.lower() not in names:
            raise ValueError(f"`transport` must be one of {names}, not {transport!r}.")
        if hostname is not None and not (isinstance(hostname, str) and hostname.strip()):
            raise ValueError(f"`hostname` must be a name or an address of this host, not {hostname!r}.")
        if lazy_init is not None and not isinstance(lazy_init, bool):
            raise TypeError(f"`lazy_init` must be True, False or None, not {lazy_init!r}.")
        if interface is not None and hostname is not None:
            raise ValueError("`interface` and `hostname` both say where to bind. Give one of them.")
        options = cls(transport.lower(), _as_interface(interface), hostname and hostname.strip(), lazy_init)
        if options.transport in transports.KINDS:
            options.require_fit(transports.KINDS[options.transport])
        return options

    def require_fit(self, kind: transports.Kind) -> None:
        if self.lazy_init and not kind.can_be_lazy:
            raise ValueError(
                f"`lazy_init` is on, but only 'tcp' can connect lazily, and the transport is {kind.name!r}."
            )
        if self.hostname and not kind.uses_ip:
            raise ValueError(f"{kind.name!r} ignores `hostname`. Name its device in `interface`, such as 'mlx5_0'.")


def _as_interface(value: Any) -> str | None:
    if isinstance(value, list | tuple) and all(isinstance(name, str) for name in value):
        value = ",".join(value)
    if value is None:
        return None
    if not isinstance(value, str):
        raise TypeError(f"`interface` must be a name such as 'eth0', a list of names or a pattern, not {value!r:.200}.")
    if not Pattern.parse(value).names:
        raise ValueError("`interface` names nothing. Leave it out for the default.")
    return value
