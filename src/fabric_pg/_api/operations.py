"""The operations that a collective and each of its groups offer."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed import ReduceOp

from fabric_pg._api.by_value import ByValue, open_comm_of, operation
from fabric_pg._arguments import Duration
from fabric_pg._c10d.backends import REDUCE_OPS
from fabric_pg._c10d.tables import is_registered
from fabric_pg._comm.atomicity import Stage, all_or_nothing, complete, progress
from fabric_pg._comm.plan import Plan
from fabric_pg._comm.plan_cache import PlanCache, Replay
from fabric_pg._comm.work import FinishedWork, Work
from fabric_pg._lightning.interface import CollectibleGroup, Collective
from fabric_pg._ops import in_place, objects
from fabric_pg._ops.reductions import as_reduction
from fabric_pg._transports.protocol import Call

T = TypeVar("T")

# Looking these up in their classes would slow down the smallest collectives.
_EXCHANGING, _MISS, _UNFINISHED = Stage.EXCHANGING, Replay.MISS, Replay.UNFINISHED

Op = str | ReduceOp | ReduceOp.RedOpType
Tensors = list[Tensor]
Rank = int | None
Timeout = Duration | None


class Operations(ByValue, Collective):
    """Lightning's `Collective` interface on one group. `TorchCollective` describes the arguments."""

    # Of the group of the last call. They refuse to run once it has closed or failed.
    _plan_cache: PlanCache | None = None

    def _run(
        self, plan: Callable[..., Plan[T]], arguments: tuple[Any, ...], timeout: Timeout, async_op: bool
    ) -> T | Work[T]:
        # Each call of a Python function here would add a tenth to the time of a small exchange.
        if not (is_dynamo_compiling() or (plan_cache := self._plan_cache) is None or progress.stage is _EXCHANGING):
            try:
                if not async_op:
                    if (result := plan_cache.run(plan, arguments, timeout)) is not _MISS:
                        return plan_cache.finish() if result is _UNFINISHED else result  # type: ignore[no-any-return]
                elif (result := plan_cache.start(plan, arguments, timeout)) is not _MISS:
                    return plan_cache.finish_later() if result is _UNFINISHED else FinishedWork(result)
            except BaseException as error:
                plan_cache.note_interruption(error)
                raise
        return self._run_collective(plan, arguments, timeout, async_op)

    def _run_message(
        self, plan: Callable[..., Plan[T]], arguments: tuple[Any, ...], timeout: Timeout, async_op: bool
    ) -> T | Work[T]:
        plan_cache = None if is_dynamo_compiling() or async_op else self._plan_cache
        if plan_cache is not None and progress.stage is not _EXCHANGING:
            try:
                if (result := plan_cache.run_message(plan, arguments, timeout)) is not _MISS:
                    return result  # type: ignore[no-any-return]
            except BaseException as error:
                plan_cache.note_interruption(error)
                raise
        return self._run_p2p(plan, arguments, timeout, async_op)

    def _plan_and_run(
        self, plan: Callable[..., Plan[T]], arguments: tuple[Any, ...], timeout: Timeout, async_op: bool
    ) -> T | Work[T]:
        comm = self._comm()
        self._plan_cache = comm.plan_cache
        if async_op:
            return comm.start(plan, arguments, timeout)
        return comm.exchange_and_cache(plan, arguments, timeout)

    _run_collective = operation(_plan_and_run)
    _run_p2p = all_or_nothing(open_comm_of, is_p2p=True)(_plan_and_run)

    def _run_on_objects(
        self, plan: Callable[..., Plan[Callable[[], T]]], arguments: tuple[Any, ...], timeout: Timeout
    ) -> T:
        comm = self._comm()
        unpickle = comm.exchange(lambda: plan(comm.members, *arguments), timeout)
        complete()
        return unpickle()

    @overload
    def broadcast(
        self,
        tensor: Tensor,
        src: Rank = None,
        *,
        group_src: Rank = None,
        timeout: Timeout = None,
        async_op: Literal[False] = False,
    ) -> Tensor: ...
    @overload
    def broadcast(
        self,
        tensor: Tensor,
        src: Rank = None,
        *,
        group_src: Rank = None,
        timeout: Timeout = None,
        async_op: Literal[True],
    ) -> Work[Tensor]: ...
    def broadcast(
        self,
        tensor: Tensor,
        src: Rank = None,
        *,
        group_src: Rank = None,
        timeout: Timeout = None,
        async_op: bool = False,
    ) -> Tensor | Work[Tensor]:
        """Overwrite `tensor` with the root's, and return it."""
        return self._run(in_place.broadcast, (tensor, src, group_src), timeout, async_op)

    @overload
    def all_reduce(
        self, tensor: Tensor, op: Op = "sum", *, timeout: Timeout = None, async_op: Literal[False] = False
    ) -> Tensor: ...
    @overload
    def all_reduce(
        self, tensor: Tensor, op: Op = "sum", *, timeout: Timeout = None, async_op: Literal[True]
    ) -> Work[Tensor]: ...
    def all_reduce(
        self, tensor: Tensor, op: Op = "sum", *, timeout: Timeout = None, async_op: bool = False
    ) -> Tensor | Work[Tensor]:
        """Overwrite `tensor` with the reduction over all members, and return it."""
        return self._run(in_place.all_reduce, (tensor, op), timeout, async_op)

    @overload
    def reduce(
        self,
        tensor: Tensor,
        dst: Rank = None,
        op: Op = "sum",
        *,
        group_dst: Rank = None,
        timeout: Timeout = None,
        async_op: Literal[False] = False,
    ) -> Tensor: ...
    @overload
    def reduce(
        self,
        tensor: Tensor,
        dst: Rank = None,
        op: Op = "sum",
        *,
        group_dst: Rank = None,
        timeout: Timeout = None,
        async_op: Literal[True],
    ) -> Work[Tensor]: ...
    def reduce(
        self,
        tensor: Tensor,
        dst: Rank = None,
        op: Op = "sum",
        *,
        group_dst: Rank = None,
        timeout: Timeout = None,
        async_op: bool = False,
    ) -> Tensor | Work[Tensor]:
        """Overwrite the root's `tensor` with the reduction, and leave the others alone. Returns `tensor`."""
        return self._run(in_place.reduce, (tensor, dst, group_dst, op), timeout, async_op)

    @overload
    def all_gather(
        self,
        tensor_list: Tensors,
        tensor: Tensor,
        *,
        timeout: Timeout = None,
        async_op: Literal[False] = False,
    ) -> Tensors: ...
    @overload
    def all_gather(
        self, tensor_list: Tensors, tensor: Tensor, *, timeout: Timeout = None, async_op: Literal[True]
    ) -> Work[Tensors]: ...
    def all_gather(
        self, tensor_list: Tensors, tensor: Tensor, *, timeout: Timeout = None, async_op: bool = False
    ) -> Tensors | Work[Tensors]:
        """Fill `tensor_list` with every member's `tensor`, and return it. Their shapes may differ."""
        return self._run(in_place.all_gather, (tensor_list, tensor), timeout, async_op)

    @overload
    def gather(
        self,
        tensor: Tensor,
        gather_list: Tensors | None = None,
        dst: Rank = None,
        *,
        group_dst: Rank = None,
        timeout: Timeout = None,
        async_op: Literal[False] = False,
    ) -> Tensors: ...
    @overload
    def gather(
        self,
        tensor: Tensor,
        gather_list: Tensors | None = None,
        dst: Rank = None,
        *,
        group_dst: Rank = None,
        timeout: Timeout = None,
        async_op: Literal[True],
    ) -> Work[Tensors]: ...
    def gather(
        self,
        tensor: Tensor,
        gather_list: Tensors | None = None,
        dst: Rank = None,
        *,
        group_dst: Rank = None,
        timeout: Timeout = None,
        async_op: bool = False,
    ) -> Tensors | Work[Tensors]:
        """Fill the root's `gather_list` with every member's `tensor`. Returns `gather_list`."""
        return self._run(in_place.gather, (tensor, gather_list, dst, group_dst), timeout, async_op)

    @overload
    def scatter(
        self,
        tensor: Tensor,
        scatter_list: Tensors | None = None,
        src: Rank = None,
        *,
        group_src: Rank = None,
        timeout: Timeout = None,
        async_op: Literal[False] = False,
    ) -> Tensor: ...
    @overload
    def scatter(
        self,
        tensor: Tensor,
        scatter_list: Tensors | None = None,
        src: Rank = None,
        *,
        group_src: Rank = None,
        timeout: Timeout = None,
        async_op: Literal[True],
    ) -> Work[Tensor]: ...
    def scatter(
        self,
        tensor: Tensor,
        scatter_list: Tensors | None = None,
        src: Rank = None,
        *,
        group_src: Rank = None,
        timeout: Timeout = None,
        async_op: bool = False,
    ) -> Tensor | Work[Tensor]:
        """Overwrite `tensor` with this member's entry of the root's `scatter_list`, and return it."""
        return self._run(in_place.scatter, (tensor, scatter_list, src, group_src), timeout, async_op)

    @overload
    def reduce_scatter(
        self,
        output: Tensor,
        input_list: Tensors,
        op: Op = "sum",
        *,
        timeout: Timeout = None,
        async_op: Literal[False] = False,
    ) -> Tensor: ...
    @overload
    def reduce_scatter(
        self,
        output: Tensor,
        input_list: Tensors,
        op: Op = "sum",
        *,
        timeout: Timeout = None,
        async_op: Literal[True],
    ) -> Work[Tensor]: ...
    def reduce_scatter(
        self,
        output: Tensor,
        input_list: Tensors,
        op: Op = "sum",
        *,
        timeout: Timeout = None,
        async_op: bool = False,
    ) -> Tensor | Work[Tensor]:
        """Overwrite member i's `output` with the reduction of everybody's `input_list[i]`, and return it."""
        return self._run(in_place.reduce_scatter, (output, input_list, op), timeout, async_op)

    @overload
    def all_to_all(
        self,
        output_tensor_list: Tensors,
        input_tensor_list: Tensors,
        *,
        timeout: Timeout = None,
        async_op: Literal[False] = False,
    ) -> Tensors: ...
    @overload
    def all_to_all(
        self,
        output_tensor_list: Tensors,
        input_tensor_list: Tensors,
        *,
        timeout: Timeout = None,
        async_op: Literal[True],
    ) -> Work[Tensors]: ...
    def all_to_all(
        self,
        output_tensor_list: Tensors,
        input_tensor_list: Tensors,
        *,
        timeout: Timeout = None,
        async_op: bool = False,
    ) -> Tensors | Work[Tensors]:
        """Send input i to member i, fill output i from member i, and return the outputs. Sizes may differ."""
        return self._run(in_place.all_to_all, (output_tensor_list, input_tensor_list), timeout, async_op)

    @overload
    def send(
        self,
        tensor: Tensor,
        dst: Rank = None,
        tag: int = 0,
        *,
        group_dst: Rank = None,
        timeout: Timeout = None,
        async_op: Literal[False] = False,
    ) -> None: ...
    @overload
    def send(
        self,
        tensor: Tensor,
        dst: Rank = None,
        tag: int = 0,
        *,
        group_dst: Rank = None,
        timeout: Timeout = None,
        async_op: Literal[True],
    ) -> Work[None]: ...
    def send(
        self,
        tensor: Tensor,
        dst: Rank = None,
        tag: int = 0,
        *,
        group_dst: Rank = None,
        timeout: Timeout = None,
        async_op: bool = False,
    ) -> Work[None] | None:
        """Send `tensor` to one member, who calls `recv` with the same `tag`. Waits until it does."""
        return self._run_message(in_place.send, (tensor, dst, group_dst, tag), timeout, async_op)

    @overload
    def recv(
        self,
        tensor: Tensor,
        src: Rank = None,
        tag: int = 0,
        *,
        group_src: Rank = None,
        timeout: Timeout = None,
        async_op: Literal[False] = False,
    ) -> Tensor: ...
    @overload
    def recv(
        self,
        tensor: Tensor,
        src: Rank = None,
        tag: int = 0,
        *,
        group_src: Rank = None,
        timeout: Timeout = None,
        async_op: Literal[True],
    ) -> Work[Tensor]: ...
    def recv(
        self,
        tensor: Tensor,
        src: Rank = None,
        tag: int = 0,
        *,
        group_src: Rank = None,
        timeout: Timeout = None,
        async_op: bool = False,
    ) -> Tensor | Work[Tensor]:
        """Overwrite `tensor` with what `src` sends, or any member if it is left out, and return it."""
        return self._run_message(in_place.recv, (tensor, src, group_src, tag), timeout, async_op)

    @overload
    def sendrecv(
        self,
        tensor: Tensor,
        dst: Rank = None,
        out: Tensor | None = None,
        src: Rank = None,
        *,
        group_dst: Rank = None,
        group_src: Rank = None,
        timeout: Timeout = None,
        async_op: Literal[False] = False,
    ) -> Tensor: ...
    @overload
    def sendrecv(
        self,
        tensor: Tensor,
        dst: Rank = None,
        out: Tensor | None = None,
        src: Rank = None,
        *,
        group_dst: Rank = None,
        group_src: Rank = None,
        timeout: Timeout = None,
        async_op: Literal[True],
    ) -> Work[Tensor]: ...
    @all_or_nothing(open_comm_of, is_p2p=True)
    def sendrecv(
        self,
        tensor: Tensor,
        dst: Rank = None,
        out: Tensor | None = None,
        src: Rank = None,
        *,
        group_dst: Rank = None,
        group_src: Rank = None,
        timeout: Timeout = None,
        async_op: bool = False,
    ) -> Tensor | Work[Tensor]:
        """Send `tensor` to `dst` and overwrite `out` with what `src` sends, both at once. Returns `out`.

        A ring of these cannot deadlock. Only the partners take part, with this call or with `recv` and `send`.
        `out` may be `tensor` itself, and a rank may be its own partner.
        """
        comm, arguments = self._comm(), (tensor, dst, group_dst, out, src, group_src)
        work = comm.start_messages("sendrecv", lambda: in_place.sendrecv(comm, *arguments), cast(Tensor, out), timeout)
        return work if async_op else work.wait()

    @overload
    def barrier(
        self,
        device_ids: list[int] | None = None,
        *,
        timeout: Timeout = None,
        async_op: Literal[False] = False,
    ) -> None: ...
    @overload
    def barrier(
        self, device_ids: list[int] | None = None, *, timeout: Timeout = None, async_op: Literal[True]
    ) -> Work[None]: ...
    def barrier(
        self, device_ids: list[int] | None = None, *, timeout: Timeout = None, async_op: bool = False
    ) -> Work[None] | None:
        """Wait for all members. On a non-member it does nothing. `device_ids` is not needed."""
        if self._plan_cache is None and self._comm().members.index < 0:
            return FinishedWork(None) if async_op else None
        return self._run(in_place.barrier, (), timeout, async_op)

    def monitored_barrier(self, timeout: Timeout = None, wait_all_ranks: bool = False) -> None:
        """A `barrier`, since every call here names all the ranks that miss its deadline."""
        self.barrier(timeout=timeout)

    @operation
    def all_gather_object(self, object_list: list[Any], obj: Any, *, timeout: Timeout = None) -> list[Any]:
        """Fill `object_list` with a copy of every member's `obj`, and return it."""
        return self._run_on_objects(objects.all_gather, (Call("all_gather_object"), obj, object_list), timeout)

    @operation
    def broadcast_object_list(
        self,
        object_list: list[Any],
        src: Rank = None,
        device: torch.device | None = None,
        *,
        group_src: Rank = None,
        timeout: Timeout = None,
    ) -> list[Any]:
        """Fill `object_list` with copies of the root's entries, and return it. `device` is not needed."""
        return self._run_on_objects(objects.broadcast, (object_list, src, group_src), timeout)

    @operation
    def gather_object(
        self,
        obj: Any,
        object_gather_list: list[Any] | None = None,
        dst: Rank = None,
        *,
        group_dst: Rank = None,
        timeout: Timeout = None,
    ) -> list[Any]:
        """Fill the root's `object_gather_list` with a copy of every member's `obj`. Returns the list."""
        return self._run_on_objects(objects.gather, (obj, object_gather_list, dst, group_dst), timeout)

    @operation
    def scatter_object_list(
        self,
        scatter_object_output_list: list[Any],
        scatter_object_input_list: list[Any] | None = None,
        src: Rank = None,
        *,
        group_src: Rank = None,
        timeout: Timeout = None,
    ) -> list[Any]:
        """Put this member's entry of the root's input list first in the output list, and return that."""
        arguments = (scatter_object_output_list, scatter_object_input_list, src, group_src)
        return self._run_on_objects(objects.scatter, arguments, timeout)

    # Lightning's class methods have no instance, so they can only refer to torch's process-wide groups.

    @classmethod
    def is_available(cls) -> bool:
        """Whether this torch has `torch.distributed`."""
        return dist.is_available()

    @classmethod
    def is_initialized(cls) -> bool:
        """Whether torch's default group exists."""
        return dist.is_available() and dist.is_initialized()

    @classmethod
    def init_group(cls, **kwargs: Any) -> None:
        """`torch.distributed.init_process_group`. No collective owns the result."""
        dist.init_process_group(**kwargs)

    @classmethod
    def new_group(cls, **kwargs: Any) -> CollectibleGroup:
        """`torch.distributed.new_group`. No collective owns the result."""
        return dist.new_group(**kwargs)  # type: ignore[no-any-return]

    @classmethod
    def destroy_group(cls, group: CollectibleGroup) -> None:
        """`torch.distributed.destroy_process_group`, if torch still knows the group."""
        if isinstance(group, dist.ProcessGroup) and is_registered(group):
            dist.destroy_process_group(group)

    @classmethod
    def _convert_to_native_op(cls, op: Op) -> Any:
        return REDUCE_OPS[as_reduction(op)]
