"""Making the waits of DDP end with the job, and with its cause."""

import functools
import weakref
from typing import Any

from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from fabric_pg import _compat
from fabric_pg._control.symptoms import explain_torch_error
from fabric_pg._control.waiting import await_transfer
from fabric_pg._errors import CollectiveError
from fabric_pg._lightning import ddp_buckets
from fabric_pg._lightning.attachable import Attachable
from fabric_pg._lightning.data_parallel import ddp_arguments
from fabric_pg._lightning.guards import DataGuard, Guard
from fabric_pg._ops.channel import Channel
from fabric_pg._transports.c10d import NativeTransfer
from fabric_pg._transports.protocol import BrokenConnectionError


class SetUpGuard(DataGuard):
    """On the strategy's method that wraps a module, which broadcasts its weights."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        strategy, own = self._target, vars(self._target).get("_ddp_kwargs")
        try:
            if own is not None:
                strategy._ddp_kwargs = own | ddp_arguments(self._collective)
            module = super().__call__(*args, **kwargs)
        finally:
            if own is not None:
                strategy._ddp_kwargs = own
        if isinstance(module, DistributedDataParallel) and module.process_group.size() > 1:
            for name in _compat.DDP_FORWARD_STEPS:
                vars(module)[name] = _ForwardGuard(self._collective, module, name)
            name = _compat.DDP_BUFFER_BROADCAST
            vars(module)[name] = _BufferGuard(self._collective, module, name)
            if hasattr(module, "reducer") and _compat.backend_name(module.process_group) == "gloo":
                watched = _WatchedGroup(self._collective, module, self._share_memory(module))
                _compat.send_gradients_through(module, watched)
                # The reducer holds only the native half of the object.
                weakref.finalize(module, id, watched).atexit = False
        return module

    def _may_be_cut(self, data: Any) -> bool:
        """Other strategies run the user's code here, which should stay on its thread."""
        return "_ddp_kwargs" in vars(self._target)

    def _share_memory(self, module: DistributedDataParallel) -> Channel | None:
        session = self._collective._session
        if module.device_type != "cpu" or session is None or not session.is_open:
            return None
        return session.channel_for_ddp(module.process_group)


class _ForwardGuard(Guard):
    """DDP broadcasts buffers, and its buckets' order, in the forward pass."""

    def __init__(self, collective: Attachable, target: Any, name: str) -> None:
        # A reference cycle would keep the model's memory until the next collection.
        super().__init__(collective, None, weakref.proxy(target), name)
        self._module = weakref.ref(target)

    @property
    def _original(self) -> Any:
        return functools.partial(getattr(type(module := self._module()), self._name), module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._guard(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved or copied module gets the plain method back, and no private name of ours."""
        return functools.partial, (getattr(type(module := self._module()), self._name), module)


class _BufferGuard(_ForwardGuard, DataGuard):
    @property
    def _is_on_cpu(self) -> bool:
        return bool(self._target.device_type == "cpu")


class _WatchedGroup(ProcessGroup):
    """The reducer's view of its Gloo group. Closing the sockets does not end a transfer that is half received.

    So the backward pass first waits for each bucket in our way. A communication hook could do that too, but it would
    take the user's one slot, and change how `join()` averages.
    """

    def __init__(self, collective: Attachable, module: DistributedDataParallel, memory: Channel | None) -> None:
        group = module.process_group
        super().__init__(group.rank(), group.size())  # type: ignore[call-arg]
        _compat.share_backends(group, self)
        self._collective = collective
        self._group = group
        self._memory = memory
        self._dtypes = {parameter.dtype for parameter in module.parameters() if parameter.requires_grad}

    def allreduce(self, *args: Any, **kwargs: Any) -> Any:
        if self._memory is not None and ddp_buckets.can_take(self._memory, self._dtypes, *args, **kwargs):
            return ddp_buckets.reduce(self._memory, args[0])
        work = self._group.allreduce(*args, **kwargs)
        # The reducer queues its own wait after the last bucket, so ours come first.
        _compat.run_after_backward(functools.partial(self._await, NativeTransfer(work)))
        return work

    def broadcast(self, *args: Any, **kwargs: Any) -> Any:
        """The reducer's only other call. Inherited, it would enter Gloo with the GIL held, which can deadlock."""
        work = self._group.broadcast(*args, **kwargs)
        self._await(NativeTransfer(work))
        return work

    def _await(self, transfer: NativeTransfer) -> None:
        job = self._collective._job()
        if job is None or not (self._collective._is_open() or job.failure):
            return
        try:
            await_transfer(job, transfer)
        except BrokenConnectionError as error:
            try:
                explain_torch_error(job, "a call of DDP's", str(error))
            except CollectiveError as cause:
                job.is_reported = True
                raise cause from None
        except BaseException as error:
            job.fail_with(error)
            job.is_reported = True
            raise
        finally:
            transfer.abandon()
