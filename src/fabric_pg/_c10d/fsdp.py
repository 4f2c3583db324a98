"""The private state of FSDP."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

# The modules in which FSDP 1 and FSDP 2 reduce gradients.
RUNTIME_1 = "torch.distributed.fsdp._runtime_utils"
RUNTIME_2 = "torch.distributed.fsdp._fully_shard._fsdp_param_group"


def gradients_1(state: Any, handle: Any) -> list[tuple[str, Tensor]]:
    """By name, those that FSDP 1 is about to reduce. The names count from the wrapped module."""
    flat = handle.flat_param
    pieces = flat.grad.detach()[: sum(flat._numels_with_padding)].split(flat._numels_with_padding)
    gradients = (piece for piece, is_padding in zip(pieces, flat._is_padding_mask, strict=True) if not is_padding)
    prefix = "" if state._is_root else f"{type(state.module).__name__}: "
    return [(prefix + name, gradient) for name, gradient in zip(flat._fqns, gradients, strict=True)]


def gradients_2(parameters: list[Any], gradients: list[Tensor]) -> list[tuple[str, Tensor]]:
    """By name, those that FSDP 2 is about to reduce."""
    return [(str(one._param_fqn), gradient) for one, gradient in zip(parameters, gradients, strict=True)]


class Shard(NamedTuple):
    """This rank's part of a flattened parameter of FSDP 1."""

    parameter: Tensor
    values: Tensor
    offset: int
    whole: int
    group: Any


def wrappers_1(model: Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [] if fsdp is None else [part for part in model.modules() if isinstance(part, fsdp.FullyShardedDataParallel)]


def shards_1(model: Module) -> Iterator[Shard]:
    for handle in (wrapper._handle for wrapper in wrappers_1(model)):
        if handle is None or not handle.uses_sharded_strategy:
            continue
        flat, group = handle.flat_param, handle.process_group
        # It is set in the first forward pass.
        values = getattr(flat, "_local_shard", flat).detach()
        if flat._params is None:
            yield Shard(flat, values, group.rank() * values.numel(), sum(flat._numels), group)
            continue
        for parameter, info, whole in zip(flat._params, flat._shard_param_infos, flat._numels, strict=True):
            own = values.narrow(0, info.offset_in_shard or 0, info.numel_in_shard or 0)
            yield Shard(parameter, own, info.intra_param_start_idx or 0, whole, group)


def leave_pass(model: Module) -> None:
    """After an exception in a forward or backward pass, FSDP 1 refuses to gather parameters, or keeps stale ones."""
    from torch.distributed.fsdp import FullyShardedDataParallel, _common_utils

    modules: list[Any] = FullyShardedDataParallel.fsdp_modules(model)
    for module in modules:
        module.training_state = _common_utils.TrainingState.IDLE
        if (handle := module._handle) is not None and hasattr(handle.flat_param, "_local_shard"):
            handle._training_state = _common_utils.HandleTrainingState.IDLE
            handle.reshard(True)
            handle._prefetched = False
