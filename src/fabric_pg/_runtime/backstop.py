"""Does what torch's NCCL watchdog would, where we have turned that off and our own cannot act: it ends the process.

That is so while a call holds the GIL, and once the job has closed but the program goes on with Lightning's groups.
"""

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Iterator

from fabric_pg._c10d.cuda import loaded_function
from fabric_pg._c10d.groups import ABORTED
from fabric_pg._c10d.nccl import nccl_backends_of, nccl_error
from fabric_pg._c10d.nccl_watchdog import would_torch_end_process
from fabric_pg._c10d.tables import registered_groups
from fabric_pg._process import clock, deadman
from fabric_pg._process.logs import logging_errors
from fabric_pg._process.threads import Task
from fabric_pg._runtime.last_resort import exit_with

_TICK_SECONDS = 0.25
_STOP_SECONDS = 1.0


class _Backstop:
    """A thread that lives from the first NCCL job until neither a job nor a group that one has left is open."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._jobs = 0
        self._has_orphans = False
        self._rank, self._patience, self._grace = 0, 0.0, 0.0
        self._stopped = threading.Event()
        self._thread: Task[None] | None = None

    def add_job(self, rank: int, patience: float, grace: float) -> None:
        with self._lock:
            self._jobs += 1
            self._rank, self._patience, self._grace = rank, patience, grace
            if self._thread is None or self._stopped.is_set():
                self.stop()
                self._stopped.clear()
                self._thread = Task("backstop", self._run)

    def remove_job(self, leaves_groups: bool, patience: float) -> None:
        with self._lock:
            self._jobs -= 1
            self._has_orphans |= leaves_groups
            if not self._jobs:
                self._patience = patience
                if not self._orphans():
                    self.stop()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not None:
            self._thread.poll(_STOP_SECONDS)

    def _orphans(self) -> list[object]:
        groups = registered_groups() if self._has_orphans else []
        return nccl_backends_of(group for group in groups if group not in ABORTED)

    def _run(self) -> None:
        message = (
            f"fabric_pg: rank {self._rank} waits for its GPU in a call that holds the GIL, so nothing can abort NCCL. "
            "Has another rank died, or stopped making calls? This rank exits. Its threads:\n"
        )
        deadman.feed(self._patience, self._grace)
        with deadman.armed(loaded_function("cudaSetDevice"), loaded_function("cudaDeviceSynchronize"), message):
            while not clock.wait_for(self._stopped, _TICK_SECONDS):
                deadman.feed(self._patience, self._grace)
                # Whoever holds the lock may be waiting for this thread.
                if self._lock.acquire(blocking=False):
                    with logging_errors("watch the NCCL groups of a closed job"):
                        self._watch_orphans()
                    self._lock.release()

    def _watch_orphans(self) -> None:
        if self._jobs:
            return
        if not (backends := self._orphans()):
            self._stopped.set()
        elif (error := next(filter(None, map(nccl_error, backends)), None)) and would_torch_end_process():
            exit_with(
                f"fabric_pg: an NCCL call has ended in {error} on rank {self._rank}, after the collective was torn "
                "down. This rank exits, as it would without the plugin. Its threads:\n"
            )


@functools.cache
def _backstop_of(pid: int) -> _Backstop:
    backstop = _Backstop()
    # Before Lightning registers the end of its default group, so that this runs after it.
    atexit.register(lambda: backstop.stop() if os.getpid() == pid else None)
    return backstop


@contextlib.contextmanager
def backstop(rank: int, silence: float | None, timeout: float, grace: float, leaves_groups: bool) -> Iterator[None]:
    """For a job. After `silence` its peers give a rank up. Without that, and after the job, `timeout` counts."""
    own = _backstop_of(os.getpid())
    own.add_job(rank, silence or timeout, grace)
    try:
        yield
    finally:
        own.remove_job(leaves_groups, timeout)
