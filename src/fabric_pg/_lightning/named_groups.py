"""Lightning's own reductions and gathers, given one of our groups or its name as `group`."""

from typing import Any

import torch
from torch import Tensor

from fabric_pg._lightning.guards import DataGuard
from fabric_pg._operations import Operations
from fabric_pg._ops.reductions import as_reduction


def _by_name(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    # Without `zip`, whose `strict` the compiler of torch 2.7 cannot trace.
    return {**{names[index]: value for index, value in enumerate(args[: len(names)])}, **kwargs}


class _OnNamedGroup(DataGuard):
    def _find(self, group: Any) -> Operations | None:
        if isinstance(group, str):
            return self._collective[group]
        return group if isinstance(group, Operations) else None


class ReduceGuard(_OnNamedGroup):
    """Behind `fabric.all_reduce` and `self.log(sync_dist=True)`."""

    def __call__(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        given = _by_name(("group", "reduce_op"), args, kwargs)
        if (group := self._find(given.get("group"))) is None or not isinstance(tensor, Tensor):
            return super().__call__(tensor, *args, **kwargs)
        op = as_reduction(given.get("reduce_op", "mean") or "sum")
        if op == "mean" and not (tensor.is_floating_point() or tensor.is_complex()):
            return group.mean(tensor)
        # In place and outside the graph, as in Lightning.
        group.all_reduce(tensor.detach(), op)
        return tensor


class GatherGuard(_OnNamedGroup):
    def __call__(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        given = _by_name(("group", "sync_grads"), args, kwargs)
        if (group := self._find(given.get("group"))) is None:
            return super().__call__(tensor, *args, **kwargs)
        with torch.set_grad_enabled(torch.is_grad_enabled() and given.get("sync_grads", False)):
            return group.stack(tensor)
