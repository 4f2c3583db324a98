"""A stand-in for one method of one Lightning object."""

import contextlib
import operator
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling

from fabric_pg._lightning.attachable import Attachable

_PACKAGES = ("lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning")


def package_of(owner: Any) -> str:
    """Of a Fabric or Trainer, or of a subclass."""
    modules = (base.__module__ for base in reversed(type(owner).__mro__))
    return next(package for module in modules for package in _PACKAGES if module.startswith(f"{package}."))


@contextlib.contextmanager
def name_swapped(module: str, name: str, replacement: Any) -> Iterator[None]:
    """For what Lightning looks up in one of its modules, and offers no other way to change."""
    names = vars(sys.modules[module])
    original, names[name] = names[name], replacement
    try:
        yield
    finally:
        names[name] = original


class Hook:
    """Stands in for a method on one instance. A pickle or a copy of the instance gets the plain method back."""

    def __init__(self, collective: Attachable, owner: Any, target: Any, name: str) -> None:
        self._collective = collective
        self._owner = owner
        self._target = target
        self._name = name
        previous = vars(target).get(name)
        # A strategy that is used again belongs to its new owner alone.
        self._previous: Any = previous._previous if isinstance(previous, Hook) else previous

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._original(*args, **kwargs)

    @property
    def _original(self) -> Any:
        if self._previous is not None:
            return self._previous
        method = self._method_of_class()
        # A mock, or another callable object on the class, is not bound.
        return method.__get__(self._target, type(self._target)) if hasattr(type(method), "__get__") else method

    # Lightning looks here to see whether a strategy overrides the method.
    __wrapped__ = _original

    @property
    def __name__(self) -> str:
        return self._name

    def __eq__(self, other: object) -> bool:
        """`self.log` refuses a reduction that differs from the last, which in a loaded Trainer is the plain method."""
        return bool(self._original == (other._original if isinstance(other, Hook) else other))

    def __hash__(self) -> int:
        return hash(self._original)

    @property
    def _is_traced_alone(self) -> bool:
        """Whether `torch.compile` is tracing a job of one rank, whose graph we have no reason to break."""
        return is_dynamo_compiling() and ((job := self._collective._job()) is None or job.size == 1)

    def _trace_original(self, *args: Any, **kwargs: Any) -> Any:
        # `torch.compile` would look a bound method up on the instance again, and find this hook.
        if self._previous is None and isinstance(method := self._method_of_class(), FunctionType):
            return method(self._target, *args, **kwargs)
        return self._original(*args, **kwargs)

    def _method_of_class(self) -> Any:
        for base in type(self._target).__mro__:
            if self._name in base.__dict__:
                return base.__dict__[self._name]
        raise AttributeError(self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._previous is not None:
            return operator.getitem, ([self._previous], 0)
        # As for any bound method. When this is loaded, the instance does not have its own attributes yet.
        return getattr, (self._target, self._name)


def put_hooks(collective: Attachable, owner: Any, hooks: Iterable[tuple[type[Hook], Any, str]]) -> None:
    for hook, target, name in hooks:
        setattr(target, name, hook(collective, owner, target, name))
