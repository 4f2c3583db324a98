"""Intercepts the steps in which torch connects an NCCL communicator ahead of its first call. No abort reaches them."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from fabric_pg._c10d.backends import backend_for, is_nccl, native_c10d
from fabric_pg._c10d.tables import registered_groups
from fabric_pg._patches.shared import SharedPatches
from fabric_pg._patches.table import Patch

T = TypeVar("T")
_Function = Callable[..., Any]


class Connector(Protocol):
    """Gives those steps a way out."""

    def meet(self, group: ProcessGroup) -> None:
        """Return once all members have come to split the group."""

    def connect(self, step: Callable[[], T], device: torch.device | None) -> T:
        """Run a step that blocks until the peers have come."""

    def send_batch(self, step: Callable[[], T], group: ProcessGroup, device: torch.device) -> T:
        """Run a step that blocks like that the first time for each group."""


_connectors: SharedPatches[Connector] = SharedPatches()


def intercepting_nccl(connector: Connector) -> contextlib.AbstractContextManager[None]:
    return _connectors.used_by(connector, _install)


def _install(patches: contextlib.ExitStack) -> None:
    old, *rewritten = (getattr(native_c10d, f"ProcessGroupNCCL{suffix}", None) for suffix in ("", "2", "Lazy"))
    rows: list[tuple[Patch, Any, _Function]] = [
        (Patch.EAGER_CONNECT, native_c10d.Backend, _connect_eagerly),
        (Patch.SPLIT_BACKEND, native_c10d.Backend, _split_backend),
        (Patch.SPLIT_GROUP, ProcessGroup, _split_group),
        *((Patch.SIT_OUT_SPLIT, kind, _sit_out_split) for kind in {old, *rewritten}),
        *((Patch.NCCL2_CONSTRUCTOR, kind, _construct) for kind in rewritten),
    ]
    for patch, owner, replacement in rows:
        # An older torch lacks some, and with them that way to connect.
        if owner is not None and patch.attribute in vars(owner):
            patches.enter_context(patch.installed(owner, _wrap(getattr(owner, patch.attribute), replacement)))
    patches.enter_context(Patch.BATCH_MESSAGES.installed(dist, _BatchFunction(dist.batch_isend_irecv)))


def _wrap(original: _Function, replacement: _Function) -> _Function:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        step = functools.partial(original, *args, **kwargs)
        # The program may have kept the wrapper.
        connectors = _connectors.users[:1]
        return replacement(connectors[0], step, *args, *kwargs.values()) if connectors else step()

    return wrapper


def _construct(connector: Connector, step: Callable[[], T], *arguments: Any) -> T:
    devices = [argument for argument in arguments if isinstance(argument, torch.device)]
    return connector.connect(step, devices[0]) if devices else step()


def _connect_eagerly(connector: Connector, step: Callable[[], T], backend: Any, *_: Any) -> T:
    if not is_nccl(backend):
        return step()
    # The old backend splits only now.
    if backend.name() == "nccl" and backend.options.split_from is not None:
        _meet_at(connector, backend.options.split_from)
    return connector.connect(step, backend.bound_device_id)


def _split_backend(connector: Connector, step: Callable[[], T], parent: Any, *_: Any) -> T:
    if not is_nccl(parent):
        return step()
    _meet_at(connector, parent)
    return connector.connect(step, parent.bound_device_id)


def _sit_out_split(connector: Connector, step: Callable[[], T], parent: Any, *_: Any) -> T:
    """It holds the GIL, so another thread would not help."""
    _meet_at(connector, parent)
    return step()


def _split_group(connector: Connector, step: Callable[[], T], parent: ProcessGroup, *_: Any) -> T:
    backend = backend_for(parent, "cuda")
    return step() if backend is None else _split_backend(connector, step, backend)


def _meet_at(connector: Connector, parent: Any) -> None:
    """A split locks its parent against an abort, so it begins only once all members have come."""
    for group in registered_groups():
        if backend_for(group, "cuda") is parent:
            return connector.meet(group)
    return None


class _BatchFunction:
    """Stands in for `batch_isend_irecv`, and equals it, because `torch.compile` finds that by comparison."""

    def __init__(self, original: _Function) -> None:
        functools.update_wrapper(self, original)
        self._original, self._wrapper = original, _wrap(original, _connect_batch)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._original if torch.compiler.is_dynamo_compiling() else self._wrapper)(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)


def _connect_batch(connector: Connector, step: Callable[[], T], messages: Any = None) -> T:
    """The door cannot move one message of a batch to another thread, since NCCL gathers a batch for each thread."""
    is_batch = isinstance(messages, list) and messages and isinstance(messages[0], dist.P2POp)
    if not is_batch or not messages[0].tensor.is_cuda:
        return step()
    return connector.send_batch(step, messages[0].group, messages[0].tensor.device)
