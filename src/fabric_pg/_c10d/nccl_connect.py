"""Intercepts the steps in which torch connects an NCCL communicator ahead of its first call. No abort reaches them."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from fabric_pg._c10d.backends import backend_name, distributed_c10d, is_nccl, native_c10d
from fabric_pg._patches.table import Patch

T = TypeVar("T")
_Function = Callable[..., Any]


class Connector(Protocol):
    """Gives those steps a way out."""

    def meet(self, group: ProcessGroup) -> None:
        """Return once all members have come to split the group."""

    def connect(self, step: Callable[[], T], device: torch.device | None) -> T:
        """Run a step that blocks until the peers have come."""


# Process-wide, like the classes. The latest comes first.
_lock = threading.Lock()
_connectors: list[Connector] = []
_patches = contextlib.ExitStack()


@contextlib.contextmanager
def intercepting_nccl(connector: Connector) -> Iterator[None]:
    """Blocks may end in any order."""
    with _lock:
        if not _connectors:
            _install()
        _connectors.insert(0, connector)
    try:
        yield
    finally:
        with _lock:
            _connectors.remove(connector)
            if not _connectors:
                _patches.close()


def _install() -> None:
    rows: list[tuple[Patch, Any, _Function]] = [
        (Patch.EAGER_CONNECT, native_c10d.Backend, _connect_backend),
        (Patch.SPLIT_BACKEND, native_c10d.Backend, _connect_backend),
        (Patch.SPLIT_GROUP, ProcessGroup, _split_group),
        (Patch.SPLIT_SOURCE, distributed_c10d, _meet_to_split),
        (Patch.BATCH_MESSAGES, dist, functools.partial(_connect_batch, weakref.WeakSet())),
        (Patch.NCCL2_CONSTRUCTOR, getattr(native_c10d, "ProcessGroupNCCL2", None), _construct),
        (Patch.NCCL2_CONSTRUCTOR, getattr(native_c10d, "ProcessGroupNCCLLazy", None), _construct),
    ]
    for patch, owner, replacement in rows:
        # An older torch lacks some, and with them that way to connect.
        if owner is not None and patch.attribute in vars(owner):
            _patches.enter_context(patch.installed(owner, _wrap(getattr(owner, patch.attribute), replacement)))


def _wrap(original: _Function, replacement: _Function) -> _Function:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        step = functools.partial(original, *args, **kwargs)
        # The program may have kept the wrapper.
        connectors = _connectors[:1]
        return replacement(connectors[0], step, *args, *kwargs.values()) if connectors else step()

    return wrapper


def _construct(connector: Connector, step: Callable[[], T], *arguments: Any) -> T:
    devices = [argument for argument in arguments if isinstance(argument, torch.device)]
    return connector.connect(step, devices[0]) if devices else step()


def _connect_backend(connector: Connector, step: Callable[[], T], backend: Any, *_: Any) -> T:
    return connector.connect(step, backend.bound_device_id) if is_nccl(backend) else step()


def _split_group(connector: Connector, step: Callable[[], T], parent: ProcessGroup, *_: Any) -> T:
    if backend_name(parent) != "nccl":
        return step()
    connector.meet(parent)
    return connector.connect(step, parent.bound_device_id)


def _meet_to_split(connector: Connector, step: Callable[[], T], parent: ProcessGroup, *_: Any) -> T:
    """A split locks its parent against an abort, and a rank outside the new group waits in it with the GIL."""
    if (source := step()) is not None and backend_name(parent) == "nccl":
        connector.meet(parent)
    return source


def _connect_batch(
    connected: "weakref.WeakSet[ProcessGroup]", connector: Connector, step: Callable[[], T], messages: Any = None
) -> T:
    """The door cannot move one message of a batch to another thread, since NCCL gathers a batch for each thread."""
    is_batch = isinstance(messages, list) and messages and isinstance(messages[0], dist.P2POp)
    if not is_batch or not messages[0].tensor.is_cuda or messages[0].group in connected:
        return step()
    connected.add(messages[0].group)
    return connector.connect(step, messages[0].tensor.device)
