"""Lets the stock `Fabric` and `Trainer` take a collective in `plugins`.

Both hand `plugins` to a connector, which refuses types that it does not know. We wrap the connector's
constructor rather than theirs, for two reasons. It is looked up late enough for a subclass that calls
`super().__init__(plugins=[TorchCollective()])`. And it ends before `fabric run` creates the process group.
"""

import functools
import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

from fabric_pg._attach.attachable import Attachable
from fabric_pg._attach.life_cycle import attach, unsupported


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
    """Wrap each connector, once. Without our plugin the wrap passes every call straight through."""
    with _lock:
        for host in _HOSTS:
            if importlib.util.find_spec(host.package) is None:
                continue
            try:
                module = importlib.import_module(f"{host.package}.{host.connector_module}")
                connector = getattr(module, host.connector)
            except (ImportError, AttributeError) as error:
                # The other names are separate packages, and a broken one that is not used must not stop us.
                if host.package.startswith("lightning."):
                    raise unsupported(host.package, [f"{host.connector_module}.{host.connector}"]) from error
            else:
                if not getattr(connector.__init__, "takes_collectives", False):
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
        attach(ours[0], _under_construction(host), connector.strategy, host.package)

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
