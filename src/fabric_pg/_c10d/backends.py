"""Building and inspecting torch's native Gloo and NCCL backends."""

import contextlib
import ctypes
import re
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.utils
from torch._C import _distributed_c10d
from torch.distributed import ProcessGroup, ReduceOp, Store

from fabric_pg._compat import CPU, CUDA

# torch's stubs leave out most of these two modules.
native_c10d: Any = _distributed_c10d
distributed_c10d: Any = dist.distributed_c10d

Backend = Any
GlooDevice = Any
NativeWork = Any
HAS_LAZY_GLOO = "lazy_init" in native_c10d.ProcessGroupGloo.create_device.__doc__
NCCL_NAMES = ("nccl", "nccl2", "nccl-lazy", "nccl-legacy")
_BROKEN_CONNECTION = re.compile(
    r"gloo/transport/|Application timeout caused pair closure|NCCL.*abort|remote process exited|ncclRemoteError"
    r"|NCCL Async Error|NCCL operation (failed|timed out)",
    re.IGNORECASE,
)

REDUCE_OPS: dict[str, Any] = {
    "sum": ReduceOp.SUM,
    "mean": ReduceOp.AVG,
    "prod": ReduceOp.PRODUCT,
    "min": ReduceOp.MIN,
    "max": ReduceOp.MAX,
    "band": ReduceOp.BAND,
    "bor": ReduceOp.BOR,
    "bxor": ReduceOp.BXOR,
}


def options(operation: str, **fields: Any) -> Any:
    """The options of a native operation: `options("Reduce", rootRank=0)` gives a `ReduceOptions`."""
    result = getattr(native_c10d, f"{operation}Options")()
    for field, value in fields.items():
        setattr(result, field, value)
    return result


def library_exports(symbol: str) -> bool:
    """Whether torch's main library, which is already loaded, has this C++ symbol."""
    for path in Path(torch.__file__).with_name("lib").glob("*torch_cpu.*"):
        with contextlib.suppress(OSError):
            return hasattr(ctypes.CDLL(str(path)), symbol)
    return False


def new_gloo_device(address: str = "", interface: str = "", lazy: bool = False) -> GlooDevice:
    extra = {"lazy_init": lazy} if HAS_LAZY_GLOO else {}
    return native_c10d.ProcessGroupGloo.create_device(hostname=address, interface=interface, **extra)


def probe_gloo_transport() -> str:
    """The error, which tells the process's transport. If it has none yet, torch now reads its variable."""
    try:
        new_gloo_device(interface="no such interface", lazy=True)
    except RuntimeError as error:
        return str(error)
    return ""


def new_gloo_backend(
    store: Store, rank: int, size: int, devices: Sequence[GlooDevice], seconds: float, **fields: Any
) -> Backend:
    """Blocks until all members have connected."""
    return native_c10d.ProcessGroupGloo(store, rank, size, gloo_options(devices, seconds, **fields))


def gloo_options(devices: Sequence[GlooDevice], seconds: float, **fields: Any) -> Any:
    settings = native_c10d.ProcessGroupGloo._Options()
    settings._devices = list(devices)
    settings._threads = 2 * len(devices)
    settings._timeout = timedelta(seconds=seconds)
    for field, value in fields.items():
        setattr(settings, field, value)
    return settings


def set_gloo_timeout(backend: Backend, seconds: float) -> None:
    backend._set_default_timeout(timedelta(seconds=seconds))


def new_process_group(store: Store, backend: Backend, name: str, description: str) -> ProcessGroup:
    group: Any = ProcessGroup(store, backend.rank(), backend.size())
    kind = ProcessGroup.BackendType.GLOO if is_gloo(backend) else ProcessGroup.BackendType.NCCL
    group._set_default_backend(kind)
    # A backend gets its group's, and `nccl2` would otherwise guess one from its rank.
    group.bound_device_id = None if is_gloo(backend) else backend.bound_device_id
    for device in (CPU, CUDA) if is_gloo(backend) else (CUDA,):
        group._register_backend(device, kind, backend)
    group._set_group_name(name)
    group._set_group_desc(description)
    return group  # type: ignore[no-any-return]


def backends_of(group: ProcessGroup) -> list[Backend]:
    """The distinct backends behind a group, without the wrapper of `TORCH_DISTRIBUTED_DEBUG=DETAIL`."""
    wrapped = (group._get_backend(device) for device in group._device_types)
    backends = (getattr(backend, "wrapped_pg", backend) for backend in wrapped)
    return list({id(backend): backend for backend in backends}.values())


def backend_for(group: ProcessGroup, device_type: str) -> Backend | None:
    """As in `backends_of`."""
    if not any(device.type == device_type for device in group._device_types):
        return None
    backend = group._get_backend(torch.device(device_type))
    return getattr(backend, "wrapped_pg", backend)


def is_broken_connection(text: str) -> bool:
    """Gloo and `nccl2` raise plain `RuntimeError`s."""
    return bool(_BROKEN_CONNECTION.search(text))


def is_gloo(backend: Backend) -> bool:
    return isinstance(backend, native_c10d.ProcessGroupGloo)


def is_nccl(backend: Backend) -> bool:
    return _name_of(backend) in NCCL_NAMES


def _name_of(backend: Backend) -> str:
    """Not every backend has one."""
    with contextlib.suppress(RuntimeError):
        return str(backend.name())
    return type(backend).__name__


def backend_name(group: ProcessGroup) -> str:
    """'nccl' if that is what the group's CUDA tensors travel by, else 'gloo'."""
    return "nccl" if any(map(is_nccl, backends_of(group))) else "gloo"


def require_known_backend(group: ProcessGroup, device_type: str | None = None) -> None:
    """Of another backend for CUDA tensors we know neither when its calls have ended, nor how to abort them."""
    backend = backend_for(group, "cuda")
    if backend is None or is_gloo(backend) or is_nccl(backend):
        return
    # Such as MPI, which registers for both kinds of device.
    if backend is backend_for(group, "cpu") and (device_type == "cpu" or not torch.cuda.device_count()):
        return
    raise ValueError(
        f"The process group's backend for CUDA tensors is {_name_of(backend)!r}, which fabric_pg can neither watch nor "
        f"abort. Use one of {', '.join(map(repr, ('gloo', *NCCL_NAMES)))}, upgrade fabric-pg, or leave the plugin out."
    )


def gloo_context_count(backend: Backend) -> int:
    return len(backend.options._devices)


def timeout_of(group: ProcessGroup) -> float | None:
    for backend in backends_of(group):
        with contextlib.suppress(AttributeError, RuntimeError):
            return float(backend.options._timeout.total_seconds())
    return None


def broadcast_weights(module: torch.nn.Module, group: ProcessGroup) -> None:
    """From the group's first member, as DDP does."""
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    dist.utils._sync_module_states(module, group, 250 << 20, src=0, params_and_buffers_to_ignore=ignored)


def has_nccl() -> bool:
    # Unlike `is_available`, counting leaves this process free to fork workers that use CUDA.
    return dist.is_nccl_available() and torch.cuda.device_count() > 0


def require_backend(backend: str) -> None:
    if backend == "nccl" and not has_nccl():
        raise ValueError("`backend` is 'nccl', which needs a CUDA GPU and a torch built with NCCL. Use 'gloo'.")
