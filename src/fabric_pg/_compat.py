"""Every private name of torch that the package uses."""

import contextlib
import functools
import mmap
import os
import pickle
import socket
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.autograd.forward_ad
import torch.distributed as dist
import torch.distributed.utils
from torch._C import _distributed_c10d
from torch.distributed import ProcessGroup, Store

# torch's stubs leave out most of these two modules.
_native: Any = _distributed_c10d
_c10d: Any = dist.distributed_c10d

F = TypeVar("F", bound=Callable[..., Any])

Backend = Any
GlooDevice = Any
NativeWork = Any

TORCH_VERSION = str(torch.__version__)
HAS_LAZY_GLOO = "lazy_init" in _native.ProcessGroupGloo.create_device.__doc__
HAS_GLOO_RECORDER = hasattr(_native, "_dump_fr_trace")

CPU = torch.device("cpu")
CUDA = torch.device("cuda")
# Holds the frames that `not_compiled` puts between ours.
DYNAMO_FOLDER = os.path.join(os.path.dirname(torch.__file__), "_dynamo")
# A thread that stands still in one of these files waits for other ranks.
_TORCH_FILES = ("distributed/distributed_c10d.py", "distributed/utils.py", "nn/parallel/distributed.py")
FILES_THAT_WAIT = (__file__, *(os.path.join("torch", *path.split("/")) for path in _TORCH_FILES))
FILE_OF_BACKWARD = os.path.join("torch", "autograd", "graph.py")
# The methods of DDP that communicate during the forward pass.
DDP_FORWARD_STEPS = ("_pre_forward", "_post_forward")
DDP_BUFFER_BROADCAST = "_distributed_broadcast_coalesced"


def not_compiled(function: F) -> F:
    """`torch.compile` breaks its graph at this function, and runs it as it is."""
    return cast(F, torch.compiler.disable(function))


def skip_frame(function: F) -> F:
    """Keeps `torch.compile` out of this function's own code, without a wrapper around it."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a stand-in of `torch.vmap` or `torch.func.grad`."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is one of autograd's constant zeros, which have no memory."""
    return tensor._is_zerotensor()


def has_tangent(tensor: torch.Tensor) -> bool:
    return FORWARD_AD._current_level >= 0 and FORWARD_AD.unpack_dual(tensor).tangent is not None


def is_being_traced() -> bool:
    """Whether `torch.jit.trace` or `make_fx` is recording the operators of this thread."""
    return is_jit_tracing() or (count_dispatch_modes() > 0 and torch._C._get_dispatch_mode(_PROXY_MODE) is not None)


_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY
FORWARD_AD: Any = torch.autograd.forward_ad
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
without_autocast: Callable[[], contextlib.AbstractContextManager[None]] = torch._C._DisableAutocast

# `torch.inference_mode` without its Python wrapper, which costs several times as much.
inference_mode: Callable[[], contextlib.AbstractContextManager[None]] = functools.partial(torch._C._InferenceMode, True)


def flatten(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """One row of all their values. That of one tensor may be a view."""
    return cast(torch.Tensor, torch._utils._flatten_dense_tensors(tensors))


def broadcast_weights(module: torch.nn.Module, group: ProcessGroup) -> None:
    """From the group's first member, as DDP does."""
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    dist.utils._sync_module_states(module, group, 250 << 20, src=0, params_and_buffers_to_ignore=ignored)


# For the one place that has no time to call `is_profiling`.
PROFILER = torch.autograd.profiler


def is_profiling() -> bool:
    return bool(PROFILER._is_profiler_enabled)


def is_observed() -> bool:
    """Whether a profiler or a mode, such as `CommDebugMode`, is watching the operators of this thread."""
    return torch.autograd._profiler_enabled() or count_dispatch_modes() > 0  # type: ignore[attr-defined]


# Lets autograd refuse a backward pass that needs these tensors' old values.
mark_written: Callable[[Sequence[torch.Tensor]], None] = torch._C._increment_version


def work_behind(future: torch.futures.Future[Any]) -> NativeWork:
    return _native._create_work_from_future(future)


def is_amid_backward() -> bool:
    """Whether a backward pass runs on this thread, and has not yet come to its final callbacks."""
    return torch._C._current_autograd_node() is not None


def run_after_backward(callback: Callable[[], None]) -> None:
    """Queue it behind the backward pass that is running on this thread. Without one, it never runs."""
    if torch._C._current_graph_task_id() != -1:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def send_gradients_through(ddp: Any, group: ProcessGroup) -> None:
    ddp.reducer._update_process_group(group)


def options(operation: str, **fields: Any) -> Any:
    """The options of a native operation: `options("Reduce", rootRank=0)` gives a `ReduceOptions`."""
    result = getattr(_native, f"{operation}Options")()
    for field, value in fields.items():
        setattr(result, field, value)
    return result


def library_holds(text: bytes) -> bool:
    """Whether torch's main library has this text in it. True if it cannot be read."""
    for path in Path(torch.__file__).with_name("lib").glob("*torch_cpu.*"):
        if path.suffix in (".so", ".dylib", ".dll"):
            with (
                contextlib.suppress(OSError),
                path.open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
            ):
                return content.find(text) != -1
    return True


def new_gloo_device(address: str = "", interface: str = "", lazy: bool = False) -> GlooDevice:
    extra = {"lazy_init": lazy} if HAS_LAZY_GLOO else {}
    return _native.ProcessGroupGloo.create_device(hostname=address, interface=interface, **extra)


def ask_for_impossible_gloo_device() -> str:
    """The error, which tells the process's transport. If it has none yet, torch now reads its variable."""
    try:
        new_gloo_device(interface="no such interface", lazy=True)
    except RuntimeError as error:
        return str(error)
    return ""


def new_gloo_backend(store: Store, rank: int, size: int, devices: Sequence[GlooDevice], seconds: float) -> Backend:
    """Blocks until all members have connected."""
    return _native.ProcessGroupGloo(store, rank, size, _gloo_options(devices, seconds))


def _gloo_options(devices: Sequence[GlooDevice], seconds: float, **fields: Any) -> Any:
    settings = _native.ProcessGroupGloo._Options()
    settings._devices = list(devices)
    settings._threads = 2 * len(devices)
    settings._timeout = timedelta(seconds=seconds)
    for field, value in fields.items():
        setattr(settings, field, value)
    return settings


class GlooRequest(NamedTuple):
    """A Gloo backend that torch is about to make on devices of its own choice."""

    # That of the whole process group.
    store: Store
    rank: int
    size: int
    seconds: float
    # Blocks until all members have connected.
    build: Callable[[Sequence[GlooDevice]], Backend]


@contextlib.contextmanager
def intercepting_gloo(intercept: Callable[[GlooRequest], bool]) -> Iterator[None]:
    """`intercept` returns whether it has built the backend."""
    gloo = _native.ProcessGroupGloo
    stored, original = vars(gloo)["__init__"], gloo.__init__

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        # Only `torch.distributed` itself passes exactly these.
        if len(args) == 3 and "timeout" in kwargs and isinstance(args[0], dist.PrefixStore):
            seconds = kwargs["timeout"].total_seconds()
            fields = {name: value for name, value in kwargs.items() if name != "timeout"}

            def build(devices: Sequence[GlooDevice]) -> Backend:
                original(self, *args, _gloo_options(devices, seconds, **fields))
                return self

            if intercept(GlooRequest(args[0].underlying_store, args[1], args[2], seconds, build)):
                return
        original(self, *args, **kwargs)

    gloo.__init__ = __init__
    try:
        yield
    finally:
        gloo.__init__ = stored


@contextlib.contextmanager
def intercepting_rendezvous(intercept: Callable[[Store, int, int, float], Store]) -> Iterator[None]:
    """`intercept` gets the store, rank, size and timeout of `init_process_group`, and returns the store to use."""
    original = _c10d.rendezvous

    def rendezvous(*args: Any, timeout: timedelta, **kwargs: Any) -> Iterator[tuple[Store, int, int]]:
        for store, rank, size in original(*args, timeout=timeout, **kwargs):
            yield intercept(store, rank, size, timeout.total_seconds()), rank, size

    _c10d.rendezvous = rendezvous
    try:
        yield
    finally:
        _c10d.rendezvous = original


def set_gloo_timeout(backend: Backend, seconds: float) -> None:
    backend._set_default_timeout(timedelta(seconds=seconds))


def new_nccl_backend(store: Store, rank: int, ranks: Sequence[int], name: str, seconds: float) -> Backend:
    """Returns at once. NCCL connects, and takes GPU memory, on the first call."""
    settings = _native.ProcessGroupNCCL.Options()
    settings._timeout = timedelta(seconds=seconds)
    settings.global_ranks_in_group = list(ranks)
    settings.group_name = name
    return _native.ProcessGroupNCCL(store, rank, len(ranks), settings)


def new_process_group(store: Store, backend: Backend, name: str, description: str) -> ProcessGroup:
    group: Any = ProcessGroup(store, backend.rank(), backend.size())
    kind = getattr(ProcessGroup.BackendType, backend.name().upper())
    group._set_default_backend(kind)
    for device in (CPU, CUDA) if is_gloo(backend) else (CUDA,):
        group._register_backend(device, kind, backend)
    group._set_group_name(name)
    group._set_group_desc(description)
    return group  # type: ignore[no-any-return]


def share_backends(group: ProcessGroup, twin: Any) -> None:
    """Make the calls on `twin` go where those on this Gloo group do."""
    twin._set_default_backend(ProcessGroup.BackendType.GLOO)
    for device in group._device_types:
        twin._register_backend(device, ProcessGroup.BackendType.GLOO, group._get_backend(device))


def backends_of(group: ProcessGroup) -> list[Backend]:
    """The distinct backends behind a group, without the wrapper of `TORCH_DISTRIBUTED_DEBUG=DETAIL`."""
    wrapped = (group._get_backend(device) for device in group._device_types)
    backends = (getattr(backend, "wrapped_pg", backend) for backend in wrapped)
    return list({id(backend): backend for backend in backends}.values())


def is_gloo(backend: Backend) -> bool:
    return isinstance(backend, _native.ProcessGroupGloo)


def is_nccl(backend: Backend) -> bool:
    return bool(backend.name() == "nccl")


def backend_name(group: ProcessGroup) -> str:
    """'nccl' if that is what the group's CUDA tensors travel by, else 'gloo'."""
    return "nccl" if any(map(is_nccl, backends_of(group))) else "gloo"


def nccl_error(backend: Backend) -> str | None:
    """What torch's watchdog has found, such as 'TIMEOUT' or 'COMM_ERROR'."""
    name: str = backend.get_error().name
    return None if name == "SUCCESS" else name


def count_calls(backend: Backend) -> int:
    return int(backend._get_sequence_number_for_group())


def recorded_calls() -> list[dict[str, Any]]:
    """The flight recorders' entries, oldest first for each backend."""
    return [entry for record in _flight_records(with_entries=True) for entry in record.get("entries", ())]


def groups_under_way() -> set[tuple[object, ...]]:
    """The backends that may have an unfinished call, each with how far it has come."""
    return {
        (recorder, backend, begun, finished)
        for recorder, record in enumerate(_flight_records(with_entries=False))
        for backend, status in record.get("pg_status", {}).items()
        if (begun := int(status["last_enqueued_collective"])) > (finished := int(status["last_completed_collective"]))
    }


def is_gloo_known_to_be_idle() -> bool:
    """False also if the recorder is missing or switched off."""
    statuses = pickle.loads(_native._dump_fr_trace(False, False, False)).get("pg_status") if HAS_GLOO_RECORDER else None
    return bool(statuses) and not groups_under_way()


def _flight_records(with_entries: bool) -> list[dict[str, Any]]:
    dumps = [getattr(_native, name, None) for name in ("_dump_fr_trace", "_dump_nccl_trace")]
    # Their JSON twins are several times slower. The other arguments ask for no stacks, and for finished calls too.
    return [pickle.loads(dump(with_entries, False, False)) for dump in dumps if dump is not None]


def gloo_context_count(backend: Backend) -> int:
    return len(backend.options._devices)


def sender_of(work: NativeWork) -> int:
    return int(work._source_rank())


def timeout_of(group: ProcessGroup) -> float | None:
    for backend in backends_of(group):
        with contextlib.suppress(AttributeError, RuntimeError):
            return float(backend.options._timeout.total_seconds())
    return None


def serve_store(listener: socket.socket, seconds: float) -> dist.TCPStore:
    """Takes over the socket. On one of its own, torch would listen on all interfaces."""
    host, port = listener.getsockname()[:2]
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timedelta(seconds=seconds),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.8.0a0",
    )


def default_store() -> Store:
    return _c10d._get_default_store()  # type: ignore[no-any-return]


def registered_groups() -> list[ProcessGroup]:
    """All groups in torch's process-wide tables."""
    return list(_c10d._world.pg_map)


def forget_all_groups() -> None:
    """Empty torch's tables, as `destroy_process_group` does. That would shut each backend down, which can hang."""
    world = _c10d._world
    _c10d._update_default_pg(None)
    tables = (world.pg_map, world.pg_names, world.pg_group_ranks, world.pg_backend_config, world.pg_to_tag)
    for table in (*tables, world.tags_to_pg, world.pg_coalesce_state):
        table.clear()
    _native._unregister_all_process_groups()
    world.group_count = 0


def is_registered(group: ProcessGroup) -> bool:
    return group in _c10d._world.pg_map


def register(group: ProcessGroup, store: Store, ranks: Sequence[int]) -> None:
    """Enter a group in torch's tables, where DDP, `DeviceMesh` and `torch.distributed.*` look it up."""
    world, name, backend = _c10d._world, group.group_name, backend_name(group)
    world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    world.pg_names[group] = name
    world.pg_backend_config[group] = str(_c10d.BackendConfig(dist.Backend(backend)))
    world.pg_to_tag[group] = f"ptd:{name}"
    for tag in ("", f"ptd:{name}"):
        world.tags_to_pg.setdefault(tag, []).append(group)
    _native._register_process_group(name, group)
    world.pg_map[group] = (backend, store)


def unregister(group: ProcessGroup) -> None:
    """Undo `register`. Unlike `destroy_process_group`, this never waits for the backend."""
    world = _c10d._world
    if world.pg_map.pop(group, None) is None:
        return
    for table in (world.pg_group_ranks, world.pg_names, world.pg_backend_config):
        del table[group]
    del world.tags_to_pg[world.pg_to_tag.pop(group)]
    world.tags_to_pg[""].remove(group)
    _native._unregister_process_group(group.group_name)
