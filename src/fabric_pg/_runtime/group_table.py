"""The groups of one collective, by name."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from fabric_pg._comm.communicator import Communicator
from fabric_pg._errors import GroupClosedError, GroupError, GroupExistsError, UnknownGroupError
from fabric_pg._runtime.group_factory import GroupFactory
from fabric_pg._runtime.settings import BUILT_IN
from fabric_pg._text import clip

_MOST_GROUPS = 1024


class GroupTable:
    """Maps names to communicators. It outlives the generations of its collective.

    A name's epoch counts how often it has been destroyed. A handle is a name and an epoch.
    """

    def __init__(self, declared: Iterable[str], why_not_open: Callable[[], Exception]) -> None:
        self.declared = tuple(declared)
        self.comms: dict[str, Communicator] = {}
        self.epochs: Counter[str] = Counter()
        # Whether no generation has opened its groups yet.
        self.is_new = True
        self._why_not_open = why_not_open
        self._factory: GroupFactory | None = None
        self._opening: set[str] = set()
        self._lock = threading.RLock()

    @property
    def is_open(self) -> bool:
        return self._factory is not None

    @property
    def factory(self) -> GroupFactory:
        if self._factory is None:
            raise self._why_not_open()
        return self._factory

    def open(self, factory: GroupFactory) -> None:
        self._factory, self.comms, self.is_new = factory, {}, False

    def close(self, has_failed: bool) -> None:
        """After a failure the groups stay listed, so that their calls raise its cause."""
        with self._lock:
            self._factory = None
            # A Trainer on one device may run again after an exception, with the same module and handles.
            self.epochs.update(name for name in self.comms if not (has_failed and name in self.declared))
            if not has_failed:
                self.comms = {}

    def get(self, name: str, epoch: int | None = None) -> Communicator:
        comm = self.comms.get(name)
        if comm is not None and (epoch is None or epoch >= self.epochs[name]):
            return comm
        if self._factory is None:
            raise self._why_not_open()
        if comm is not None:
            raise GroupClosedError(
                f"This handle is of an earlier group {name!r}, which was destroyed or closed with its job. "
                f"Get the new one as `collective[{name!r}]`. {self._listing()}"
            )
        if self.epochs[name]:
            raise GroupClosedError(f"Group {name!r} was destroyed. Create it again to use it. {self._listing()}")
        raise UnknownGroupError(
            f"There is no group {name!r}. Declare it in `groups` or `mesh`, or call `groups.create`. {self._listing()}"
        )

    def create(self, name: str, ranks: tuple[int, ...] | Callable[[], tuple[int, ...]], **options: Any) -> None:
        """Open a group. Its name is taken while a function finds its `ranks` and they meet, but nothing is locked."""
        with self._lock:
            factory = self.factory
            if name in self.comms or name in self._opening:
                raise GroupExistsError(
                    f"A group named {name!r} already exists. Choose another name, or destroy that group first. "
                    f"{self._listing()}"
                )
            if len(self.comms) + len(self._opening) >= _MOST_GROUPS:
                raise GroupError(f"A collective can have {_MOST_GROUPS:,} groups open. Destroy some before {name!r}.")
            self._opening.add(name)
        try:
            with factory.control.failure.delivering():
                self.comms[name] = factory.open(name, ranks() if callable(ranks) else ranks, **options)
        finally:
            self._opening.discard(name)

    def restore_epoch(self, name: str, epoch: int) -> None:
        """Makes the handles of a group work again after a recovery."""
        self.epochs[name] = epoch

    def destroy(self, names: Iterable[str]) -> None:
        with self._lock:
            factory, comms = self.factory, {name: self.get(name) for name in names}
            if built_in := [name for name in comms if name in BUILT_IN]:
                raise ValueError(f"Group {built_in[0]!r} is built in, and closes only with `teardown()`.")
            for name in comms:
                del self.comms[name]
                self.epochs[name] += 1
        factory.close(list(comms.values()))

    def _listing(self) -> str:
        return f"Open groups: {clip(', '.join(map(repr, list(self.comms))))}."
