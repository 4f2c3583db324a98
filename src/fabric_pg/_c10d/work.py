"""torch's `Work` objects for calls that we make, and hearing of it when a program waits for one.

Native callers such as DDP's reducer outlive any Python object, so a work is always a native one. We replace two
methods of the class, and they hand the works that we have claimed to our own code.
"""

import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch
from torch import Tensor

from fabric_pg._c10d.backends import NativeWork, native_c10d
from fabric_pg._compat import not_compiled, skip_frame
from fabric_pg._patches.table import Patch

Future = Any

# As they are without us. Through ours, a traceback would hold the work, and with it Gloo's sockets.
wait_natively: Callable[..., bool] = native_c10d.Work.wait
native_future: Callable[[NativeWork], Future] = native_c10d.Work.get_future


class Claimant(Protocol):
    """Stands in for the methods of one work. It must not hold the work, or neither is ever freed."""

    def wait(self, work: NativeWork, timeout: timedelta) -> bool: ...

    def get_future(self, work: NativeWork) -> Future: ...


class _Latest(threading.local):
    """Keeps a claimed work's Python object alive until the caller has it, who would otherwise get a new one."""

    work: NativeWork = None


# By the id of the work.
_claimants: dict[int, Claimant] = {}
_latest = _Latest()


def intercept_waits() -> None:
    Patch.WORK_WAIT.install(native_c10d, wait)
    Patch.WORK_FUTURE.install(native_c10d, get_future)


def claim(work: NativeWork | None, claimant: Claimant) -> None:
    """Inside a kernel."""
    if work is not None:
        _claimants[id(work)], _latest.work = claimant, work
        weakref.finalize(work, _claimants.pop, id(work), None).atexit = False


def drop_latest() -> None:
    """Once the caller has the work, which holds the call's tensors."""
    _latest.work = None


def unbox(boxed: Any) -> NativeWork | None:
    """From the form in which the dispatcher passes a work around."""
    return native_c10d.Work.unbox(boxed)


def work_of(future: Future) -> NativeWork:
    """A native wait for it ignores the future's error."""
    return native_c10d._create_work_from_future(future)


def finished_work(tensors: list[Tensor], is_typed: bool = False) -> NativeWork:
    """torch's built-in fp16 hook needs a future that `is_typed` as a list of tensors. `Work.result` refuses one."""
    if is_typed:
        return work_of(torch._C.fork(lambda: tensors))
    future: Future = torch.futures.Future()
    future.set_result(tensors)
    return work_of(future)


# pybind11 goes by the names of these two, to tell a subclass's call of `super()` from its override.
@skip_frame
def wait(work: NativeWork, timeout: timedelta = timedelta(0)) -> bool:
    return _wait_for_claimant(work, timeout) if id(work) in _claimants else wait_natively(work, timeout)


@not_compiled
def get_future(work: NativeWork) -> Future:
    drop_latest()
    return _claimants[id(work)].get_future(work) if id(work) in _claimants else native_future(work)


@not_compiled
def _wait_for_claimant(work: NativeWork, timeout: timedelta) -> bool:
    drop_latest()
    return _claimants[id(work)].wait(work, timeout)
