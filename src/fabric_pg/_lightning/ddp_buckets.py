"""DDP's gradients over shared memory."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from fabric_pg import _compat
from fabric_pg._compat import NativeWork
from fabric_pg._ops import in_place
from fabric_pg._ops.atomicity import all_or_nothing, complete
from fabric_pg._ops.channel import Channel
from fabric_pg._ops.plan import Plan


def can_take(channel: Channel, dtypes: set[torch.dtype], tensors: list[Tensor], options: Any) -> bool:
    """Only what has one of the parameters' `dtypes`.

    A rank in `join()` answers the map of used parameters on Gloo, and torch's built-in hook for halves takes no
    future of ours.
    """
    is_dense = len(tensors) == 1 and tensors[0].is_cpu and tensors[0].layout is torch.strided
    return is_dense and options.reduceOp == ReduceOp.SUM and tensors[0].dtype in dtypes and not channel.is_closed


@all_or_nothing(lambda channel: channel)
def reduce(channel: Channel, tensors: list[Tensor]) -> NativeWork:
    """Beside the backward pass. A failed future would lose the error's type, so we raise before the reducer waits."""
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()

    def prepare() -> Plan[None]:
        plan = in_place.all_reduce(channel, tensors[0].detach(), "sum")
        plan.call.op, plan.call.source = "DDP's all_reduce", channel.job.program.line()

        def finish() -> None:
            plan.finish()
            future.set_result(tensors)

        return Plan(plan.call, plan.request, finish)

    work = channel.start(prepare, _compat.timeout_of(channel.hand_out_process_group()))
    complete()
    if _compat.is_amid_backward():
        _compat.run_after_backward(work.wait)
    else:
        work.wait()
    return _compat.work_behind(future)
