"""Python runs this as it starts, in every process under `fabric-pg run`.

Launchers and helpers are such processes too, so it imports nothing heavy until a Fabric or Trainer is constructed.
"""

import contextlib
import functools
import importlib.machinery
import importlib.util
import json
import os
import runpy
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

_FOLDER = os.path.dirname(__file__)
_OWNERS = {
    "lightning.fabric.fabric": "Fabric",
    "lightning.pytorch.trainer.trainer": "Trainer",
    "lightning_fabric.fabric": "Fabric",
    "pytorch_lightning.trainer.trainer": "Trainer",
}


def _with_collective(given: Any, arguments: dict[str, Any]) -> list[Any]:
    try:
        from fabric_pg import TorchCollective
    except ModuleNotFoundError as error:
        raise RuntimeError(f"`fabric-pg run` needs fabric-pg in the environment of {sys.executable}.") from error
    plugins = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    has_one = any(isinstance(plugin, TorchCollective) for plugin in plugins)
    return plugins if has_one else [*plugins, TorchCollective(**arguments)]


def _wrap_constructor(arguments: dict[str, Any], module: ModuleType) -> None:
    owner = getattr(module, _OWNERS[module.__name__])
    original = owner.__init__

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs | {"plugins": _with_collective(kwargs.get("plugins"), arguments)})

    owner.__init__ = __init__


def _run_hidden_module() -> None:
    """The `sitecustomize` that this one is in front of."""
    others = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    if (spec := importlib.machinery.PathFinder.find_spec(__name__, others)) is not None and spec.loader is not None:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    with contextlib.suppress(KeyError):
        _callback = functools.partial(_wrap_constructor, json.loads(os.environ["FABRIC_PG_RUN"]))
        # By its path, since importing the package would import torch.
        _after_import = runpy.run_path(os.path.join(_FOLDER, "../../_patches/imports.py"))["after_import"]
        for _name in _OWNERS:
            _after_import(_name, _callback)
    _run_hidden_module()
