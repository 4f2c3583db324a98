"""The real `ProcessGroup` behind a group: what users hand to DDP, FSDP and `torch.distributed.*`."""

import atexit
import ctypes
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable

import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from fabric_pg._c10d.nccl import bind_to_device
from fabric_pg._c10d.tables import is_registered, register, unregister
from fabric_pg._errors import GroupClosedError

# Why each group was aborted. Process-wide like torch's default group, which outlives the collective that aborted it.
ABORTED: "weakref.WeakKeyDictionary[ProcessGroup, str]" = weakref.WeakKeyDictionary()

_LEFT_OVER: "weakref.WeakSet[ProcessGroup]" = weakref.WeakSet()

_NAMES: "weakref.WeakValueDictionary[str, GroupName]" = weakref.WeakValueDictionary()
_naming = threading.Lock()

_Make = Callable[[], tuple[ProcessGroup, Store]]


class GroupName:
    """torch's name for a group of ours. Saved DTensors and compiled graphs hold it, so it is the same in every run.

    If `is_shared`, it is for torch's process-wide tables, where another collective may have a group of the same key.
    """

    def __init__(self, key: str, is_shared: bool) -> None:
        with _naming:
            texts = (f"fabric_pg-{key}@{number}" for number in itertools.count())
            self.text = next(text for text in texts if not (is_shared and text in _NAMES))
            if is_shared:
                _NAMES[self.text] = self

    def release(self) -> None:
        with _naming:
            if _NAMES.get(self.text) is self:
                del _NAMES[self.text]


def common_name(group: ProcessGroup) -> str:
    """What all members call the group, whoever made it."""
    return group.group_name.partition("@")[0]


class OwnedGroup:
    """A process group that we made, and will destroy."""

    is_owned = True

    def __init__(self, make: _Make, ranks: tuple[int, ...], name: GroupName, in_tables: bool) -> None:
        self._name = name
        self._make: _Make | None = make
        self._ranks = ranks
        self._in_tables = in_tables
        self._group: ProcessGroup | None = None
        self._store: Store | None = None
        self._lock = threading.RLock()

    def get(self) -> ProcessGroup:
        with self._lock:
            if self._make is None:
                raise GroupClosedError("The group was destroyed.")
            if self._group is None:
                self._group, self._store = self._make()
            return self._group

    def peek(self) -> ProcessGroup | None:
        return self._group

    def expose(self) -> ProcessGroup:
        with self._lock:
            bind_to_device(group := self.get())
            # No sooner: torch names `new_group(use_local_synchronization=True)` after the size of its tables,
            # which must then be the same on all members.
            if self._in_tables and dist.is_initialized() and not is_registered(group):
                assert self._store is not None
                register(group, self._store, self._ranks)
            return group

    def close(self, aborted: bool) -> None:
        """May block, in NCCL's shutdown or in Gloo's destructor."""
        with self._lock:
            group, self._group, self._store, self._make = self._group, None, None, None
        if group is not None:
            unregister(group)
        self._name.release()
        if group is not None and not aborted:
            group.shutdown()


class BorrowedGroup:
    """Somebody else's process group, held weakly."""

    is_owned = False

    def __init__(self, group: ProcessGroup, name: str) -> None:
        self._group = weakref.ref(group)
        self._name = name

    def get(self) -> ProcessGroup:
        if (group := self.peek()) is None:
            raise GroupClosedError(f"The process group behind {self._name!r} was destroyed by its owner.")
        return group

    def peek(self) -> ProcessGroup | None:
        group = self._group()
        return group if group is not None and is_registered(group) else None

    def expose(self) -> ProcessGroup:
        return self.get()

    def close(self, aborted: bool) -> None:
        pass


GroupHolder = OwnedGroup | BorrowedGroup


def keep_at_exit(groups: Iterable[ProcessGroup]) -> None:
    """`keep_forever` those that somebody still holds then."""
    _LEFT_OVER.update(groups)
    _keep_at_exit()


@functools.cache
def _keep_at_exit() -> None:
    atexit.register(keep_forever, _LEFT_OVER)


def keep_forever(groups: Iterable[ProcessGroup]) -> None:
    """For aborted groups at exit: Gloo's destructor would wait out the timeout of any abandoned work."""
    for group in groups:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
