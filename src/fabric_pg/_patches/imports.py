"""Runs a function on a module once the program has imported it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], None]


def after_import(name: str, callback: Callback) -> None:
    """At once if it has been imported. A later callback for the same module replaces an earlier one."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _finder.callbacks[name] = callback
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    """An import finder that wraps the loaders of the modules that have a callback."""

    def __init__(self) -> None:
        self.callbacks: dict[str, Callback] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.callbacks:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        if (spec := next(filter(None, specs), None)) is not None:
            spec.loader = _Loader(spec.loader, self.callbacks[name])  # type: ignore[assignment]
        return spec


class _Loader:
    """A loader that calls back once its module has run."""

    def __init__(self, loader: Any, callback: Callback) -> None:
        self._loader = loader
        self._callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._callback(module)


_finder = _Finder()
