"""What Lightning's own `DDPStrategy` does on the CPU in its three commonest calls, in a fraction of the time.

Each takes the strategy's method, for the arguments that it does not cover.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from fabric_pg._foreign.direct import DirectCalls
from fabric_pg._lightning.hook import PACKAGES

_STOCK_MODULES = frozenset(f"{package}.strategies.ddp" for package in PACKAGES)
_REDUCTIONS = {"mean": "sum", "avg": "sum", "sum": "sum", "min": "min", "max": "max"}


def is_stock(method: Any) -> bool:
    return getattr(method, "__module__", None) in _STOCK_MODULES


def barrier(direct: DirectCalls, method: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    direct.barrier()


def broadcast(direct: DirectCalls, method: Callable[..., Any], /, obj: Any, src: int = 0) -> Any:
    return direct.broadcast_object(obj, src) if type(src) is int and 0 <= src < direct.size else method(obj, src)


def all_reduce(
    direct: DirectCalls, method: Callable[..., Any], /, tensor: Any, group: Any = None, reduce_op: Any = "mean"
) -> Any:
    is_plain = type(tensor) is Tensor and tensor.is_floating_point() and not (tensor.requires_grad or tensor.is_neg())
    is_known = type(reduce_op) is str and reduce_op in _REDUCTIONS and (group is None or group is dist.group.WORLD)
    if not (is_plain and is_known and direct.takes(tensor)):
        return method(tensor, group, reduce_op)
    # A rank that goes through Lightning makes this call too.
    direct.barrier()
    direct.all_reduce(tensor, _REDUCTIONS[reduce_op])
    return tensor.div_(direct.size) if reduce_op in ("mean", "avg") else tensor
