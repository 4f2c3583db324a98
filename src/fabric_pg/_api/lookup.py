"""Finds the runtime behind a collective or handle that may be a copy, or may come from a pickle."""

import gc
import uuid
import weakref

from fabric_pg._runtime.runtime import Runtime
from fabric_pg._runtime.settings import Settings

# Process-wide by nature: an unpickled handle has nothing but an id to find its collective by.
_LIVE: "weakref.WeakValueDictionary[str, Runtime]" = weakref.WeakValueDictionary()


def new_runtime(settings: Settings, uid: str | None = None, origin: str | None = None) -> Runtime:
    """It gets the `uid` asked for unless another one has that."""
    runtime = Runtime(settings, uid if uid is not None and uid not in _LIVE else uuid.uuid4().hex, origin)
    _LIVE[runtime.uid] = runtime
    return runtime


def acting(runtime: Runtime) -> Runtime:
    """The runtime that answers for this one now. A copy stands for an open one until it is opened itself."""
    if runtime.groups.is_new:
        if runtime.origin is None:
            runtime.open_on_demand()
        elif (other := _find(runtime.origin)) is not None and other is not runtime:
            return acting(other)
    return runtime


def _find(uid: str) -> Runtime | None:
    """The runtime that a pickle came from, unless that has closed; else the process's only open one."""
    source = _LIVE.get(uid)
    if source is not None and source.origin is not None:
        source = None
    if source is not None and (source.groups.is_new or source.groups.is_open):
        return source
    if len(_open_runtimes()) > 1:
        # A collective on one device is never closed, and must not count once nothing can reach it.
        gc.collect()
    others = _open_runtimes()
    return others[0] if len(others) == 1 else source


def _open_runtimes() -> list[Runtime]:
    return [runtime for runtime in list(_LIVE.values()) if runtime.has_open_groups]
