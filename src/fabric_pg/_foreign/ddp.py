"""Makes DDP's gradient all-reduces interruptible, and sends them through shared memory on one host."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp
from torch.nn.parallel import DistributedDataParallel

from fabric_pg._c10d.backends import NativeWork, native_c10d, timeout_of
from fabric_pg._comm.atomicity import all_or_nothing, complete
from fabric_pg._comm.communicator import Communicator
from fabric_pg._comm.plan import Plan
from fabric_pg._compat import is_amid_backward, run_after_backward
from fabric_pg._control.waiting import await_transfer
from fabric_pg._errors import CollectiveError
from fabric_pg._foreign.calls import ForeignCalls
from fabric_pg._ops import in_place
from fabric_pg._patches.table import Patch
from fabric_pg._transports.gloo.work import NativeTransfer
from fabric_pg._transports.protocol import BrokenConnectionError


def wrap_process_group(
    ddp: DistributedDataParallel, current: Callable[[], ForeignCalls | None], shm: Communicator | None
) -> None:
    """`current` gives the foreign calls of the generation that is open or has failed, if there is one."""
    wrapper = _InterruptibleGroup(ddp, current, shm)
    Patch.DDP_REDUCER.target(ddp)._update_process_group(wrapper)
    # The reducer holds only the native half of the object.
    weakref.finalize(ddp, id, wrapper).atexit = False


class _InterruptibleGroup(ProcessGroup):
    """Wraps the reducer's Gloo group, so that the backward pass first waits for each bucket in slices.

    Closing the sockets does not end a transfer that is half received. A communication hook could wait too, but it
    would take the user's one slot, and change how `join()` averages.
    """

    def __init__(
        self, ddp: DistributedDataParallel, current: Callable[[], ForeignCalls | None], shm: Communicator | None
    ) -> None:
        group = ddp.process_group
        super().__init__(group.rank(), group.size())  # type: ignore[call-arg]
        self._set_default_backend(ProcessGroup.BackendType.GLOO)
        for device in group._device_types:
            self._register_backend(device, ProcessGroup.BackendType.GLOO, group._get_backend(device))
        self._group = group
        self._current = current
        self._shm = shm
        self._dtypes = {parameter.dtype for parameter in ddp.parameters() if parameter.requires_grad}

    def allreduce(self, *args: Any, **kwargs: Any) -> Any:
        if self._shm is not None and not self._shm.is_closed and self._is_bucket(*args, **kwargs):
            return _reduce_bucket(self._shm, args[0], self._current())
        work = self._group.allreduce(*args, **kwargs)
        # The reducer queues its own wait after the last bucket, so ours come first.
        run_after_backward(functools.partial(self._await, NativeTransfer(work)))
        return work

    def broadcast(self, *args: Any, **kwargs: Any) -> Any:
        """The reducer's only other call. Inherited, it would enter Gloo with the GIL held, which can deadlock."""
        work = self._group.broadcast(*args, **kwargs)
        self._await(NativeTransfer(work))
        return work

    def _is_bucket(self, tensors: list[Tensor], options: Any) -> bool:
        """Other dtypes stay on Gloo. A rank in `join()` answers the map of used parameters there, and torch's
        built-in fp16 hook takes no future of ours."""
        is_dense = len(tensors) == 1 and tensors[0].is_cpu and tensors[0].layout is torch.strided
        return is_dense and options.reduceOp == ReduceOp.SUM and tensors[0].dtype in self._dtypes

    def _await(self, transfer: NativeTransfer) -> None:
        if (foreign := self._current()) is None:
            return
        try:
            await_transfer(foreign.control, transfer)
        except BrokenConnectionError as error:
            try:
                with foreign.control.failure.delivering():
                    foreign.explain("a DDP collective", str(error))
            except CollectiveError as failure:
                raise failure from None
        except BaseException as error:
            foreign.control.fail_with(error)
            foreign.control.failure.mark_delivered()
            raise
        finally:
            transfer.abandon()


@all_or_nothing(lambda comm: comm)
def _reduce_bucket(comm: Communicator, tensors: list[Tensor], foreign: ForeignCalls | None) -> NativeWork:
    """Beside the backward pass. A failed future would lose the error's type, so we raise before the reducer waits."""
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()

    def prepare() -> Plan[None]:
        plan = in_place.all_reduce(comm, tensors[0].detach(), "sum")

        def finish() -> None:
            plan.finish()
            future.set_result(tensors)

        call = replace(plan.call, op="DDP's all_reduce", source=foreign.program.line() if foreign else "")
        return Plan(call, plan.request, finish)

    work = comm.start(prepare, timeout_of(comm.expose_process_group()))
    complete()
    if is_amid_backward():
        run_after_backward(work.wait)
    else:
        work.wait()
    return native_c10d._create_work_from_future(future)
