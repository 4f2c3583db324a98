"""Lets a failure end the program's wait while torch connects an NCCL communicator."""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from fabric_pg._c10d.cuda import as_on_this_thread
from fabric_pg._comm.connecting import FirstCalls
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.waiting import run_interruptibly, tracking
from fabric_pg._foreign.traffic import Traffic

T = TypeVar("T")


class NcclConnector:
    """One generation's `Connector`."""

    def __init__(self, control: ControlPlane, traffic: Traffic, launch_timeout: float) -> None:
        self._control = control
        self._traffic = traffic
        self._launch_timeout = launch_timeout
        self._first_batches = FirstCalls(control)

    def meet(self, group: ProcessGroup) -> None:
        with self._control.failure.delivering():
            self._traffic.meet(group, "new_group")

    def connect(self, step: Callable[[], T], device: torch.device | None) -> T:
        control = self._control
        if self._is_over:
            return step()
        # Of other groups we do not know the members.
        op = PendingOp.on_world("default-nccl", "NCCL's connection", control.size, self._launch_timeout)
        run = functools.partial(run_interruptibly, control, "connect", as_on_this_thread(step, device))
        with contextlib.nullcontext() if dist.is_initialized() else tracking(control, op):
            return self._traffic.symptoms.guard(op.call.op, run)

    def send_batch(self, step: Callable[[], T], group: ProcessGroup, device: torch.device) -> T:
        if self._is_over:
            return step()
        with self._control.failure.delivering():
            return self._first_batches.run(group.group_name, step, group, device)

    @property
    def _is_over(self) -> bool:
        """A program that knows of the failure may go on with groups of its own."""
        return self._control.failure.is_delivered or not self._control.is_own_process
