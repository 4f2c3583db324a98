"""Queues one group's plans on NCCL, and has their descriptions checked on the host."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, TypeVar, cast

import torch

from fabric_pg._comm.cpu import CpuExecutor
from fabric_pg._comm.plan import Plan
from fabric_pg._comm.work import CudaWork, Work
from fabric_pg._compat import CPU, inference_mode
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.waiting import FailOnError, await_transfer
from fabric_pg._process import clock
from fabric_pg._transports.nccl import NcclTransport
from fabric_pg._transports.protocol import Request

T = TypeVar("T")

CheckMode = bool | Literal["auto"]

# How far the checks may lag behind the calls before the host waits for them.
_CHECK_BACKLOG = 256


class CudaExecutor:
    """Queues one group's NCCL calls, and runs their checks on the CPU beside them."""

    def __init__(self, cpu: CpuExecutor, transport: NcclTransport, check: CheckMode) -> None:
        self._cpu = cpu
        self.transport = transport
        self._check = check
        self.was_used = False
        self.receives = 0
        self._queued: deque[PendingOp] = deque()
        self._unchecked: list[tuple[PendingOp, Work[None]]] = []

    @property
    def may_be_busy(self) -> bool:
        return any(map(self._cpu.control.tracker.is_pending, list(self._queued)))

    def start(self, plan: Plan[T], seconds: float, async_op: bool, host_waits: bool) -> Work[T]:
        control, check, self.was_used = self._cpu.control, None, True
        while self._queued and not control.tracker.is_pending(self._queued[0]):
            self._queued.popleft()
        self.receives += plan.request.kind == "recv"
        if self._check is not False:
            check = self._check_on_cpu(plan, seconds)
            self._limit_backlog()
        elif not plan.request.is_p2p:
            plan.call.number = self._cpu.next_number()
        op = self._cpu.new_op(plan, seconds, async_op)
        with FailOnError(control, op), inference_mode():
            control.begin(op)
            control.raise_if_failed()
            self._queued.append(op)
            if check is not None:
                self._unchecked.append((op, check))
            launch = self.transport.launch(plan.request, plan.device)
            await_transfer(control, launch)
            transfer = launch.result()
            op.ends_when(transfer.has_ended)
        return CudaWork(control, op, transfer, check, cast(Callable[[], T], plan.finish), host_waits)

    def await_checks(self) -> None:
        """For the calls whose results the program may be using."""
        for op, check in list(self._unchecked):
            if op.blocking:
                check.wait()

    def await_returned_calls(self) -> None:
        """The program has waited for these as far as NCCL lets it. A slow peer has until their own deadline."""
        control = self._cpu.control
        for op in [op for op in self._queued if op.blocking]:
            while not control.has_failed and control.tracker.is_pending(op):
                clock.sleep(0.001)

    def close(self) -> None:
        """Let go of the native work, which holds the communicator."""
        while self._queued:
            self._queued.pop().ends_when(lambda: True)
        self._unchecked.clear()

    def _limit_backlog(self) -> None:
        """A check that fails fails the job, so a finished one has nothing more to tell."""
        self._unchecked = [(op, check) for op, check in self._unchecked if not check.is_completed()]
        # A point-to-point call may be answered any number of calls later.
        backlog = [check for op, check in self._unchecked if op.call.number is not None]
        if len(backlog) > _CHECK_BACKLOG:
            backlog[0].wait()
        self._cpu.control.raise_if_failed()

    def _check_on_cpu(self, plan: Plan[T], seconds: float) -> Work[None] | None:
        """Send the call's description without its data. This numbers the call. Returns the check, unless it is done."""
        call, request = plan.call, Request("barrier")
        # A peer that gave CPU tensors is on another transport, so that is a mismatch too.
        call.terms = (f"{call.terms[0]} on cuda", *call.terms[1:]) if call.terms else ("on cuda",)
        if plan.request.is_p2p:
            nothing = torch.empty(0, dtype=torch.uint8, device=CPU)
            sends, receives = (dict.fromkeys(side, nothing) for side in (plan.request.sends, plan.request.receives))
            request = replace(plan.request, sends=sends, receives=receives)
        description: Plan[None] = Plan(call, request, lambda: None)
        if self._check is True:
            self._cpu.run(description, seconds)
            return None
        return self._cpu.start(description, seconds)
