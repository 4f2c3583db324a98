"""Lets the stock `Fabric` and `Trainer` take a collective in `plugins`.

Both hand `plugins` to a connector, which refuses types that it does not know. We wrap the connector's
constructor rather than theirs, for two reasons. It is looked up late enough for a subclass that calls
`super().__init__(plugins=[TorchCollective()])`. And it ends before `fabric run` creates the process group.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from fabric_pg._lightning.attachable import Attachable
from fabric_pg._lightning.imports import after_import
from fabric_pg._lightning.life_cycle import attach, unsupported


class _Host(NamedTuple):
    package: str
    name: str
    connector_module: str
    connector: str


_FABRIC = ("Fabric", "connector", "_Connector")
_TRAINER = ("Trainer", "trainer.connectors.accelerator_connector", "_AcceleratorConnector")
_HOSTS = (
    _Host("lightning.fabric", *_FABRIC),
    _Host("lightning.pytorch", *_TRAINER),
    _Host("lightning_fabric", *_FABRIC),
    _Host("pytorch_lightning", *_TRAINER),
)
_lock = threading.Lock()


def install() -> None:
    """Wrap each connector, once. Without our plugin the wrap passes every call straight through.

    Importing a second Lightning package would take over the first one's logger, so we wait until the program does.
    """
    with _lock:
        for host in _HOSTS:
            name = f"{host.package}.{host.connector_module}"
            if host.package.startswith("lightning.") and not hasattr(sys.modules.get(name), host.connector):
                raise unsupported(host.package, [f"{host.connector_module}.{host.connector}"])
            after_import(name, functools.partial(_wrap_connector, host))


def _wrap_connector(host: _Host, module: ModuleType) -> None:
    connector = getattr(module, host.connector, None)
    if connector is not None and not getattr(connector.__init__, "takes_collectives", False):
        connector.__init__ = _taking_collectives(connector.__init__, host)


def accept_in_cli(collective_class: type) -> None:
    """LightningCLI checks `plugins` against Trainer's type hints, of which `LayerSync` takes virtual subclasses."""
    for host in _HOSTS:
        layer_sync = getattr(sys.modules.get(f"{host.package}.plugins"), "LayerSync", None)
        if layer_sync is not None:
            layer_sync.register(collective_class)


def _taking_collectives(original: Callable[..., None], host: _Host) -> Callable[..., None]:
    @functools.wraps(original)
    def __init__(connector: Any, *args: Any, **kwargs: Any) -> None:
        given = kwargs.get("plugins")
        plugins = list(given) if isinstance(given, Iterable) else [given]
        ours = [plugin for plugin in plugins if isinstance(plugin, Attachable)]
        if not ours:
            if isinstance(given, Iterable) and iter(given) is given:
                kwargs["plugins"] = plugins
            original(connector, *args, **kwargs)
            return
        if len(ours) > 1:
            raise ValueError(
                f"`plugins` holds {len(ours)} collectives, and `{host.name}.collective` can be only one. "
                "Pass one collective, and declare all groups in its `groups` or `mesh`."
            )
        kwargs["plugins"] = [plugin for plugin in plugins if plugin is not ours[0]] or None
        original(connector, *args, **kwargs)
        attach(ours[0], _under_construction(host), connector.strategy)

    __init__.takes_collectives = True  # type: ignore[attr-defined]
    return __init__


def _under_construction(host: _Host) -> Any:
    """The Fabric or Trainer whose constructor has called the connector, which is not told."""
    owner_class = getattr(sys.modules[host.package], host.name)
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if frame.f_code.co_name == "__init__" and isinstance(owner := frame.f_locals.get("self"), owner_class):
            return owner
        frame = frame.f_back
    raise unsupported(host.package, [f"call from {host.name}.__init__ to {host.connector}"])
