"""The names of one collective, and how a handle finds the group behind a name."""

import enum
import gc
import os
import threading
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Iterable

from torch.distributed.device_mesh import DeviceMesh

from fabric_pg._connector import Connector
from fabric_pg._control.job import Job
from fabric_pg._errors import CollectiveError, GroupClosedError, GroupError, GroupExistsError, UnknownGroupError
from fabric_pg._ops.channel import Channel
from fabric_pg._settings import BUILT_IN
from fabric_pg._text import clip

_MOST_GROUPS = 1024

# Process-wide by nature: an unpickled handle has nothing but an id to find its collective by.
_LIVE: "weakref.WeakValueDictionary[str, Scope]" = weakref.WeakValueDictionary()


class State(enum.Enum):
    NEW = enum.auto()
    OPEN = enum.auto()
    CLOSED = enum.auto()


class Lease:
    """Held by all through which the program can reach a scope. The threads of an open job hold the scope alone."""


class Scope:
    """Outlives the jobs that its collective opens and closes.

    A name's epoch counts how often it has been destroyed. A handle is a name and an epoch.
    """

    def __init__(self, declared: Iterable[str] = (), uid: str | None = None, origin: str | None = None) -> None:
        """A scope with an `origin` is a copy. Until it is opened itself, it stands in for an open one."""
        self.uid = uid if uid is not None and uid not in _LIVE else uuid.uuid4().hex
        self.origin = origin
        self.declared = tuple(declared)
        self.state = State.NEW
        self.channels: dict[str, Channel] = {}
        self.epochs: Counter[str] = Counter()
        self.job: Job | None = None
        self.is_stop_requested = False
        self.open_on_demand: Callable[[], None] = lambda: None
        self._connector: Connector | None = None
        self._device_mesh: Callable[[], DeviceMesh] | None = None
        self._opening: set[str] = set()
        self._lease: Callable[[], Lease | None] = lambda: None
        self._pid = os.getpid()
        self._lock = threading.RLock()
        _LIVE[self.uid] = self

    def acting(self) -> "Scope":
        """The scope that answers for this one now."""
        if self.state is State.NEW:
            if self.origin is None:
                self.open_on_demand()
            elif (other := find(self.origin)) is not None and other is not self:
                return other.acting()
        return self

    def lease(self) -> Lease:
        if (lease := self._lease()) is None:
            self._lease = weakref.ref(lease := Lease())
        return lease

    @property
    def is_leased(self) -> bool:
        return self._lease() is not None

    def open(self, connector: Connector, device_mesh: Callable[[], DeviceMesh]) -> None:
        # It holds the collective.
        self.open_on_demand = lambda: None
        self._device_mesh = device_mesh
        self._connector, self.job, self._pid = connector, connector.job, os.getpid()
        self.channels, self.state, self.origin = {}, State.OPEN, None

    def request_stop(self) -> None:
        self.is_stop_requested = True

    def close(self) -> None:
        """After a failure the groups stay listed, so that their calls raise its cause."""
        with self._lock:
            has_failed = self.job is not None and self.job.failure is not None
            self.state, self._connector, self._device_mesh = State.CLOSED, None, None
            # A recovery must not lose it.
            self.is_stop_requested &= has_failed
            # A Trainer on one device may run again after an exception, with the same module and handles.
            self.epochs.update(name for name in self.channels if not (has_failed and name in self.declared))
            if not has_failed:
                self.channels = {}

    @property
    def may_open_on_demand(self) -> bool:
        return self.state is State.NEW and self.origin is None

    @property
    def is_open(self) -> bool:
        return self.state is State.OPEN and self._pid == os.getpid()

    @property
    def has_ended_well(self) -> bool:
        return self.state is State.CLOSED and (self.job is None or self.job.failure is None)

    @property
    def connector(self) -> Connector:
        if self._connector is None:
            raise self.not_open()
        return self._connector

    def device_mesh(self) -> DeviceMesh:
        if self._device_mesh is None:
            raise self.not_open()
        return self._device_mesh()

    def not_open(self) -> Exception:
        if self.job is not None and self.job.failure is not None:
            return self.job.failure.error()
        if self.state is State.CLOSED:
            return GroupClosedError(
                "The collective was torn down, and its groups are closed. That happens on `teardown()` and when "
                "the launched function ends. Make the call earlier, or launch or `setup()` again."
            )
        if self.origin is not None:
            return RuntimeError(
                "This is a copy or an unpickled handle. Its own collective is not open in this process, and "
                "there is no single open one to take its place. Launch first, or get the group from the "
                "running collective."
            )
        return RuntimeError(
            "The collective is not open yet. Pass it in `plugins=[...]` and call `fabric.launch()`, use it in "
            "the hooks of a running Trainer, or call its `setup()`. With `ddp_spawn` and `ddp_fork` it is "
            "open in the workers only."
        )

    def channel(self, name: str, epoch: int | None = None) -> Channel:
        channel = self.channels.get(name)
        if channel is not None and (epoch is None or epoch >= self.epochs[name]):
            return channel
        if self.state is not State.OPEN:
            raise self.not_open()
        if channel is not None:
            raise GroupClosedError(
                f"This handle is of an earlier group {name!r}, which was destroyed or closed with its job. "
                f"Get the new one as `collective[{name!r}]`. {self._listing()}"
            )
        if self.epochs[name]:
            raise GroupClosedError(f"Group {name!r} was destroyed. Create it again to use it. {self._listing()}")
        raise UnknownGroupError(
            f"There is no group {name!r}. Declare it in `groups` or `mesh`, or call `groups.create`. {self._listing()}"
        )

    def add(self, name: str, open_channel: Callable[[Connector], Channel]) -> None:
        """The name is taken while `open_channel` waits for the members, but nothing else is locked."""
        with self._lock:
            connector = self.connector
            if name in self.channels or name in self._opening:
                raise GroupExistsError(
                    f"A group named {name!r} already exists. Choose another name, or destroy that group first. "
                    f"{self._listing()}"
                )
            if len(self.channels) + len(self._opening) >= _MOST_GROUPS:
                raise GroupError(f"A collective can have {_MOST_GROUPS:,} groups open. Destroy some before {name!r}.")
            self._opening.add(name)
        try:
            self.channels[name] = open_channel(connector)
        except CollectiveError:
            connector.job.is_reported = True
            raise
        finally:
            self._opening.discard(name)

    def destroy(self, names: Iterable[str]) -> None:
        with self._lock:
            connector = self.connector
            channels = {name: self.channel(name) for name in names}
            if built_in := [name for name in channels if name in BUILT_IN]:
                raise ValueError(f"Group {built_in[0]!r} is built in, and closes only with `teardown()`.")
            for name in channels:
                del self.channels[name]
                self.epochs[name] += 1
        connector.close(list(channels.values()))

    def _listing(self) -> str:
        return f"Open groups: {clip(', '.join(map(repr, list(self.channels))))}."


def find(uid: str) -> Scope | None:
    """The scope that a pickle came from, unless that has closed; else the process's only open one."""
    origin = _LIVE.get(uid)
    if origin is not None and origin.origin is None and origin.state is not State.CLOSED:
        return origin
    if len(_open_scopes()) > 1:
        # A collective on one device is never closed, and must not count once nothing can reach it.
        gc.collect()
    if len(others := _open_scopes()) == 1:
        return others[0]
    return origin if origin is not None and origin.origin is None else None


def _open_scopes() -> list[Scope]:
    return [scope for scope in list(_LIVE.values()) if scope.is_open]
