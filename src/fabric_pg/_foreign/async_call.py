"""An asynchronous foreign call on the CPU, behind the `Work` that torch's caller gets."""

import copy
import functools
import threading
from collections.abc import Callable
from datetime import timedelta

import torch
from torch import Tensor

from fabric_pg._c10d.backends import NativeWork
from fabric_pg._c10d.work import Future, work_of
from fabric_pg._comm.call_queue import CallQueue
from fabric_pg._compat import is_amid_backward, run_after_backward, storage_id
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.waiting import FailOnError, await_transfer
from fabric_pg._process.clock import Deadline
from fabric_pg._process.threads import Outcome, Task
from fabric_pg._transports.protocol import Transfer


class AsyncCall:
    """Runs on its lane's queue. Its futures always end, in the worst case with the job's failure."""

    def __init__(
        self,
        control: ControlPlane,
        op: PendingOp,
        results: list[Tensor],
        complete: Callable[[], Exception | None],
        unfinished: dict["AsyncCall", None],
        hooked: dict["AsyncCall", None],
    ) -> None:
        """`complete` returns the error if Gloo refuses the call. This stays in `unfinished` until that is raised.

        It is in `hooked` from when a communication hook takes its future until the callbacks have run.
        """
        self._control = control
        self._op = op
        self._results = results
        self._outcome = Outcome(complete)
        self._unfinished, self._hooked = unfinished, hooked
        self._lock = threading.Lock()
        self._gates: list[Future] = []
        self._callbacks: list[Task[None]] = []
        # Unlike the outcome, it ends only once the futures have been told.
        self._turn = Outcome(lambda: None)

    def start(self, queue: CallQueue) -> NativeWork:
        gate: Future = torch.futures.Future()
        work = work_of(self._behind(gate))
        self._unfinished[self] = None
        self._turn = Outcome(functools.partial(self._run, gate))
        queue.queue(self._turn)
        return work

    def writes_to(self, tensor: Tensor) -> bool:
        dense = (result for result in self._results if result.layout is torch.strided)
        return tensor.layout is torch.strided and storage_id(tensor) in map(storage_id, dense)

    def finish(self, seconds: float = 0) -> None:
        """Wait for the call, and raise what it has raised."""
        with self._control.failure.delivering():
            await_foreign(self._control, self._op, self._outcome, seconds)
            self._unfinished.pop(self, None)
            self._result()

    def finish_with_callbacks(self, seconds: float = 0) -> None:
        self._hooked.pop(self, None)
        self.finish(seconds)
        await_transfer(self._control, self._turn)
        for task in self._callbacks:
            if not task.is_current:
                await_transfer(self._control, task)

    def wait(self, work: NativeWork, timeout: timedelta) -> bool:
        self.finish_with_callbacks(timeout.total_seconds())
        return True

    def get_future(self, work: NativeWork) -> Future:
        self._op.hold_callback()
        if is_amid_backward():
            # For a communication hook. DDP would raise a plain `RuntimeError`.
            run_after_backward(self.finish_with_callbacks)
            self._hooked[self] = None
        gate: Future = torch.futures.Future()
        future = self._behind(gate)
        with self._lock:
            if not self._outcome.poll(0):
                self._gates.append(gate)
                return future
        gate.set_result(None)
        return future

    def _behind(self, gate: Future) -> Future:
        """`set_exception` would only store a value, which crashes DDP. A callback that raises sets a real error."""
        return gate.then(lambda _: self._result())

    def _result(self) -> list[Tensor]:
        if (error := self._outcome.error or self._outcome.result()) is not None:
            # A traceback holds the caller's variables, the work among them. This lives until the work is freed.
            raise copy.copy(error).with_traceback(error.__traceback__) from error.__cause__
        return self._results

    def _run(self, gate: Future) -> None:
        self._outcome.run()
        if self._outcome.error is not None or self._outcome.result() is None:
            self._unfinished.pop(self, None)
        gate.set_result(None)
        with self._lock:
            gates, self._gates = self._gates, []
        for other in gates:
            # The program's callbacks may make calls and wait for them, which they could not on the queue's thread.
            self._callbacks.append(Task("callback", functools.partial(other.set_result, None)))


def await_foreign(control: ControlPlane, op: PendingOp, transfer: Transfer, seconds: float) -> None:
    """As in torch, a wait that runs out of its own `seconds` leaves the call as it is. Zero means no limit."""
    start = control.journal.begin_wait()
    try:
        if transfer.poll(0):
            return
        if seconds and not Deadline(seconds).poll_until(lambda: transfer.poll(0) or control.has_failed):
            raise RuntimeError("Operation timed out!")
        op.hold_thread()
        with FailOnError(control, op):
            await_transfer(control, transfer)
    finally:
        control.journal.end_wait(start, op.key, op.group, op.call)
