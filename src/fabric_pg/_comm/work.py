"""The handle of an asynchronous call."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

from typing_extensions import Self

from fabric_pg._arguments import Duration, as_seconds
from fabric_pg._comm.counters import Counters, WaitTimer
from fabric_pg._compat import not_compiled
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.waiting import FailOnError, await_transfer
from fabric_pg._process.threads import Outcome
from fabric_pg._transports.nccl import StreamTransfer
from fabric_pg._transports.protocol import Call

T = TypeVar("T")


class Work(ABC, Generic[T]):
    """A call made with ``async_op=True``. Leave its tensors alone until `wait` has returned."""

    def __init__(self, control: ControlPlane, op: PendingOp) -> None:
        self._control = control
        self._op = op
        # Set if the waiting is apart from the call, and so has yet to be counted.
        self._counters: Counters | None = None

    @not_compiled
    def wait(self, timeout: Duration | None = None) -> T:
        """Return what the blocking call would have returned, or raise. Local, and may be called again.

        Args:
            timeout: Brings the call's deadline forward to this long from now. Missing it fails the job.
        """
        op = self._op
        if timeout is not None:
            op.expire_within(as_seconds("timeout", timeout))
        op.block()
        if self._counters is None:
            return self._result(host_waits=timeout is not None)
        with WaitTimer(self._control, self._counters, op.group, op.call.op, ".wait"):
            return self._result(host_waits=timeout is not None)

    @abstractmethod
    def is_completed(self) -> bool:
        """Whether the call has ended, well or badly, so that `wait` would not block."""

    def _counted_in(self, counters: Counters) -> Self:
        self._counters = counters
        return self

    @abstractmethod
    def _result(self, host_waits: bool) -> T: ...


class CpuWork(Work[T]):
    """A call that some thread of this process completes."""

    def __init__(self, control: ControlPlane, op: PendingOp, outcome: Outcome[T]) -> None:
        super().__init__(control, op)
        self._outcome = outcome

    def is_completed(self) -> bool:
        return self._outcome.poll(0) or self._control.has_failed

    def _result(self, host_waits: bool) -> T:
        if not self._outcome.poll(0):
            self._op.hold_thread()
            with FailOnError(self._control, self._op):
                await_transfer(self._control, self._outcome)
        return self._outcome.result()


class CudaWork(Work[T]):
    """An NCCL call. As in torch, the stream waits for it, and the host does only when given a timeout."""

    def __init__(
        self,
        control: ControlPlane,
        op: PendingOp,
        transfer: StreamTransfer,
        check: Work[None] | None,
        finish: Callable[[], T],
        host_waits: bool,
    ) -> None:
        super().__init__(control, op)
        self._transfer = transfer
        self._check = check
        self._finished = Outcome(finish)
        self._host_waits = host_waits

    def is_completed(self) -> bool:
        return self._control.has_failed or self._transfer.poll(0)

    def _result(self, host_waits: bool) -> T:
        self._control.raise_if_failed()
        with FailOnError(self._control, self._op):
            if host_waits or self._host_waits:
                if self._check is not None:
                    self._check.wait()
                await_transfer(self._control, self._transfer)
                self._control.raise_if_failed_anywhere()
            self._transfer.order_stream()
        # An aborted NCCL call ends as if it had succeeded.
        self._control.raise_if_failed()
        if not self._finished.poll(0):
            self._finished.run()
        return self._finished.result()


def finished_work(control: ControlPlane) -> Work[None]:
    """The handle of a call that had nothing to do."""
    outcome = Outcome(lambda: None)
    outcome.run()
    return CpuWork(control, PendingOp("", "", Call(""), (), 0), outcome)
