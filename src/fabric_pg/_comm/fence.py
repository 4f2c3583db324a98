"""Keeps the data of an aborted NCCL call out of optimizer steps and checkpoints.

An NCCL call returns before it has run, and an aborted one ends as if it had succeeded. A peer's abort can end it
too, before this rank has heard of any failure.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

import torch

from fabric_pg._c10d.backends import Backend, count_calls
from fabric_pg._comm.communicator import Communicator
from fabric_pg._comm.cuda import CudaExecutor
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.waiting import await_transfer
from fabric_pg._transports.nccl import StreamEvent

T = TypeVar("T")


class StepFence:
    """Waits until the queued NCCL calls are known to be right, and after a failure tells whether some were not."""

    def __init__(
        self,
        control: ControlPlane,
        comms: Callable[[], list[Communicator]],
        nccl_backends: Callable[[], list[Backend]],
        await_foreign_checks: Callable[[], None],
    ) -> None:
        self._await_foreign_checks = await_foreign_checks
        self._control = control
        self._comms = comms
        self._nccl_backends = nccl_backends
        # How many NCCL calls are known to be right, or wrote nothing that a checkpoint holds.
        self._harmless = 0
        self._count_on_entry: int | None = None
        self._is_in_doubt: bool | None = None
        # The abort has a thread of its own.
        self._lock = threading.RLock()

    def wait(self) -> None:
        """Return once all that the current stream has been told to wait for is known to be right."""
        control = self._control
        control.raise_if_failed()
        if control.worker is None or not (backends := self._nccl_backends()) or _is_capturing():
            return
        count, executors = self._count(backends), self._executors()
        for executor in executors:
            executor.await_checks()
        self._await_foreign_checks()
        await_transfer(control, StreamEvent())
        has_open_calls = any(executor.may_be_busy for executor in executors)
        control.raise_if_failed_anywhere()
        if not has_open_calls:
            self._harmless = count

    def run_harmless(self, call: Callable[[], T]) -> T:
        """For a call that writes nothing that a checkpoint holds, such as a barrier or a backward pass."""
        if self._count_on_entry is not None:
            return call()
        backends = self._nccl_backends()
        before = self._count_on_entry = self._count(backends)
        try:
            return call()
        finally:
            with self._lock:
                self._harmless += self._count(backends) - before
                self._count_on_entry = None

    def note_abort(self) -> None:
        """Call it while the groups are still there."""
        with self._lock:
            count = self._count(self._nccl_backends()) if self._count_on_entry is None else self._count_on_entry
            self._is_in_doubt = bool(self._is_in_doubt) or count != self._harmless

    @property
    def is_in_doubt(self) -> bool:
        """After a failure: whether a call that was cut off may have written to the model."""
        if self._is_in_doubt is None:
            self.note_abort()
        return bool(self._is_in_doubt)

    def _executors(self) -> list[CudaExecutor]:
        return [comm.cuda for comm in self._comms() if comm.cuda is not None]

    def _count(self, backends: list[Backend]) -> int:
        # torch does not count point-to-point calls.
        return sum(map(count_calls, backends)) + sum(executor.receives for executor in self._executors())


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
