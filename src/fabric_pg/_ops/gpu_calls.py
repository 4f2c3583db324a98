"""Queues one group's plans on NCCL, and has their descriptions checked on the host."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar, cast

import torch

from fabric_pg._compat import CPU, inference_mode
from fabric_pg._control.ledger import Wait
from fabric_pg._control.waiting import await_transfer, failing_the_job
from fabric_pg._ops.host_calls import HostCalls
from fabric_pg._ops.plan import Plan
from fabric_pg._ops.work import StreamWork, Work
from fabric_pg._settings import Check
from fabric_pg._transports.nccl import NcclTransport
from fabric_pg._transports.protocol import Request

T = TypeVar("T")

# How far the checks may lag behind the calls before the host waits for them.
_CHECK_BACKLOG = 256


class GpuCalls:
    def __init__(self, host: HostCalls, transport: NcclTransport, check: Check) -> None:
        self._host = host
        self._transport = transport
        self._check = check
        self.was_used = False
        self.receipts = 0
        self._queued: deque[Wait] = deque()
        self._unchecked: list[tuple[Wait, Work[None]]] = []

    @property
    def may_be_busy(self) -> bool:
        return any(map(self._host.job.ledger.is_pending, list(self._queued)))

    def start(self, plan: Plan[T], seconds: float, async_op: bool, host_waits: bool) -> Work[T]:
        job, check, self.was_used = self._host.job, None, True
        while self._queued and not job.ledger.is_pending(self._queued[0]):
            self._queued.popleft()
        self.receipts += plan.request.kind == "recv"
        if self._check is not False:
            check = self._check_on_host(plan, seconds)
            self._limit_backlog()
        elif not plan.request.is_message:
            plan.call.number = self._host.next_number()
        wait = self._host.new_wait(plan, seconds, async_op)
        with failing_the_job(job, wait), inference_mode():
            job.ledger.begin(wait)
            job.begin_call()
            job.raise_if_failed()
            self._queued.append(wait)
            if check is not None:
                self._unchecked.append((wait, check))
            launch = self._transport.launch(plan.request, plan.device)
            await_transfer(job, launch)
            transfer = launch.result()
            wait.has_ended = transfer.has_ended
        return StreamWork(job, wait, transfer, check, cast(Callable[[], T], plan.finish), host_waits)

    def await_checks(self) -> None:
        """For the calls whose results the program may be using."""
        for wait, check in list(self._unchecked):
            if wait.blocking:
                check.wait()

    def await_returned_calls(self) -> None:
        """The program has waited for these as far as NCCL lets it. A slow peer has until their own deadline."""
        job = self._host.job
        for wait in [wait for wait in self._queued if wait.blocking]:
            while job.failure is None and job.ledger.is_pending(wait):
                time.sleep(0.001)

    def close(self) -> None:
        """Let go of the native work, which holds the communicator."""
        while self._queued:
            self._queued.pop().has_ended = lambda: True
        self._unchecked.clear()

    def _limit_backlog(self) -> None:
        """A check that fails fails the job, so a finished one has nothing more to tell."""
        self._unchecked = [(wait, check) for wait, check in self._unchecked if not check.is_completed()]
        # A message may be answered any number of calls later.
        backlog = [check for wait, check in self._unchecked if wait.call.number is not None]
        if len(backlog) > _CHECK_BACKLOG:
            backlog[0].wait()
        self._host.job.raise_if_failed()

    def _check_on_host(self, plan: Plan[T], seconds: float) -> Work[None] | None:
        """Send the call's description without its data. This numbers the call. Returns the check, unless it is done."""
        call, request = plan.call, Request("barrier")
        # A peer that gave CPU tensors is on another transport, so that is a mismatch too.
        call.terms = (f"{call.terms[0]} on cuda", *call.terms[1:]) if call.terms else ("on cuda",)
        if plan.request.is_message:
            nothing = torch.empty(0, dtype=torch.uint8, device=CPU)
            gives, takes = (dict.fromkeys(side, nothing) for side in (plan.request.gives, plan.request.takes))
            request = replace(plan.request, gives=gives, takes=takes)
        description: Plan[None] = Plan(call, request, lambda: None)
        if self._check is True:
            self._host.run(description, seconds)
            return None
        return self._host.start(description, seconds)
