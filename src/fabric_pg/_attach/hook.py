"""A stand-in for one method of one Lightning object, and what it may ask of the collective."""

import contextlib
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch

from fabric_pg._compat import GlooRequest
from fabric_pg._control.job import Job
from fabric_pg._group import Group
from fabric_pg._recovery.lineage import Lineage
from fabric_pg._session import Session
from fabric_pg._settings import Settings


class Attachable(ABC):
    """What the hooks need of a collective."""

    _settings: Settings
    # The current one, or the last.
    _session: Session | None
    # From a job's first recovery on.
    _lineage: Lineage | None
    # Not empty while a failure does not mean that the job ends.
    _recovery_timeouts: list[float]
    # Whether a Trainer has got SIGTERM.
    _is_terminating: bool
    # Those that have run on it, and that a recovery must tell of the new ranks.
    _strategies: "weakref.WeakSet[Any]"

    @abstractmethod
    def __getitem__(self, name: str) -> Group: ...

    @abstractmethod
    def _attach(self, sole_device: torch.device | None) -> None:
        """`sole_device` is set if there is no process group to wait for."""

    @abstractmethod
    def _open_early(self, device: torch.device, request: GlooRequest) -> bool:
        """Build the Gloo backend of Lightning's default group, if this is it."""

    @abstractmethod
    def _open_attached(self, device: torch.device, alone: bool) -> None: ...

    def _is_open(self) -> bool:
        return self._session is not None and self._session.is_open

    def _job(self) -> Job | None:
        return None if self._session is None else self._session.job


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
