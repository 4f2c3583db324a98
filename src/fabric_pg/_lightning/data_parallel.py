"""`data_parallel`: DDP averages over one axis of the mesh, and the samplers shard by it."""

import contextlib
import functools
import sys
import weakref
from typing import Any

from fabric_pg._c10d.backends import broadcast_weights
from fabric_pg._comm.communicator import Communicator
from fabric_pg._lightning.hook import Hook, internal
from fabric_pg._patches.table import Patch, look_up
from fabric_pg._runtime.runtime import Runtime

# By strategy, and not on it, where it would end up in saved models.
_sharded: "weakref.WeakKeyDictionary[Any, Runtime]" = weakref.WeakKeyDictionary()
# By strategy class, the way to undo its patch.
_patched: dict[type, contextlib.ExitStack] = {}


def require_ddp(runtime: Runtime, strategy: Any) -> None:
    if (axis := runtime.settings.data_parallel) is None:
        return
    arguments = getattr(strategy, Patch.DDP_ARGUMENTS.attribute, None)
    if arguments is None or "DeepSpeed" in type(strategy).__name__:
        raise ValueError(
            f"`data_parallel` is for DDP, and the strategy is {type(strategy).__name__}. Leave it out, and shard the "
            f"model on `collective.device_mesh[{axis!r}]`."
        )
    if any(arguments.get(name) is not None for name in ("process_group", "device_mesh")):
        raise ValueError("`data_parallel` and the strategy's `process_group` or `device_mesh` both choose DDP's group.")


def ddp_arguments(runtime: Runtime) -> dict[str, Any]:
    comm = _axis(runtime)
    return {} if comm is None else {"process_group": comm.expose_process_group()}


def setup(hook: Hook, *args: Any, **kwargs: Any) -> Any:
    """Outside `fit`, a Trainer would give all ranks the weights of rank 0, and so overwrite the other shards."""
    if (comm := _axis(hook.runtime)) is None:
        return hook.original(*args, **kwargs)
    patch, modules = Patch.SYNC_MODULE_STATES, (sys.modules[base.__module__] for base in type(hook.target).__mro__)
    home = next((module for module in modules if hasattr(module, patch.attribute)), None)
    with patch.installed(
        home or internal(hook.owner, "strategies.ddp"),
        lambda module: broadcast_weights(module, comm.expose_process_group()),
    ):
        return hook.original(*args, **kwargs)


def shard_samplers(runtime: Runtime, strategy: Any) -> None:
    """Lightning asks a property, which only the class can override. For other instances it stays as it was."""
    _sharded.pop(strategy, None)
    if runtime.settings.data_parallel is None and runtime.membership is None:
        return
    _sharded[strategy], kind = runtime, type(strategy)
    if kind not in _patched:
        original = look_up("lightning", kind, Patch.SAMPLER_ARGUMENTS.attribute)
        _patched[kind] = undo = contextlib.ExitStack()
        undo.enter_context(Patch.SAMPLER_ARGUMENTS.installed(kind, property(functools.partial(_arguments, original))))
    weakref.finalize(strategy, _undo_if_unused, kind).atexit = False


def _undo_if_unused(kind: type) -> None:
    if kind in _patched and not any(type(strategy) is kind for strategy in list(_sharded)):
        _patched.pop(kind).close()


def _arguments(original: property, strategy: Any) -> Any:
    arguments, runtime = original.__get__(strategy), _sharded.get(strategy)
    # A model-parallel strategy goes by its own mesh.
    if runtime is None or hasattr(strategy, Patch.DEVICE_MESH.attribute):
        return arguments
    if (comm := _axis(runtime)) is None:
        # Lightning counts nodes and devices, some of which a recovery may have lost.
        return {**arguments, "num_replicas": strategy.world_size} if "num_replicas" in (arguments or ()) else arguments
    return {**arguments, "num_replicas": comm.members.size, "rank": comm.members.index}


def _axis(runtime: Runtime) -> Communicator | None:
    axis = runtime.settings.data_parallel
    return None if axis is None or runtime.size == 1 else runtime.groups.get(axis)
