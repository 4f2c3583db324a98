"""The private parts of torch that concern tensors, autograd and the compiler. `_c10d/` has the distributed ones."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.autograd.forward_ad

F = TypeVar("F", bound=Callable[..., Any])


TORCH_VERSION = str(torch.__version__)

CPU = torch.device("cpu")
CUDA = torch.device("cuda")


def not_compiled(function: F) -> F:
    """`torch.compile` breaks its graph at this function, and runs it as it is."""
    return cast(F, torch.compiler.disable(function))


def skip_frame(function: F) -> F:
    """Keeps `torch.compile` out of this function's own code, without a wrapper around it."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


# Swaps the function that Dynamo calls for each new frame of this thread. None turns it off.
set_compiler: Callable[[Any], Any] = torch._C._dynamo.eval_frame.set_eval_frame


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
without_torch_function: Callable[[], contextlib.AbstractContextManager[None]] = torch._C.DisableTorchFunction

# `torch.inference_mode` without its Python wrapper, which costs several times as much.
inference_mode: Callable[[], contextlib.AbstractContextManager[None]] = functools.partial(torch._C._InferenceMode, True)


def flatten(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """One row of all their values. That of one tensor may be a view."""
    return cast(torch.Tensor, torch._utils._flatten_dense_tensors(tensors))


# Its `_is_profiler_enabled` is read in place, because a function call would slow down the smallest collectives.
PROFILER = torch.autograd.profiler


def is_observed() -> bool:
    """Whether a profiler or a mode, such as `CommDebugMode`, is watching the operators."""
    return PROFILER._is_profiler_enabled or count_dispatch_modes() > 0 or torch._C._is_torch_function_mode_enabled()


# Lets autograd refuse a backward pass that needs these tensors' old values.
mark_written: Callable[[Sequence[torch.Tensor]], None] = torch._C._increment_version


def is_amid_backward() -> bool:
    """Whether a backward pass runs on this thread, and has not yet come to its final callbacks."""
    return torch._C._current_autograd_node() is not None


# Tells one backward pass of this thread from the next. Outside any it is -1.
backward_pass_id: Callable[[], int] = torch._C._current_graph_task_id


def is_in_backward() -> bool:
    return backward_pass_id() != -1


def run_after_backward(callback: Callable[[], None]) -> None:
    """Queue it behind the backward pass that is running on this thread. Without one, it never runs."""
    if is_in_backward():
        torch.autograd.Variable._execution_engine.queue_callback(callback)


_plain_keys: dict[int, bool] = {}


def has_plain_keys(tensor: torch.Tensor) -> bool:
    """Whether it is a dense tensor on the CPU or on CUDA, with no lazy negation and no transform around it."""
    if (keys := torch._C._dispatch_keys(tensor).raw_repr()) not in _plain_keys:
        is_dense = (tensor.is_cpu or tensor.is_cuda) and tensor.layout is torch.strided and not tensor.is_quantized
        is_lazy = tensor.is_neg() or tensor.is_conj() or is_zero_tensor(tensor) or torch._is_functional_tensor(tensor)
        _plain_keys[keys] = is_dense and not (is_lazy or tensor.is_nested or is_transformed(tensor))
    return _plain_keys[keys]


def largest_magnitudes(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """One scalar for each, in a few kernels for all. A NaN wins."""
    return torch._foreach_norm(tensors, math.inf)


def version_of(tensor: torch.Tensor) -> int:
    """Goes up with each change in place."""
    return tensor._version


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_on_default_stream(device: torch.device) -> bool:
    """`current_stream` takes ten times as long."""
    return device.type == "cuda" and not torch._C._cuda_getCurrentRawStream(device.index)
