"""Queues one group's plans on NCCL, and has their descriptions checked on the host."""

import functools
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from fabric_pg._c10d.nccl import batches_with_single_messages, bind_to_device
from fabric_pg._comm.connecting import FirstCalls
from fabric_pg._comm.cpu import CpuExecutor
from fabric_pg._comm.plan import Plan
from fabric_pg._comm.work import CudaWork, Work
from fabric_pg._compat import CPU, inference_mode
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.waiting import FailOnError
from fabric_pg._process import clock
from fabric_pg._transports.nccl import NcclTransport, StreamEvent, peers_of
from fabric_pg._transports.protocol import Request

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
        self._first_calls = FirstCalls(cpu.control)
        self._queued: deque[PendingOp] = deque()
        self._unchecked: list[tuple[PendingOp, Work[None]]] = []

    @property
    def may_be_busy(self) -> bool:
        return any(map(self._cpu.control.tracker.is_pending, list(self._queued)))

    def start(self, plans: Sequence[Plan[Any]], seconds: float, async_op: bool, host_waits: bool) -> list[Work[Any]]:
        """One call, or messages that belong together. Where they cannot be one batch, they run in this order."""
        control, self.was_used = self._cpu.control, True
        while self._queued and not control.tracker.is_pending(self._queued[0]):
            self._queued.popleft()
        checks = [self._start_check(plan, seconds) for plan in plans]
        for check in filter(None, checks) if self._check is True else ():
            check.wait()
        self._limit_backlog()
        ops = [self._begin(plan, check, seconds, async_op) for plan, check in zip(plans, checks, strict=True)]
        with FailOnError(control, ops[0]), inference_mode():
            try:
                ends = self._launch([plan.request for plan in plans], plans[0].device, async_op)
            finally:
                # An abort makes a call that is being queued raise NCCL's own error.
                control.raise_if_failed()
        return [CudaWork(control, *parts, host_waits) for parts in zip(ops, plans, ends, checks, strict=True)]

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
        while self._queued:
            self._queued.pop().ends_when(lambda: True)
        self._unchecked.clear()

    def _begin(self, plan: Plan[Any], check: Work[None] | None, seconds: float, async_op: bool) -> PendingOp:
        control, op = self._cpu.control, self._cpu.new_op(plan, seconds, async_op)
        with FailOnError(control, op):
            control.begin(op)
            control.raise_if_failed()
        self._queued.append(op)
        if check is not None:
            self._unchecked.append((op, check))
        return op

    def _launch(self, requests: list[Request], device: torch.device, async_op: bool) -> list[StreamEvent]:
        transport, group = self.transport, self.transport.process_group()
        if len(requests) > 1 and not batches_with_single_messages(group):
            return [end for request in requests for end in self._launch([request], device, async_op)]
        if not self._first_calls.connected:
            bind_to_device(group, device)
        launch = functools.partial(transport.launch_aside if async_op else transport.launch, requests, device)
        route = (requests[0].kind, requests[0].root, peers_of(requests))
        return [self._first_calls.run(route, launch, group, device)] * len(requests)

    def _limit_backlog(self) -> None:
        """A check that fails fails the job, so a finished one has nothing more to tell."""
        self._unchecked = [(op, check) for op, check in self._unchecked if not check.is_completed()]
        # A point-to-point call may be answered any number of calls later.
        backlog = [check for op, check in self._unchecked if op.call.number is not None]
        if len(backlog) > _CHECK_BACKLOG:
            backlog[0].wait()

    def _start_check(self, plan: Plan[Any], seconds: float) -> Work[None] | None:
        """Number the call, and send its description without its data. Returns the check, unless there is none left."""
        call, request = plan.call, Request("barrier")
        if self._check is False:
            call.number = None if plan.request.is_p2p else self._cpu.next_number()
            return None
        # A peer that gave CPU tensors is on another transport, so that is a mismatch too.
        call.terms = (f"{call.terms[0]} on cuda", *call.terms[1:]) if call.terms else ("on cuda",)
        if plan.request.is_p2p:
            nothing = torch.empty(0, dtype=torch.uint8, device=CPU)
            sends, receives = (dict.fromkeys(side, nothing) for side in (plan.request.sends, plan.request.receives))
            request = replace(plan.request, sends=sends, receives=receives)
        description: Plan[None] = Plan(call, request, lambda: None)
        if self._check is True and not request.is_p2p:
            self._cpu.run(description, seconds)
            return None
        return self._cpu.start(description, seconds)
