"""Which tensors a call can read or overwrite. Transports work on raw addresses, so nothing later would notice."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fabric_pg._compat import (
    FORWARD_AD,
    count_dispatch_modes,
    has_tangent,
    is_being_traced,
    is_jit_tracing,
    is_transformed,
    is_zero_tensor,
)
from fabric_pg._ops.overlap import extent, overlaps_itself
from fabric_pg._transports.protocol import spec


def is_bare(tensor: Tensor) -> bool:
    """Whether its values lie in a storage of its own, unlike those of a sparse tensor or of a DTensor."""
    is_exotic = tensor.is_nested or tensor.is_quantized or tensor.is_meta or is_transformed(tensor)
    return tensor.layout is torch.strided and not is_exotic and not _is_wrapper(tensor)


def require_input(argument: str, tensor: Any) -> None:
    if type(tensor) is Tensor and _is_ordinary(tensor):
        return
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"`{argument}` must be a tensor, not {type(tensor).__name__}. "
            "Make one tensor of it, or use `sum`, `mean`, `collect` or `share`."
        )
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"`{argument}` must be a dense tensor. Convert it with `to_dense()` or `dequantize()`.")
    if is_transformed(tensor):
        raise TypeError(f"`{argument}` is inside `vmap` or another `torch.func` transform. Make the call outside it.")
    if tensor.is_meta:
        raise ValueError(f"`{argument}` is on the meta device and has no data. Materialise it first.")
    if _is_wrapper(tensor):
        raise TypeError(
            f"`{argument}` is a {type(tensor).__name__}, which has no plain data of its own. "
            "Pass the tensor inside, such as `to_local()` of a DTensor."
        )
    require_no_tangent(argument, tensor)
    require_untraced(argument)
    require_storage(argument, tensor)


def require_no_tangent(argument: str, tensor: Tensor) -> None:
    if has_tangent(tensor):
        raise TypeError(
            f"`{argument}` is a dual tensor of forward-mode AD, and its tangent would be lost. "
            "Pass the primal and the tangent of `unpack_dual` as two tensors."
        )


def require_untraced(argument: str) -> None:
    if is_being_traced():
        raise TypeError(
            f"`{argument}` is being traced by `torch.jit.trace` or `make_fx`, and the trace would leave this call out. "
            "Make the call outside the traced function, or use `torch.compile`."
        )


def require_storage(argument: str, tensor: Tensor) -> None:
    needed = tensor.storage_offset() * tensor.element_size() + extent(tensor)
    if tensor.numel() and (available := tensor.untyped_storage().nbytes()) < needed:
        # The same type as torch's own error for such a tensor.
        raise RuntimeError(
            f"`{argument}` is out of bounds of its storage, which has {available} of the {needed} bytes that it needs. "
            "Was the storage freed or resized, as FSDP does with a parameter outside its forward pass?"
        )


def require_output(argument: str, tensor: Any) -> None:
    require_input(argument, tensor)
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"`{argument}` requires grad, and this call would overwrite it without recording a gradient. "
            "`sum`, `mean`, `cat`, `stack` and `share` do record one. Or pass `tensor.detach().clone()`, or call "
            "under `torch.no_grad()`."
        )
    if is_zero_tensor(tensor):
        raise ValueError(
            f"`{argument}` is one of autograd's immutable zero tensors, so it cannot hold a result. "
            "Pass `tensor.clone()`."
        )
    if overlaps_itself(tensor):
        raise ValueError(
            f"`{argument}` has elements that share memory, as after `expand()`, so it cannot hold a result. "
            "Pass `tensor.clone()`."
        )


def require_each(check: Callable[[str, Any], None], argument: str, tensors: Sequence[Any]) -> None:
    for index, tensor in enumerate(tensors):
        check(f"{argument}[{index}]", tensor)


def require_alike(argument: str, tensor: Tensor, model_argument: str, model: Tensor) -> None:
    if spec(tensor) != spec(model):
        raise ValueError(
            f"`{argument}` is {spec(tensor)}, but `{model_argument}` is {spec(model)}. "
            "Give them the same dtype and shape."
        )


def _is_ordinary(tensor: Tensor) -> bool:
    """The quick test that most tensors pass. A dict may hold thousands."""
    if FORWARD_AD._current_level >= 0 or is_jit_tracing() or count_dispatch_modes():
        return False
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return False
    if is_transformed(tensor) or not tensor.is_contiguous():
        return False
    return tensor.storage_offset() * tensor.itemsize + tensor.nbytes <= tensor.untyped_storage().nbytes()


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
