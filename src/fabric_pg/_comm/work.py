"""The handle of an asynchronous call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, cast

from typing_extensions import Self

from fabric_pg._arguments import Duration, as_seconds
from fabric_pg._comm.counters import Counters, WaitTimer
from fabric_pg._comm.plan import Plan
from fabric_pg._compat import not_compiled
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.unconfirmed import Reach
from fabric_pg._control.waiting import FailOnError, await_transfer
from fabric_pg._process.threads import Outcome
from fabric_pg._transports.nccl import StreamEvent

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
        with WaitTimer(self._control, self._counters, op.key, op.group, op.call, ".wait"):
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

    def __init__(
        self, control: ControlPlane, op: PendingOp, outcome: Outcome[T], take_over: Callable[[], None] = lambda: None
    ) -> None:
        """`take_over` may complete it on the thread that waits, which is sooner than hearing of it from another."""
        super().__init__(control, op)
        self._outcome = outcome
        self._take_over = take_over

    def is_completed(self) -> bool:
        return self._outcome.poll(0) or self._control.has_failed

    def _result(self, host_waits: bool) -> T:
        if not self._outcome.poll(0):
            self._op.hold_thread()
            with FailOnError(self._control, self._op):
                self._take_over()
                await_transfer(self._control, self._outcome)
        return self._outcome.result()


class CudaWork(Work[T]):
    """An NCCL call. As in torch, the stream waits for it, and the host does only when given a timeout."""

    def __init__(
        self,
        control: ControlPlane,
        op: PendingOp,
        plan: Plan[T],
        end: StreamEvent,
        check: Work[None] | None,
        host_waits: bool,
    ) -> None:
        super().__init__(control, op)
        self._end = end
        self._check = check
        self._device = plan.device
        self._is_async = not op.blocking
        self._finished = Outcome(cast(Callable[[], T], plan.finish))
        self._host_waits = host_waits
        op.ends_when(end.has_ended)
        control.unconfirmed.add_async(self, Reach.ANYTHING if plan.request.receives else Reach.NOTHING)

    def is_completed(self) -> bool:
        return self._control.has_failed or self._end.poll(0)

    def _result(self, host_waits: bool) -> T:
        control = self._control
        control.unconfirmed.note_wait(self)
        control.raise_if_failed()
        with FailOnError(control, self._op):
            if host_waits or self._host_waits:
                if self._check is not None:
                    self._check.wait()
                await_transfer(control, self._end)
                control.raise_if_failed_anywhere()
            if self._is_async:
                self._end.order_stream()
        # An aborted NCCL call ends as if it had succeeded.
        control.raise_if_failed()
        if not self._finished.poll(0):
            self._finished.run()
            if self._is_async:
                # A later wait, on another stream, must cover the copies into the outputs too.
                self._end = StreamEvent(self._device)
        return self._finished.result()


class JointWork(Work[T]):
    """Several calls that the program has made as one."""

    def __init__(self, control: ControlPlane, op: PendingOp, parts: Sequence[Work[Any]], result: T) -> None:
        """The parts are the pending calls. `op` only has the name, and the deadline that `wait` is given."""
        super().__init__(control, op)
        self._parts = parts
        self._value = result

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def _result(self, host_waits: bool) -> T:
        for part in self._parts:
            part._op.block()
            part._op.expire_within(self._op.timeout)
        for part in self._parts:
            part._result(host_waits)
        return self._value


class FinishedWork(Work[T]):
    """A call that has ended before its caller has got the handle."""

    def __init__(self, result: T) -> None:
        self._value = result

    def wait(self, timeout: Duration | None = None) -> T:
        if timeout is not None:
            as_seconds("timeout", timeout)
        return self._value

    def is_completed(self) -> bool:
        return True

    def _result(self, host_waits: bool) -> T:
        return self._value
