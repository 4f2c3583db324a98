"""DDP's gradients over shared memory."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from fabric_pg import _compat
from fabric_pg._compat import NativeWork
from fabric_pg._control.waiting import await_transfer
from fabric_pg._ops import in_place
from fabric_pg._ops.channel import Channel
from fabric_pg._ops.lane import Lane
from fabric_pg._ops.plan import Plan
from fabric_pg._threads import Outcome


class Buckets:
    """Reduces them in order, beside the backward pass."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lane = Lane()

    def can_take(self, tensors: list[Tensor], options: Any) -> bool:
        """Not the map of used parameters, which has integers: a rank in `join()` answers that on Gloo."""
        is_dense = len(tensors) == 1 and tensors[0].is_cpu and tensors[0].layout is torch.strided
        is_sum = options.reduceOp == ReduceOp.SUM
        return is_dense and is_sum and tensors[0].is_floating_point() and not self._channel.is_closed

    def reduce(self, tensors: list[Tensor]) -> NativeWork:
        """The future never fails, which would lose the error's type. The reducer just never gets to wait for it."""
        channel, source = self._channel, self._channel.job.program.line()
        timeout = _compat.timeout_of(channel.hand_out_process_group())
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()

        def plan() -> Plan[Tensor]:
            plan = in_place.all_reduce(channel, tensors[0].detach(), "sum")
            plan.call.op, plan.call.source = "DDP's all_reduce", source
            return plan

        def run() -> None:
            channel.run(plan, timeout)
            future.set_result(tensors)

        self._lane.queue(turn := Outcome(run))
        if _compat.is_amid_backward():
            _compat.run_after_backward(functools.partial(self._await, turn))
        else:
            self._await(turn)
        return _compat.work_behind(future)

    def _await(self, turn: Outcome[None]) -> None:
        job = self._channel.job
        try:
            await_transfer(job, turn)
            turn.result()
        except BaseException as error:
            job.fail_with(error)
            job.is_reported = True
            raise
