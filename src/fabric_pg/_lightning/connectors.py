"""Lets the stock `Fabric` and `Trainer` take a collective in `plugins`.

Both hand `plugins` to a connector, which refuses types that it does not know. We wrap the connector's
constructor rather than theirs, for two reasons. It is looked up late enough for a subclass that calls
`super().__init__(plugins=[TorchCollective()])`. And it ends before `fabric run` creates the process group.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from fabric_pg._lightning.attach import attach
from fabric_pg._lightning.hook import Plugin
from fabric_pg._patches.imports import after_import
from fabric_pg._patches.table import Patch, look_up, unsupported
from fabric_pg._process.logs import log


class _Host(NamedTuple):
    """A class that takes `plugins`, and where its connector is."""

    package: str
    name: str
    connector_module: str
    patch: Patch


_FABRIC = ("Fabric", "connector", Patch.FABRIC_CONNECTOR)
_TRAINER = ("Trainer", "trainer.connectors.accelerator_connector", Patch.TRAINER_CONNECTOR)
_HOSTS = (
    _Host("lightning.fabric", *_FABRIC),
    _Host("lightning.pytorch", *_TRAINER),
    _Host("lightning_fabric", *_FABRIC),
    _Host("pytorch_lightning", *_TRAINER),
)
_lock = threading.Lock()


def accept_in_plugins() -> None:
    """Wrap each connector, once. Without our plugin the wrapper passes every call straight through.

    Importing a second Lightning package would take over the first one's logger, so we wait until the program does.
    """
    with _lock:
        for host in _HOSTS:
            if host.package.startswith("lightning."):
                _wrap_connector(host)
            else:
                after_import(f"{host.package}.{host.connector_module}", functools.partial(_wrap_or_warn, host))


def accept_in_cli(collective_class: type) -> None:
    """LightningCLI checks `plugins` against Trainer's type hints, of which `LayerSync` takes virtual subclasses."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if package in sys.modules:
            with _warning_if_unsupported():
                Patch.LAYER_SYNC.target(sys.modules[package]).register(collective_class)


@contextlib.contextmanager
def _warning_if_unsupported() -> Iterator[None]:
    """For a patch that the program may not need, and that must not break an import."""
    try:
        yield
    except RuntimeError as error:
        log.warning("%s", error)


def _wrap_or_warn(host: _Host, module: ModuleType) -> None:
    with _warning_if_unsupported():
        _wrap_connector(host, module)


def _wrap_connector(host: _Host, module: ModuleType | None = None) -> None:
    module = module or look_up("lightning", sys.modules[host.package], *host.connector_module.split("."))
    original = host.patch.target(module).__init__
    if hasattr(original, "takes_collectives"):
        return

    @functools.wraps(original)
    def __init__(connector: Any, *args: Any, **kwargs: Any) -> None:
        given = kwargs.get("plugins")
        plugins = list(given) if isinstance(given, Iterable) else [given]
        ours = [plugin for plugin in plugins if isinstance(plugin, Plugin)]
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
    host.patch.install(module, __init__)


def _under_construction(host: _Host) -> Any:
    """The Fabric or Trainer whose constructor has called the connector, which is not told."""
    owner_class = getattr(sys.modules[host.package], host.name)
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if frame.f_code.co_name == "__init__" and isinstance(owner := frame.f_locals.get("self"), owner_class):
            return owner
        frame = frame.f_back
    raise unsupported("lightning", f"call from {host.name}.__init__ to its connector")
