"""`data_parallel`: DDP averages over one axis of the mesh, and the samplers shard by it."""

import functools
import sys
import weakref
from typing import Any

from torch.nn import Module

from fabric_pg import _compat
from fabric_pg._lightning.attachable import Attachable
from fabric_pg._lightning.hook import Hook, name_swapped
from fabric_pg._ops.channel import Channel

_SAMPLER_ARGUMENTS = "distributed_sampler_kwargs"
# By strategy, and not on it, where it would end up in saved models.
_SHARDING: "weakref.WeakKeyDictionary[Any, Attachable]" = weakref.WeakKeyDictionary()


def require_ddp(collective: Attachable, strategy: Any) -> None:
    if (axis := collective._settings.data_parallel) is None:
        return
    if not hasattr(strategy, "_ddp_kwargs") or "DeepSpeed" in type(strategy).__name__:
        raise ValueError(
            f"`data_parallel` is for DDP, and the strategy is {type(strategy).__name__}. Leave it out, and shard the "
            f"model on `collective.device_mesh[{axis!r}]`."
        )
    if any(strategy._ddp_kwargs.get(name) is not None for name in ("process_group", "device_mesh")):
        raise ValueError("`data_parallel` and the strategy's `process_group` or `device_mesh` both choose DDP's group.")


def shard_samplers(collective: Attachable, strategy: Any) -> None:
    """Lightning asks a property, which only the class can override. For other instances it stays as it was."""
    _SHARDING.pop(strategy, None)
    if collective._settings.data_parallel is None and collective._lineage is None:
        return
    _SHARDING[strategy] = collective
    original = getattr(type(strategy), _SAMPLER_ARGUMENTS)
    if not isinstance(original, _SamplerArguments):
        setattr(type(strategy), _SAMPLER_ARGUMENTS, _SamplerArguments(functools.partial(_ask, original)))


def ddp_arguments(collective: Attachable) -> dict[str, Any]:
    channel = _axis(collective)
    return {} if channel is None else {"process_group": channel.hand_out_process_group()}


class EvaluationSetUp(Hook):
    """Outside `fit`, a Trainer would give all ranks the weights of rank 0, and so overwrite the other shards."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (channel := _axis(self._collective)) is None:
            return self._original(*args, **kwargs)

        def broadcast_weights(module: Module) -> None:
            _compat.broadcast_weights(module, channel.hand_out_process_group())

        ddp = next(
            it for it in type(self._target).__mro__ if hasattr(sys.modules[it.__module__], "_sync_module_states")
        )
        with name_swapped(ddp.__module__, "_sync_module_states", broadcast_weights):
            return self._original(*args, **kwargs)


class _SamplerArguments(property):
    pass


def _ask(original: property, strategy: Any) -> Any:
    arguments, collective = original.__get__(strategy), _SHARDING.get(strategy)
    if collective is None:
        return arguments
    if (channel := _axis(collective)) is None:
        # Lightning counts nodes and devices, some of which a recovery may have lost.
        return {**arguments, "num_replicas": strategy.world_size} if "num_replicas" in (arguments or ()) else arguments
    return {**arguments, "num_replicas": channel.members.size, "rank": channel.members.index}


def _axis(collective: Attachable) -> Channel | None:
    axis, session = collective._settings.data_parallel, collective._session
    return None if axis is None or session is None or session.job.size == 1 else session.channel(axis)
