"""What a `DistributedDataParallel` keeps the same on all its ranks."""

from torch import Tensor
from torch.nn import Parameter
from torch.nn.parallel import DistributedDataParallel


def replicated_parameters(model: DistributedDataParallel) -> list[tuple[str, Tensor]]:
    """Without those that it was told to ignore, or that are sharded."""
    named = model.module.named_parameters()
    return [(name, one) for name, one in named if name not in model.parameters_to_ignore and is_whole(one)]


def layout(model: DistributedDataParallel) -> list[str]:
    """The names of its parameters and buffers, in the order by which it pairs them between ranks."""
    named = [*model.module.named_parameters(), *model.module.named_buffers()]
    return [name for name, _ in named if name not in model.parameters_to_ignore]


def is_whole(parameter: Tensor) -> bool:
    """A subclass may be a DTensor, or have no values yet. Megatron marks its shards with an attribute."""
    is_plain = type(parameter) in (Parameter, Tensor) and not (parameter.is_meta or parameter.is_sparse)
    return is_plain and not getattr(parameter, "tensor_model_parallel", False)
