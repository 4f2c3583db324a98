"""The object that replaces one method of one Lightning object."""

import contextlib
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling

from fabric_pg._patches.table import Patch, look_up
from fabric_pg._runtime.runtime import Runtime

# Each Lightning package, and the Fabric package that it builds on.
PACKAGES = {
    "lightning.fabric": "lightning.fabric",
    "lightning.pytorch": "lightning.fabric",
    "lightning_fabric": "lightning_fabric",
    "pytorch_lightning": "lightning_fabric",
}


def package_of(owner: Any) -> str:
    """The Lightning package of a Fabric or Trainer, or of a subclass."""
    modules = (base.__module__ for base in reversed(type(owner).__mro__))
    return next(package for module in modules for package in PACKAGES if module.startswith(f"{package}."))


def is_fabric(owner: Any) -> bool:
    return package_of(owner).endswith("fabric")


def internal(owner: Any, path: str, in_fabric: bool = False) -> Any:
    """A module or object of the owner's Lightning package. Raises if this version lacks it."""
    package = package_of(owner)
    return look_up("lightning", sys.modules[PACKAGES[package] if in_fabric else package], *path.split("."))


def is_worker(owner: Any) -> bool:
    """Whether its runs take place in spawned or forked processes."""
    launcher = internal(owner, "strategies.launchers.multiprocessing._MultiProcessingLauncher")
    return isinstance(owner.strategy.launcher, launcher)


class Plugin(ABC):
    """A collective, as far as this layer knows it."""

    _runtime: Runtime

    @abstractmethod
    def _find_group(self, group: Any) -> Any:
        """The group that a `group` argument names, or None if it is meant for torch."""


class StandIn:
    """An instance attribute of ours that hides a method."""

    # The instance attribute that was there before, if any.
    _previous: Any


class Hook(StandIn):
    """Calls `replacement`, with itself as the first argument. A pickle or a copy gets the plain method back."""

    def __init__(self, replacement: Callable[..., Any], plugin: Any, owner: Any, target: Any, name: str) -> None:
        """`owner` is the Fabric or Trainer, and `target` the object whose method is replaced."""
        self.replacement = replacement
        self.plugin: Plugin = plugin
        self.owner = owner
        self.target = target
        self.__name__ = name
        previous = vars(target).get(name)
        # A strategy that is used again belongs to its new owner alone.
        self._previous = previous._previous if isinstance(previous, StandIn) else previous

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.replacement(self, *args, **kwargs)

    @property
    def runtime(self) -> Runtime:
        return self.plugin._runtime

    @property
    def original(self) -> Any:
        if self._previous is not None:
            return self._previous
        method = self._method_of_class()
        # A mock, or another callable object on the class, is not bound.
        return method.__get__(self.target, type(self.target)) if hasattr(type(method), "__get__") else method

    # Lightning looks here to see whether a strategy overrides the method.
    __wrapped__ = original

    @property
    def is_traced_alone(self) -> bool:
        """Whether `torch.compile` is tracing a job of one rank, whose graph we have no reason to break."""
        return is_dynamo_compiling() and self.runtime.size == 1

    def trace_original(self, *args: Any, **kwargs: Any) -> Any:
        """`torch.compile` would look a bound method up on the instance again, and find this hook."""
        if self._previous is None and isinstance(method := self._method_of_class(), FunctionType):
            return method(self.target, *args, **kwargs)
        return self.original(*args, **kwargs)

    def _method_of_class(self) -> Any:
        for base in type(self.target).__mro__:
            if self.__name__ in base.__dict__:
                return base.__dict__[self.__name__]
        raise AttributeError(self.__name__)

    def __eq__(self, other: object) -> bool:
        """`self.log` refuses a reduction that differs from the last, which in a loaded Trainer is the plain method."""
        return bool(self.original == (other.original if isinstance(other, Hook) else other))

    def __hash__(self) -> int:
        return hash(self.original)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._previous is not None:
            return operator.getitem, ([self._previous], 0)
        # As for any bound method. When this is loaded, the instance does not have its own attributes yet.
        return getattr, (self.target, self.__name__)


Replacements = dict[Patch, Callable[..., Any]]


@contextlib.contextmanager
def hooks_installed(replacements: Replacements, plugin: Plugin, owner: Any) -> Iterator[None]:
    """For a block alone. They go around the hooks that are there."""
    with contextlib.ExitStack() as undo:
        for patch, replacement in replacements.items():
            root = owner.strategy if patch.root == "strategy" else owner
            undo.enter_context(
                patch.installed(root, _OuterHook(replacement, plugin, owner, patch.target(root), patch.attribute))
            )
        yield


class _OuterHook(Hook):
    """One that keeps an earlier hook of ours as its original."""

    def __init__(self, replacement: Callable[..., Any], plugin: Any, owner: Any, target: Any, name: str) -> None:
        super().__init__(replacement, plugin, owner, target, name)
        self._previous = vars(target).get(name)


def install_hooks(
    replacements: Replacements, plugin: Plugin | None, owner: Any, strategy: Any, kind: type[Hook] = Hook
) -> None:
    """It installs none unless all the targets are there."""
    targets = {patch: patch.target(strategy if patch.root == "strategy" else owner) for patch in replacements}
    for patch, target in targets.items():
        setattr(target, patch.attribute, kind(replacements[patch], plugin, owner, target, patch.attribute))
