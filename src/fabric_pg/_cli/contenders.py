"""Each collective as one of our calls, as torch's and as mpi4py's, on the same memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from fabric_pg._api.collective import TorchCollective
from fabric_pg._c10d.door import remove_all_handlers

Contender = Callable[[], object]


def for_operation(op: str, nbytes: int, collective: TorchCollective, mpi: Any) -> dict[str, Contender]:
    """`mpi` is mpi4py's module, or None."""
    # Otherwise our transport would carry torch's calls too.
    remove_all_handlers()
    is_root, count = collective.rank == 0, nbytes // 4
    has_lists = op not in ("barrier", "broadcast", "all_reduce", "reduce")
    one = torch.zeros(count)
    inputs, outputs = (torch.zeros(collective.world_size, count * has_lists) for _ in range(2))
    given, taken = list(inputs), list(outputs)
    arguments: tuple[Any, ...] = {
        "barrier": (),
        "broadcast": (one, 0),
        "all_reduce": (one,),
        "reduce": (one, 0),
        "all_gather": (taken, one),
        "gather": (one, taken if is_root else None, 0),
        "scatter": (one, given if is_root else None, 0),
        "reduce_scatter": (one, given),
        "all_to_all": (taken, given),
    }[op]
    contenders: dict[str, Contender] = {
        "fabric_pg": partial(getattr(collective, op), *arguments),
        "gloo": partial(getattr(dist, op), *arguments),
    }
    # Older versions of Gloo have only this form.
    if op == "all_to_all":
        contenders["gloo"] = partial(dist.all_to_all_single, outputs, inputs)
    if mpi is not None:
        contenders["mpi"] = _of_mpi(mpi, op, is_root, one.numpy(), inputs.numpy(), outputs.numpy())
    if op == "all_reduce":
        contenders["local_add"] = partial(one.add_, torch.zeros(count))
    return contenders


def _of_mpi(mpi: Any, op: str, is_root: bool, one: Any, inputs: Any, outputs: Any) -> Contender:
    world = mpi.COMM_WORLD
    return {
        "barrier": partial(world.Barrier),
        "broadcast": partial(world.Bcast, one),
        "all_reduce": partial(world.Allreduce, mpi.IN_PLACE, one),
        "reduce": partial(world.Reduce, *((mpi.IN_PLACE, one) if is_root else (one, None))),
        "all_gather": partial(world.Allgather, one, outputs),
        "gather": partial(world.Gather, one, outputs),
        "scatter": partial(world.Scatter, inputs, one),
        "reduce_scatter": partial(world.Reduce_scatter_block, inputs, one),
        "all_to_all": partial(world.Alltoall, inputs, outputs),
    }[op]
