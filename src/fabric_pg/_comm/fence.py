"""Keeps the data of an aborted NCCL call out of checkpoints, and on request out of optimizer steps.

An NCCL call returns before it has run, and an aborted one ends as if it had succeeded. A peer's abort can end it
too, before this rank has heard of any failure. But every rank publishes the cause before it aborts, so a call is right
if the store knows of no failure after the call has ended.
"""

import contextlib
import enum
import threading
from collections.abc import Callable, Iterator

from fabric_pg._c10d.cuda import is_capturing
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.unconfirmed import Reach
from fabric_pg._control.waiting import await_transfer
from fabric_pg._transports.nccl import StreamEvent


class Phase(enum.Enum):
    """The part of a training step in which the program is."""

    OTHER = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()


class StepFence:
    """Waits until the queued NCCL calls are known to be right."""

    def __init__(self, control: ControlPlane, await_checks: Callable[[], None], guards_steps: bool) -> None:
        self._control = control
        self._await_checks = await_checks
        # Whether the weights must stay right through a failure. That stops the host in every step.
        self.guards_steps = guards_steps
        # Known only while it guards the steps. It holds for all threads, since autograd has its own.
        self.phase = Phase.OTHER
        self._confirming_threads: list[int] = []

    def guard_steps(self, is_on: bool) -> None:
        self.guards_steps = is_on

    def wait(self) -> None:
        """Return once all that the current stream has been told to wait for is known to be right."""
        control, unconfirmed = self._control, self._control.unconfirmed
        control.raise_if_failed()
        if unconfirmed.awaited_reach is Reach.NOTHING or is_capturing():
            return
        calls, end = unconfirmed.so_far(), StreamEvent()
        self._await_checks()
        await_transfer(control, end)
        control.raise_if_failed_anywhere()
        unconfirmed.confirm(calls)

    @contextlib.contextmanager
    def in_phase(self, phase: Phase) -> Iterator[None]:
        outer, self.phase = self.phase, phase
        try:
            yield
        finally:
            self.phase = outer

    def begin_update(self) -> None:
        """Under manual optimization, an optimizer steps within the Trainer's forward pass."""
        self.phase = Phase.OTHER

    @property
    def confirms_each_call(self) -> bool:
        return threading.get_ident() in self._confirming_threads

    @contextlib.contextmanager
    def confirming_calls(self) -> Iterator[None]:
        """For a block whose calls write only to new tensors. A fence follows each, so none of those is seen wrong."""
        self._confirming_threads.append(threading.get_ident())
        try:
            yield
        finally:
            self._confirming_threads.remove(threading.get_ident())
