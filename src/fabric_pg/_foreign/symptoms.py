"""Turns torch's own errors, which name nobody, into the job's failure."""

import re
from collections.abc import Callable
from typing import NoReturn, TypeVar

import torch.distributed as dist

from fabric_pg._c10d.backends import is_broken_connection
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.roll_call import full_roll_call
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.waiting import explain_broken_connection
from fabric_pg._diagnosis import stalls
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._errors import CollectiveError
from fabric_pg._process.logs import logging_errors
from fabric_pg._text import clip, text_of

T = TypeVar("T")

_TIMEOUT = re.compile(r"Timed out waiting|^TIMEOUT$|NCCL operation timed out")


class Symptoms:
    """For NCCL's calls, those that bypass the door, and errors that have passed through a future's callback."""

    def __init__(self, control: ControlPlane, latest_calls: Callable[[], list[PendingOp]]) -> None:
        self._control = control
        self._latest_calls = latest_calls

    def is_symptom(self, error: BaseException) -> bool:
        """Whether `error` is only how torch says that a call lost a peer."""
        cause = self._control.failure.cause
        if isinstance(error, CollectiveError) or not isinstance(error, RuntimeError) or self._control.size == 1:
            return False
        text = text_of(error)
        is_torchs = isinstance(error, dist.DistError) or text.startswith("NCCL ")
        if cause is not None and (is_torchs or cause.message.partition("\n")[0] in text):
            return True
        return is_broken_connection(text)

    def failure_behind(self, error: BaseException, op: str) -> CollectiveError | None:
        """If `error` is a symptom, this fails the job."""
        if not self.is_symptom(error) or (self._control.failure.is_closed and not self._control.has_failed):
            return None
        try:
            self.explain(op, text_of(error))
        except CollectiveError as failure:
            return failure

    def guard(self, op: str, call: Callable[[], T]) -> T:
        """Raise the job's failure, in place of torch's error or of a wrong result."""
        control = self._control
        try:
            control.raise_if_failed()
            result = call()
            # An aborted NCCL call ends as if it had succeeded.
            control.raise_if_failed()
        except RuntimeError as error:
            failure = self.failure_behind(error, op) if control.is_own_process else None
            control.failure.mark_delivered()
            if failure is not None:
                raise failure from error
            raise
        return result

    def explain(self, op: str, detail: str, own_fault: Cause | None = None) -> NoReturn:
        """Find out why one of torch's calls has ended with the error `detail`, and raise the job's failure."""
        control = self._control
        control.raise_if_failed()
        if not _TIMEOUT.search(detail):
            explain_broken_connection(
                control, PendingOp.on_world("", op, control.size, 0, number=None), detail, own_fault
            )
        reports = full_roll_call(control)
        with logging_errors("explain a timeout"):
            pending = [call for call in control.tracker.tracked() if call.is_foreign and call.timeout < float("inf")]
            for call in (*pending, *self._latest_calls()):
                if (cause := stalls.for_timeout(control.rank, call.record(), call.timeout, reports)).ranks:
                    control.fail(cause)
                    break
        facts = {"rank": control.rank, "detail": clip(detail.splitlines()[0])}
        control.fail_and_raise(Cause(Reason.TORCH_TIMEOUT, facts=facts, op=op))
