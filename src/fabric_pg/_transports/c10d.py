"""What Gloo and NCCL have in common as backends of torch's c10d: reductions, waiting, abort."""

import contextlib
import functools
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import ProcessGroup, ReduceOp

from fabric_pg import _compat
from fabric_pg._compat import Backend, NativeWork
from fabric_pg._threads import Task
from fabric_pg._transports.protocol import BrokenConnectionError

REDUCE_OPS: dict[str, Any] = {
    "sum": ReduceOp.SUM,
    "mean": ReduceOp.AVG,
    "prod": ReduceOp.PRODUCT,
    "min": ReduceOp.MIN,
    "max": ReduceOp.MAX,
    "band": ReduceOp.BAND,
    "bor": ReduceOp.BOR,
    "bxor": ReduceOp.BXOR,
}

_STUCK_SECONDS = 2.0
_LAST_TAG = (1 << 31) - 1
_MILLISECOND = timedelta(milliseconds=1)


@functools.lru_cache(maxsize=16)
def native_timeout(seconds: float) -> timedelta:
    """A limit for Gloo that lies well after ours.

    Gloo's own timeout closes the sockets before anybody has asked who is late, and it also runs while the job
    is suspended. It serves only to end, some day, the rare wait that an abort does not reach.
    """
    return timedelta(seconds=seconds, hours=1)


class NativeTransfer:
    """A Gloo collective under way. Not for send and receive, where a timed-out wait closes the group."""

    def __init__(self, work: NativeWork) -> None:
        self._work = work

    def abandon(self) -> None:
        """Let go of the work, which holds Gloo's sockets. A kept traceback may hold this object for good."""
        self._work = None

    def poll(self, seconds: float) -> bool:
        if (work := self._work) is None:
            raise BrokenConnectionError("this rank has closed the group")
        try:
            # A timeout of zero means none.
            with contextlib.suppress(RuntimeError):
                work.wait(max(timedelta(seconds=seconds), _MILLISECOND))
                self._work = None
                return True
            # The slice ran out or the call failed, and both raise alike.
            if not work.is_completed():
                return False
            self._work = None
            return bool(work.wait())
        except RuntimeError as error:
            raise BrokenConnectionError(str(error)) from None
        finally:
            del work


def close_sockets(backend: Backend) -> None:
    """Free whoever waits in a Gloo backend. Its own `abort()` and `shutdown()` free nobody."""
    # The tag chooses among the backend's contexts, one for each network interface.
    for tag in range(_LAST_TAG, _LAST_TAG - _compat.gloo_context_count(backend), -1):
        # In a lazy backend that is not ours, it may wait for a connection that the peer will never make.
        Task("abort", functools.partial(_time_out_on_each_peer, backend, tag), may_run_inline=True).poll(_STUCK_SECONDS)


def _time_out_on_each_peer(backend: Backend, tag: int) -> None:
    """A timed-out receive is the only call that makes Gloo close its sockets."""
    scrap = torch.empty(1, dtype=torch.uint8, device="cpu")
    for peer in range(backend.size()):
        if peer != backend.rank():
            with contextlib.suppress(RuntimeError):
                backend.recv([scrap], peer, tag).wait(_MILLISECOND)


def abort_group(group: ProcessGroup, with_gloo: bool = True) -> None:
    """NCCL aborts wait for each other, so all groups must be aborted at once, each on its own thread."""
    for backend in sorted(_compat.backends_of(group), key=_compat.is_gloo, reverse=True):
        if not _compat.is_gloo(backend):
            backend.abort()
        elif with_gloo:
            close_sockets(backend)
