"""A stand-in for one method of one Lightning object."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from fabric_pg._attach.attachable import Attachable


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
    """Stands in for a method on one instance. Not a closure, because `ddp_spawn` pickles the instance."""

    def __init__(self, collective: Attachable, owner: Any, target: Any, name: str) -> None:
        self._collective = collective
        self._owner = owner
        self._target = target
        self._name = name
        previous = vars(target).get(name)
        # A strategy that is used again belongs to its new owner alone.
        self._previous: Any = previous._previous if isinstance(previous, Hook) else previous

    @property
    def _original(self) -> Any:
        return self._previous or getattr(type(self._target), self._name).__get__(self._target)

    # Lightning looks here to see whether a strategy overrides the method.
    __wrapped__ = _original
