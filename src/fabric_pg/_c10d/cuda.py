"""Using CUDA from a thread of ours, beside the program's."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

T = TypeVar("T")

# `cudaStreamCaptureModeRelaxed`
_RELAXED = 2


@functools.cache
def loaded_function(name: str) -> Any:
    """A C function of the CUDA runtime or the NCCL that torch uses, or None. A preloaded library comes first."""
    return getattr(ctypes.CDLL(None), name, None) or getattr(ctypes.CDLL(torch._C.__file__), name, None)


def is_capturing() -> bool:
    """Whether this thread's kernels go into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def launches_with_the_gil() -> bool:
    """Whether `torch.compile` has made kernels. Its static launcher, unlike torch's operators, may keep the GIL."""
    cache = sys.modules.get("torch._inductor.codecache")
    return bool(getattr(getattr(cache, "PyCodeCache", None), "modules", None))


@contextlib.contextmanager
def beside_graph_capture() -> Iterator[None]:
    """By default, this thread's query would spoil a CUDA graph that another is capturing. torch has no call for it."""
    # ROCm has another name for it.
    exchange, mode = loaded_function("cudaThreadExchangeStreamCaptureMode") or id, ctypes.c_int(_RELAXED)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


def device_error(device: torch.device) -> RuntimeError | None:
    """An error that lasts, such as a device-side assert. Call it on a thread of ours, whose GPU it sets."""
    try:
        with beside_graph_capture():
            torch.cuda.set_device(device)
            torch.cuda.current_stream(device).record_event().query()
    except RuntimeError as error:
        return error
    return None


def is_device_error(error: BaseException) -> bool:
    """Running out of memory has another text, and leaves the GPU usable."""
    return (
        isinstance(error, RuntimeError) and str(error).startswith("CUDA error: ") and "out of memory" not in str(error)
    )


def as_on_this_thread(function: Callable[[], T], device: torch.device | None) -> Callable[[], T]:
    """For a new thread, which would start on GPU 0, on its default stream, and with autograd on."""
    stream = torch.cuda.current_stream(device) if device is not None and torch.cuda.is_initialized() else None
    is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    excluded_keys = torch._C._dispatch_tls_local_exclude_set()

    def run() -> T:
        if stream is not None:
            # A context manager would go back to GPU 0, and open a context on it.
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        with (
            torch.inference_mode(is_inference),
            torch.set_grad_enabled(has_grad),
            torch._C._ExcludeDispatchKeyGuard(excluded_keys),
        ):
            return function()

    return run
