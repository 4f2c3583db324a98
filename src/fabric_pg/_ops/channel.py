"""An open group on this rank. It numbers the calls, and runs each plan on the right transport."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fabric_pg._arguments import Duration, as_optional_seconds
from fabric_pg._compat import CPU
from fabric_pg._control.job import Job
from fabric_pg._control.ledger import Wait
from fabric_pg._control.waiting import await_transfer, failing_the_job
from fabric_pg._errors import GroupClosedError, NotAMemberError
from fabric_pg._ops.lane import Lane
from fabric_pg._ops.members import Members
from fabric_pg._ops.plan import Plan, calling_line
from fabric_pg._ops.work import HostWork, StreamWork, Work
from fabric_pg._settings import WORLD, Check
from fabric_pg._threads import Outcome
from fabric_pg._transports.nccl import NcclTransport
from fabric_pg._transports.process_groups import BorrowedGroup, OwnedGroup
from fabric_pg._transports.protocol import Request, Transfer, Transport

T = TypeVar("T")

# How far the checks of NCCL calls may lag behind the calls before the host waits for them.
_CHECK_BACKLOG = 256


class Channel:
    """A non-member's channel has no transports."""

    def __init__(
        self,
        job: Job,
        members: Members,
        key: str,
        timeout: float,
        check: Check,
        transport_name: str,
        host: Transport | None = None,
        process_group: OwnedGroup | BorrowedGroup | None = None,
        nccl: NcclTransport | None = None,
    ) -> None:
        self.job = job
        self.members = members
        self.key = key
        self.transport_name = transport_name
        self.host = host
        self.process_group = process_group
        self.has_nccl = nccl is not None
        self.is_closed = False
        self._nccl = nccl
        self._timeout = timeout
        self._check = check
        self._pid = os.getpid()
        self._numbers = itertools.count(1)
        self._lane = Lane()
        self._on_gpu: deque[Wait] = deque()
        self._checks: deque[Work[None]] = deque()

    def device_for(self, tensors: Sequence[Tensor]) -> torch.device:
        """Where the call's buffers belong. What NCCL does not carry goes through the CPU."""
        device = tensors[0].device
        if self.members.size == 1:
            return device
        if not self.has_nccl:
            return CPU
        if len(devices := {tensor.device for tensor in tensors}) > 1:
            raise ValueError(f"The tensors of this call are on {sorted(map(str, devices))}. Move them to one.")
        return device if device.type == "cuda" else CPU

    def require_member(self) -> None:
        if self.members.index < 0:
            raise NotAMemberError(
                f"Rank {self.job.rank} is not a member of group {self.members.name!r}, whose ranks are "
                f"{list(self.members.ranks)}. Put the call under `if group.is_member:`."
            )

    def hand_out_process_group(self) -> ProcessGroup:
        self.job.raise_if_failed()
        self.require_member()
        assert self.process_group is not None
        return self.process_group.hand_out()

    def run(
        self,
        prepare: Callable[[], Plan[T]],
        timeout: Duration | None,
        async_op: bool,
        is_message: bool = False,
    ) -> Work[T]:
        """Validate a call and start it. A call that is not `async_op` may have ended by the time of return."""
        self.job.raise_if_failed()
        self.require_member()
        if isinstance(self.process_group, BorrowedGroup) and self.members.name != WORLD:
            # An adopted group ends with the process group that it names.
            self.process_group.get()
        if os.getpid() != self._pid:
            raise RuntimeError("A process forked from a rank, such as a DataLoader worker, cannot use its groups.")
        try:
            seconds = as_optional_seconds("timeout", timeout)
            plan = prepare()
        except BaseException:
            # A rank that catches this and goes on must not be paired with its peers' earlier call.
            if not is_message:
                next(self._numbers)
            raise
        plan.call.source = calling_line()
        if self._nccl is not None and plan.device != CPU:
            return self._run_on_gpu(self._nccl, plan, seconds, async_op, is_message)
        return self._run_on_host(plan, seconds or self._timeout, async_op, is_message)

    def has_calls_on_gpu(self) -> bool:
        return bool(self._on_gpu)

    def close_host(self, seconds: float) -> None:
        self._lane.join(seconds)
        for wait in self._on_gpu:
            wait.has_ended = lambda: True
        self._on_gpu.clear()
        self._checks.clear()
        if self.host is not None:
            self.host.close()

    def _run_on_host(self, plan: Plan[T], seconds: float, async_op: bool, is_message: bool) -> Work[T]:
        request, ranks = plan.request, self.members.ranks
        peers = tuple(ranks[member] for member in request.gives or request.takes) if is_message else ranks
        wait = Wait(self.members.name, self.key, plan.call, peers, seconds, blocking=not async_op)
        # A message must not hold up the calls behind it, so it has a lane of its own.
        lane = Lane() if is_message else self._lane
        posted: list[Transfer] = []
        turn = Outcome(lambda: self._complete(plan, wait, posted))
        with lane.lock:
            if self.is_closed:
                raise GroupClosedError(f"Group {self.members.name!r} was destroyed.")
            plan.call.number = None if is_message else next(self._numbers)
            self.job.ledger.begin(wait)
            if is_message:
                with failing_the_job(self.job, wait):
                    posted.append(self._start(plan, wait))
            runs_here = lane.enter(turn, may_run_here=not async_op or self.members.size == 1)
        if runs_here:
            lane.run_here(turn)
        return HostWork(self.job, wait, turn)

    def _complete(self, plan: Plan[T], wait: Wait, posted: list[Transfer]) -> T:
        try:
            while True:
                self.job.raise_if_failed()
                with failing_the_job(self.job, wait, self.members.ranks), torch.inference_mode():
                    if plan.after is not None:
                        await_transfer(self.job, plan.after)
                    await_transfer(self.job, posted.pop() if posted else self._start(plan, wait))
                result = plan.finish()
                if not isinstance(result, Plan):
                    return result
                plan = result
        finally:
            self.job.ledger.end(wait)

    def _start(self, plan: Plan[T], wait: Wait) -> Transfer:
        assert self.host is not None
        is_checked = self._check is not False or plan.call.number is None
        return self.host.start(plan.request, plan.call if is_checked else None, wait.timeout)

    def _run_on_gpu(
        self, nccl: NcclTransport, plan: Plan[T], seconds: float | None, async_op: bool, is_message: bool
    ) -> Work[T]:
        job, limit = self.job, seconds or self._timeout
        while self._on_gpu and not job.ledger.is_pending(self._on_gpu[0]):
            self._on_gpu.popleft()
        if self._check is not False:
            self._check_on_host(plan, limit, is_message)
        elif not is_message:
            plan.call.number = next(self._numbers)
        request, ranks = plan.request, self.members.ranks
        peers = tuple(ranks[member] for member in request.gives or request.takes) if is_message else ranks
        wait = Wait(self.members.name, self.key, plan.call, peers, limit, blocking=not async_op)
        job.ledger.begin(wait)
        self._on_gpu.append(wait)
        with failing_the_job(job, wait), torch.inference_mode():
            launch = nccl.launch(request, plan.device)
            await_transfer(job, launch)
            transfer = launch.result()
        # The tensors stay referenced until the GPU is done with them.
        wait.has_ended = lambda: request is not None and transfer.poll(0)
        return StreamWork(job, wait, transfer, cast(Callable[[], T], plan.finish), timed=seconds is not None)

    def _check_on_host(self, plan: Plan[T], seconds: float, is_message: bool) -> None:
        """Send the description of an NCCL call over Gloo, without its data. This numbers the call."""
        # A peer that gave CPU tensors is on another transport, so that is a mismatch too.
        plan.call.terms = (f"{plan.call.terms[0]} on cuda", *plan.call.terms[1:]) if plan.call.terms else ("cuda",)
        request = Request("barrier")
        if is_message:
            nothing = torch.empty(0, dtype=torch.uint8, device=CPU)
            gives, takes = (dict.fromkeys(side, nothing) for side in (plan.request.gives, plan.request.takes))
            request = replace(plan.request, gives=gives, takes=takes)
        check: Plan[None] = Plan(plan.call, request, lambda: None)
        self._checks.append(self._run_on_host(check, seconds, self._check is not True, is_message))
        backlog = 0 if self._check is True else _CHECK_BACKLOG
        while self._checks and (len(self._checks) > backlog or self._checks[0].is_completed()):
            self._checks.popleft().wait()
