"""Aborting Gloo and NCCL backends, so that whoever waits in them returns."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from datetime import timedelta

import torch
from torch.distributed import ProcessGroup

from fabric_pg._c10d.backends import Backend, backends_of, gloo_context_count, is_gloo, is_nccl
from fabric_pg._c10d.nccl import abort_nccl
from fabric_pg._process.clock import Deadline
from fabric_pg._process.logs import log
from fabric_pg._process.threads import Task, run_in_parallel

# Dropping a Gloo backend takes milliseconds, unless it holds abandoned work, and then it takes very long.
REAP_SECONDS = 1.0
_STUCK_SECONDS = 2.0
_LAST_TAG = (1 << 31) - 1
_MILLISECOND = timedelta(milliseconds=1)


def close_sockets(backend: Backend) -> None:
    """Free whoever waits in a Gloo backend. Its own `abort()` and `shutdown()` free nobody."""
    # The tag chooses among the backend's contexts, one for each network interface.
    for tag in range(_LAST_TAG, _LAST_TAG - gloo_context_count(backend), -1):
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
    for backend in sorted(backends_of(group), key=is_gloo, reverse=True):
        if is_nccl(backend):
            abort_nccl(backend)
        elif not is_gloo(backend):
            backend.abort()
        elif with_gloo:
            close_sockets(backend)


def abort_in_parallel(aborts: Iterable[Callable[[], None]], deadline: Deadline) -> bool:
    """Run each abort on its own thread. Returns whether all have ended in time."""
    errors = run_in_parallel("abort", aborts, deadline)
    for error in errors:
        log.warning("Could not abort a process group: %r", error)
    return not any(isinstance(error, TimeoutError) for error in errors)
