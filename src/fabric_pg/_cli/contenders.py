"""Each operation as one of our calls, as torch's and as mpi4py's, on the same memory."""

import itertools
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
    return _OTHER_PATHS.get(op, partial(_repeated, op))(nbytes // 4, collective, mpi)


def _repeated(op: str, count: int, collective: TorchCollective, mpi: Any) -> dict[str, Contender]:
    """A blocking collective, on the same tensors each time."""
    is_root = collective.rank == 0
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


def _ping_pong(count: int, collective: TorchCollective, mpi: Any) -> dict[str, Contender]:
    """There and back, within each pair of ranks."""
    rank, one = collective.rank, torch.zeros(count)

    def rally(send: Callable[..., object], recv: Callable[..., object], data: Any) -> Contender:
        first, second = (recv, send) if rank % 2 else (send, recv)
        peer = rank ^ 1
        return (lambda: (first(data, peer), second(data, peer))) if peer < collective.world_size else lambda: None

    contenders = {"fabric_pg": rally(collective.send, collective.recv, one), "gloo": rally(dist.send, dist.recv, one)}
    if mpi is not None:
        contenders["mpi"] = rally(mpi.COMM_WORLD.Send, mpi.COMM_WORLD.Recv, one.numpy())
    return contenders


def _asynchronous(count: int, collective: TorchCollective, mpi: Any) -> dict[str, Contender]:
    one = torch.zeros(count)
    contenders: dict[str, Contender] = {
        "fabric_pg": lambda: collective.all_reduce(one, async_op=True).wait(),
        "gloo": lambda: dist.all_reduce(one, async_op=True).wait(),
    }
    if mpi is not None:
        array = one.numpy()
        contenders["mpi"] = lambda: mpi.COMM_WORLD.Iallreduce(mpi.IN_PLACE, array).Wait()
    return contenders


def _new_shape(count: int, collective: TorchCollective, mpi: Any) -> dict[str, Contender]:
    """More shapes than any cache of ours holds. They differ in a few more elements, and in dimensions of size 1."""
    memory = torch.zeros(count + 128)
    shapes = itertools.product(range(count, count + 128), range(8), range(8))
    views = [memory[:length].view(*[1] * before, length, *[1] * after) for length, before, after in shapes]
    ours, theirs = itertools.cycle(views), itertools.cycle(views)
    return {"fabric_pg": lambda: collective.all_reduce(next(ours)), "gloo": lambda: dist.all_reduce(next(theirs))}


def _mean(count: int, collective: TorchCollective, mpi: Any) -> dict[str, Contender]:
    """Of a Python float."""

    def with_gloo() -> float:
        dist.all_reduce(total := torch.tensor(1.0))
        return total.item() / size

    size = collective.world_size
    contenders: dict[str, Contender] = {"fabric_pg": partial(collective.mean, 1.0), "gloo": with_gloo}
    if mpi is not None:
        contenders["mpi"] = lambda: mpi.COMM_WORLD.allreduce(1.0) / size
    return contenders


_OTHER_PATHS = {"ping_pong": _ping_pong, "async": _asynchronous, "new_shape": _new_shape, "mean": _mean}
