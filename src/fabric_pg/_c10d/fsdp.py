"""The private state of the first FSDP."""

from typing import Any

from torch.nn import Module


def leave_pass(model: Module) -> None:
    """After an exception in a forward or backward pass, it refuses to gather its parameters, or keeps stale ones."""
    from torch.distributed.fsdp import FullyShardedDataParallel, _common_utils

    modules: list[Any] = FullyShardedDataParallel.fsdp_modules(model)
    for module in modules:
        module.training_state = _common_utils.TrainingState.IDLE
        if (handle := module._handle) is not None:
            handle._training_state = _common_utils.HandleTrainingState.IDLE
            handle.reshard(True)
            handle._prefetched = False
