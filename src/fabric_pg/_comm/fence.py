"""Keeps the data of an aborted NCCL call out of checkpoints, and on request out of optimizer steps.

An NCCL call returns before it has run, and an aborted one ends as if it had succeeded. A peer's abort can end it
too, before this rank has heard of any failure. But every rank publishes the cause before it aborts, so a call is right
if the store knows of no failure after the call has ended.
"""

import contextlib
import enum
import functools
import threading
from collections.abc import Callable, Iterator

import torch

from fabric_pg._c10d.cuda import as_on_this_thread, beside_graph_capture, is_capturing, launches_with_the_gil
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.unconfirmed import Reach
from fabric_pg._control.waiting import await_transfer
from fabric_pg._errors import CollectiveError
from fabric_pg._process.threads import Task
from fabric_pg._transports.nccl import StreamEvent

_LAST_SECONDS = 2.0


class Phase(enum.Enum):
    """The part of a training step in which the program is."""

    OTHER = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()


class StepFence:
    """Waits until the queued NCCL calls are known to be right, and after a failure tells what is not."""

    def __init__(self, control: ControlPlane, await_checks: Callable[[], None], always_guards_steps: bool) -> None:
        self._control = control
        self._await_checks = await_checks
        # Whether the weights must stay right through a failure. That stops the host in every step.
        self.guards_steps = self._always_guards_steps = always_guards_steps
        # Known only while it guards the steps. It holds for all threads, since autograd has its own.
        self.phase = Phase.OTHER
        self.is_updating = False
        self.why_in_doubt = (
            "an NCCL call that may have written to the model was not known to be right when the job failed"
        )
        self._confirming_threads: list[int] = []
        self._program_thread = threading.get_ident()

    def guard_steps(self, is_on: bool) -> None:
        """For a run that begins."""
        self.guards_steps, self.is_updating = is_on or self._always_guards_steps, False

    def wait(self, is_thorough: bool = False) -> None:
        """Return once all that the current stream has been told to wait for is known to be right, or raise.

        Unless it `is_thorough`, it trusts that no call has been made that the door has not seen.
        """
        with self._control.failure.delivering():
            self._confirm(is_thorough)

    def wait_later(self, device: torch.device) -> Callable[[], None]:
        """Like `wait` for what is queued now, but the waiting is left to whichever thread calls the result."""
        control, end = self._control, StreamEvent(device)

        def wait() -> None:
            self._await_checks()
            with beside_graph_capture():
                await_transfer(control, end)
            control.raise_if_failed_anywhere()

        return wait

    def wait_before_backward(self) -> None:
        """For the program's own calls, which a failure in the pass would otherwise leave in doubt."""
        if self._control.unconfirmed.awaited_reach is Reach.ANYTHING:
            self.wait()

    def wait_before_failing(self) -> None:
        """For an exception that is about to fail the job. Calls that have ended are right, but must be shown to be."""
        if self.guards_steps and self._control.gpu is not None and not self._control.has_failed:
            # It may wait for a peer that never comes.
            with contextlib.suppress(RuntimeError):
                Task("probe", as_on_this_thread(lambda: self._confirm(False), self._control.gpu)).poll(_LAST_SECONDS)

    def begin_update(self) -> None:
        """Before an optimizer changes the weights. Unless the steps are guarded, it only raises a known failure."""
        if self.guards_steps or self._control.has_failed:
            self.wait()
            # Under manual optimization, this is within the Trainer's forward pass.
            self.phase, self.is_updating = Phase.OTHER, True
        elif self._control.gpu is not None and launches_with_the_gil():
            # Behind a call for which a peer is late, the GPU's queue would fill, and a launch would stop our heartbeat.
            with self._control.failure.delivering():
                self._await_checks()

    def end_update(self) -> None:
        """Confirms a sharded optimizer's own calls. It never raises, since the Trainer has yet to count the step."""
        if self.is_updating:
            self.is_updating = False
            with contextlib.suppress(CollectiveError):
                self._confirm(is_thorough=False)

    def wait_unless_told(self, is_thorough: bool = True) -> None:
        """Before results leave our sight. A program that has had the failure as an exception does what it likes."""
        if threading.get_ident() == self._program_thread and self._control.is_own_process:
            self.raise_if_untold() if self._control.has_failed else self.wait(is_thorough)

    def raise_if_untold(self) -> None:
        """If the program may have got wrong data from an aborted call, and has made no call since."""
        if self.spoilt is not Reach.NOTHING and not self._control.failure.is_delivered:
            self.wait()

    @property
    def spoilt(self) -> Reach:
        """What the job's failure may have left with wrong data."""
        return self._control.unconfirmed.reach if self._control.has_failed else Reach.NOTHING

    @property
    def is_model_in_doubt(self) -> bool:
        return self.spoilt >= Reach.BUFFERS

    @property
    def reaches_buffers(self) -> bool:
        """Whether the model has made calls whose abort would spoil its buffers."""
        return self._control.unconfirmed.so_far()[Reach.BUFFERS] > 0

    def note_model_lost(self, why: str) -> None:
        if not self.is_model_in_doubt:
            self.why_in_doubt = why
        self._control.unconfirmed.add(Reach.ANYTHING)

    def note_buffers_restored(self) -> None:
        self._control.unconfirmed.write_off(Reach.BUFFERS)

    @contextlib.contextmanager
    def in_phase(self, phase: Phase) -> Iterator[None]:
        outer, self.phase = self.phase, phase
        try:
            yield
        finally:
            self.phase = outer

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

    def _confirm(self, is_thorough: bool) -> None:
        control, unconfirmed = self._control, self._control.unconfirmed
        control.raise_if_failed()
        is_needed = unconfirmed.awaited_reach is not Reach.NOTHING or (is_thorough and control.gpu is not None)
        if not is_needed or is_capturing():
            return
        calls, end = unconfirmed.so_far(), StreamEvent(control.gpu)
        self._await_checks()
        await_transfer(control, end)
        control.raise_if_failed_anywhere()
        unconfirmed.confirm(calls)


@functools.cache
def idle_fence() -> StepFence:
    """That of a job with one rank, which never fails."""
    return StepFence(ControlPlane(0, 1, None, None, lambda cause: None), lambda: None, always_guards_steps=False)
