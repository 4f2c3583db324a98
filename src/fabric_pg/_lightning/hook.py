"""A stand-in for one method of one Lightning object."""

import contextlib
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from fabric_pg._lightning.attachable import Attachable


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
        kind = type(self._target)
        method = next(vars(base)[self._name] for base in kind.__mro__ if self._name in vars(base))
        # A mock, or another callable object on the class, is not bound.
        return method.__get__(self._target, kind) if hasattr(type(method), "__get__") else method

    # Lightning looks here to see whether a strategy overrides the method.
    __wrapped__ = _original

    @property
    def __name__(self) -> str:
        return self._name

    def __reduce__(self) -> tuple[Any, ...]:
        if self._previous is not None:
            return operator.getitem, ([self._previous], 0)
        # As for any bound method. When this is loaded, the instance does not have its own attributes yet.
        return getattr, (self._target, self._name)


def put_hooks(collective: Attachable, owner: Any, hooks: Iterable[tuple[type[Hook], Any, str]]) -> None:
    for hook, target, name in hooks:
        setattr(target, name, hook(collective, owner, target, name))
