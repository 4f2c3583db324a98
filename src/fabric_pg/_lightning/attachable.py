"""What the hooks may ask of the collective, which is a layer above them."""

import weakref
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch.distributed import Store

from fabric_pg._compat import GlooRequest
from fabric_pg._control.job import Job
from fabric_pg._group import Group
from fabric_pg._recovery.lineage import Lineage
from fabric_pg._session import Session
from fabric_pg._settings import Settings


class Attachable(ABC):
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
    # Whether an exception has ended a launched function, whose groups may then be open still.
    _has_unwound: bool
    # The id of an exception that has left a Trainer's run, and is on its way to the `on_exception` hooks.
    _seen_error: int | None

    @abstractmethod
    def __getitem__(self, name: str) -> Group: ...

    @abstractmethod
    def _attach(self, sole_device: torch.device | None) -> None:
        """`sole_device` is set if there is no process group to wait for."""

    @abstractmethod
    def _meet_early(self, device: torch.device, store: Store, rank: int, size: int, seconds: float) -> Store:
        """Begin the job as soon as Lightning has a store. Returns the store for its default group."""

    @abstractmethod
    def _open_early(self, device: torch.device, request: GlooRequest) -> bool:
        """Build the Gloo backend of Lightning's default group, if this is it."""

    @abstractmethod
    def _open_attached(self, device: torch.device, alone: bool) -> None: ...

    @abstractmethod
    def _can_recover(self) -> bool: ...

    @abstractmethod
    def _recover(self, min_ranks: int, timeout: float) -> object: ...

    def _is_open(self) -> bool:
        return self._session is not None and self._session.is_open

    def _job(self) -> Job | None:
        return None if self._session is None else self._session.job
