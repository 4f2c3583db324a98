"""The handle of an asynchronous call."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

from fabric_pg._arguments import Duration, as_seconds
from fabric_pg._compat import not_compiled
from fabric_pg._control.job import Job
from fabric_pg._control.ledger import Wait
from fabric_pg._control.waiting import await_transfer, failing_the_job
from fabric_pg._ops.tally import Tally, Waiting
from fabric_pg._threads import Outcome
from fabric_pg._transports.nccl import StreamTransfer
from fabric_pg._transports.protocol import Call

T = TypeVar("T")


class Work(ABC, Generic[T]):
    """A call made with ``async_op=True``. Leave its tensors alone until `wait` has returned."""

    def __init__(self, job: Job, wait: Wait) -> None:
        self._job = job
        self._wait = wait
        # Set if the waiting is apart from the call, and so has yet to be counted.
        self._tally: Tally | None = None

    @not_compiled
    def wait(self, timeout: Duration | None = None) -> T:
        """Return what the blocking call would have returned, or raise. Local, and may be called again.

        Args:
            timeout: Brings the call's deadline forward to this long from now. Missing it fails the job.
        """
        wait = self._wait
        if timeout is not None:
            wait.timeout = min(wait.timeout, wait.waited + as_seconds("timeout", timeout))
        wait.blocking = True
        if self._tally is None:
            return self._result(host_waits=timeout is not None)
        with Waiting(self._job, self._tally, wait.group, wait.call.op, ".wait"):
            return self._result(host_waits=timeout is not None)

    @abstractmethod
    def is_completed(self) -> bool:
        """Whether the call has ended, well or badly, so that `wait` would not block."""

    @abstractmethod
    def _result(self, host_waits: bool) -> T: ...


class HostWork(Work[T]):
    """A call that some thread of this process sees through."""

    def __init__(self, job: Job, wait: Wait, outcome: Outcome[T]) -> None:
        super().__init__(job, wait)
        self._outcome = outcome

    def is_completed(self) -> bool:
        return self._outcome.poll(0) or self._job.failure is not None

    def _result(self, host_waits: bool) -> T:
        if not self._outcome.poll(0):
            with failing_the_job(self._job, self._wait):
                await_transfer(self._job, self._outcome)
        return self._outcome.result()


class StreamWork(Work[T]):
    """An NCCL call. As in torch, the stream waits for it, and the host does only when given a timeout."""

    def __init__(
        self,
        job: Job,
        wait: Wait,
        transfer: StreamTransfer,
        check: Work[None] | None,
        finish: Callable[[], T],
        host_waits: bool,
    ) -> None:
        super().__init__(job, wait)
        self._transfer = transfer
        self._check = check
        self._finished = Outcome(finish)
        self._host_waits = host_waits

    def is_completed(self) -> bool:
        return self._job.failure is not None or self._transfer.poll(0)

    def _result(self, host_waits: bool) -> T:
        self._job.raise_if_failed()
        with failing_the_job(self._job, self._wait):
            if host_waits or self._host_waits:
                if self._check is not None:
                    self._check.wait()
                await_transfer(self._job, self._transfer)
                self._job.confirm()
            self._transfer.order_stream()
        # An aborted NCCL call ends as if it had succeeded.
        self._job.raise_if_failed()
        if not self._finished.poll(0):
            self._finished.run()
        return self._finished.result()


def finished(job: Job) -> Work[None]:
    """The handle of a call that had nothing to do."""
    outcome = Outcome(lambda: None)
    outcome.run()
    return HostWork(job, Wait("", "", Call(""), (), 0), outcome)
