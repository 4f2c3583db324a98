"""What differs between torch's NCCL backends: the old one, and `nccl2`, which is the default from torch 2.15 on."""

import ctypes
import threading
import weakref
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from fabric_pg._c10d.backends import Backend, backend_for, backends_of, is_nccl, native_c10d
from fabric_pg._c10d.cuda import loaded_function

_aborting: "weakref.WeakKeyDictionary[Backend, threading.Lock]" = weakref.WeakKeyDictionary()


def nccl_backends_of(groups: Iterable[ProcessGroup]) -> list[Backend]:
    return [backend for group in groups for backend in backends_of(group) if is_nccl(backend)]


def nccl_error(backend: Backend) -> str | None:
    """What torch's watchdog has found, such as 'TIMEOUT' or 'COMM_ERROR'."""
    name: str = backend.get_error().name
    # `nccl2` has an error too once the program has aborted it, and then no communicator.
    return None if name == "SUCCESS" or _communicator_of(backend) == 0 else name


def new_nccl_backend(
    store: Store, rank: int, ranks: Sequence[int], name: str, seconds: float, has_pairs: bool
) -> Backend:
    """Of the default group's kind. NCCL connects, and takes GPU memory, on the first call.

    `nccl2` needs all members for that, even in a `send`. So if the group `has_pairs` that may talk without the others,
    it connects here, like those of torch's `new_group`.
    """
    default = dist.group.WORLD
    model = default and backend_for(default, "cuda")
    kind: Any = type(model) if model is not None and is_nccl(model) else native_c10d.ProcessGroupNCCL
    settings = native_c10d.ProcessGroupNCCL.Options()
    settings._timeout = timedelta(seconds=seconds)
    settings.global_ranks_in_group = list(ranks)
    settings.group_name = name
    device = default and default.bound_device_id
    # In 2.15 the old backend shares these options. In 2.14 `nccl2` has neither that one nor a device.
    if kind.__name__ == "ProcessGroupNCCL" or not hasattr(settings, "lazy_init"):
        return kind(store, rank, len(ranks), settings)
    settings.lazy_init = not (has_pairs and device)
    return kind(store, rank, len(ranks), settings, device)


def bind_to_device(group: ProcessGroup, device: torch.device | None = None) -> None:
    """Until `nccl2` has connected, it guesses its GPU from its rank. Without `device`, it gets the current one."""
    if dist.group.WORLD is not None and dist.group.WORLD.bound_device_id is not None:
        return
    for backend in nccl_backends_of([group]):
        if getattr(backend.options, "lazy_init", False) and not _communicator_of(backend):
            device = device or torch.device("cuda", torch.cuda.current_device())
            group.bound_device_id = backend.bound_device_id = device


def batches_with_single_messages(group: ProcessGroup) -> bool:
    """Whether a batch of messages can pair with a plain `send`. Elsewhere the two may be on different communicators."""
    is_eager_world = group is dist.group.WORLD and group.bound_device_id is not None and torch.__version__ >= "2.10"
    names = {backend.name() for backend in nccl_backends_of([group])}
    return "nccl2" in names or ("nccl" in names and is_eager_world)


def abort_nccl(backend: Backend) -> None:
    """End the backend's kernels, as if they had succeeded. Blocks until those of all other backends have ended too."""
    # A second thread could use the communicator after the first has freed it.
    with _aborting.setdefault(backend, threading.Lock()):
        # In `nccl2`, groups that were split from one share a mutex, which `abort` holds while it waits for the GPU.
        # So it would keep out the very abort that it waits for. Revoking stops the kernels without that mutex.
        if (communicator := _communicator_of(backend)) and (revoke := loaded_function("ncclCommRevoke")):
            revoke(ctypes.c_void_p(communicator), 0)
        backend.abort()


def _communicator_of(backend: Backend) -> int | None:
    """Its address, 0 if it has none, or None if the backend does not tell. The old one would wait with the GIL."""
    return None if backend.name() == "nccl" else getattr(backend, "comm_ptr", None)
