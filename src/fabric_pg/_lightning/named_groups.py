"""The hooks that let Lightning's own reductions and gathers take one of our groups, or its name, as `group`."""

from typing import Any

import torch
from torch import Tensor

from fabric_pg._lightning import guards
from fabric_pg._lightning.hook import Hook
from fabric_pg._ops.reductions import as_reduction


def all_reduce(hook: Hook, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Behind `fabric.all_reduce` and `self.log(sync_dist=True)`."""
    given = _by_name(("group", "reduce_op"), args, kwargs)
    group = hook.plugin._find_group(given.get("group"))
    if group is None or not isinstance(tensor, Tensor):
        return guards.all_reduce(hook, tensor, *args, **kwargs)
    op = as_reduction(given.get("reduce_op", "mean") or "sum")
    if op == "mean" and not (tensor.is_floating_point() or tensor.is_complex()):
        return group.mean(tensor)
    # In place and outside the graph, as in Lightning.
    group.all_reduce(tensor.detach(), op)
    return tensor


def all_gather(hook: Hook, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    given = _by_name(("group", "sync_grads"), args, kwargs)
    group = hook.plugin._find_group(given.get("group"))
    if group is None:
        return guards.all_gather(hook, tensor, *args, **kwargs)
    with torch.set_grad_enabled(torch.is_grad_enabled() and given.get("sync_grads", False)):
        return group.stack(tensor)


def _by_name(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    # Without `zip`, whose `strict` the compiler of torch 2.7 cannot trace.
    return {**{names[index]: value for index, value in enumerate(args[: len(names)])}, **kwargs}
