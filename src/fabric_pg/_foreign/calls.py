"""Foreign calls in one generation: where they stand, and what their errors mean."""

import re
from collections.abc import Callable
from typing import NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from fabric_pg._c10d.backends import Backend, backends_of, is_nccl
from fabric_pg._compat import is_observed
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.roll_call import full_roll_call
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.waiting import await_transfer, explain_broken_connection
from fabric_pg._diagnosis import stalls
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._diagnosis.records import RankReport
from fabric_pg._errors import CollectiveError
from fabric_pg._foreign.recorder import FlightRecorder, RecordedCall
from fabric_pg._foreign.stack import ProgramThread
from fabric_pg._process.logs import logging_errors
from fabric_pg._process.signals import SIGNAL_COUNTER
from fabric_pg._process.threads import Task
from fabric_pg._text import clip, text_of

T = TypeVar("T")

# Gloo raises plain `RuntimeError`s.
_BROKEN_CONNECTION = re.compile(r"gloo/transport/|Application timeout caused pair closure|NCCL.*abort", re.I)
_TIMEOUT = re.compile(r"Timed out waiting|^TIMEOUT$")


class ForeignCalls:
    """All that the rest of the package asks about the calls that do not go through a collective."""

    def __init__(self, control: ControlPlane, process_groups: Callable[[], list[ProcessGroup]]) -> None:
        """`process_groups` gives those that the job answers for."""
        self.control = control
        self.program = ProgramThread()
        self._process_groups = process_groups
        self._recorder = FlightRecorder(process_groups)
        # Whether one of torch's calls has failed under the program. The recorder lists that as finished.
        self._is_cut_off = False

    def nccl_backends(self) -> list[Backend]:
        return [backend for group in self._process_groups() for backend in backends_of(group) if is_nccl(backend)]

    def read(self) -> list[RecordedCall]:
        """For each group, its first unfinished call, or else its last. Unfinished ones come first, oldest first."""
        return self._recorder.read(self.program.line, lambda: self._is_cut_off or self.program.may_be_in_collective())

    def is_blocking(self) -> bool:
        """Whether the program, if it stands still, does so for one of these calls."""
        return any(not call.is_finished and call.record["blocking"] for call in self.read())

    def add_to(self, report: RankReport) -> None:
        report["line"] = self.program.line()
        for call in self.read():
            report["entered"][call.record["key"]] = call.entered
            report["history"][call.record["key"]] = call.history
            if not call.is_finished or self._is_cut_off:
                report["pending"].append(call.record)

    def guard(self, name: str, call: Callable[[], T]) -> T:
        """Make a foreign call raise the job's failure, in place of torch's error or of a wrong result."""
        control = self.control
        control.fail_if_deferred()
        try:
            control.raise_if_failed()
            SIGNAL_COUNTER.reclaim()
            result = call()
            # An aborted NCCL call ends as if it had succeeded.
            control.raise_if_failed()
        except RuntimeError as error:
            is_open = control.is_own_process and not control.failure.is_closed
            failure = self._failure_behind(error, name) if is_open else None
            control.failure.mark_delivered()
            if failure is not None:
                raise failure from error
            raise
        return result

    def run_on_thread(self, call: Callable[[], T]) -> T:
        """For a large Gloo call. Closing the sockets does not end a transfer that is half received."""
        # Profilers and dispatch modes see only their own thread.
        if self.control.size == 1 or is_observed():
            return call()
        is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

        def call_in_same_mode() -> T:
            with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad):
                return call()

        task = Task("foreign-call", call_in_same_mode, may_run_inline=True)
        try:
            with self.program.awaiting_work():
                await_transfer(self.control, task)
        except BaseException as error:
            self.control.fail_with(error)
            raise
        return task.result()

    def is_symptom(self, error: BaseException) -> bool:
        """Whether `error` is only how torch says that a call lost a peer."""
        if isinstance(error, CollectiveError) or not isinstance(error, RuntimeError) or self.control.size == 1:
            return False
        is_after_failure = self.control.has_failed and isinstance(error, dist.DistError)
        return is_after_failure or bool(_BROKEN_CONNECTION.search(text_of(error)))

    def fail_because_of(self, error: BaseException) -> CollectiveError | None:
        """Fail the job for an exception of the program's. Returns the error to raise instead if it is a symptom."""
        failure = self._failure_behind(error, "a torch.distributed call")
        self.control.fail_with(error)
        return failure

    def explain(self, op: str, detail: str) -> NoReturn:
        """Find out why one of torch's calls has ended with the error `detail`, and raise the job's failure."""
        control, self._is_cut_off = self.control, True
        control.raise_if_failed()
        if not _TIMEOUT.search(detail):
            explain_broken_connection(control, PendingOp.on_world("", op, control.size, 0, number=None), detail)
        reports = full_roll_call(control)
        with logging_errors("explain a timeout"):
            for call in self.read():
                if (cause := stalls.for_timeout(control.rank, call.record, call.timeout, reports)).ranks:
                    control.fail(cause)
                    break
        facts = {"rank": control.rank, "detail": clip(detail.splitlines()[0])}
        control.fail_and_raise(Cause(Reason.TORCH_TIMEOUT, facts=facts, op=op))

    def _failure_behind(self, error: BaseException, op: str) -> CollectiveError | None:
        if not self.is_symptom(error):
            return None
        try:
            self.explain(op, text_of(error))
        except CollectiveError as failure:
            return failure
