"""Objects as bytes, with their tensors on the receiver's device."""

import ctypes
import functools
import io
import pickle
from typing import Any

import torch
from torch import Tensor

from fabric_pg._compat import has_tangent
from fabric_pg._ops.buffers import flat, is_dense
from fabric_pg._ops.validation import is_bare, require_storage, require_untraced

Bytes = bytes | bytearray | memoryview

# All that torch can address.
_GPUS = [f"cuda:{index}" for index in range(128)]


class Pickler(pickle.Pickler):
    """torch's own pickles would hold all of a slice's storage, and open it on the sender's GPU."""

    def __init__(self, obj: Any, argument: str) -> None:
        buffer = io.BytesIO()
        super().__init__(buffer, pickle.HIGHEST_PROTOCOL)
        self.needing_gradients: list[Tensor] = []
        self.has_tangents = False
        try:
            self.dump(obj)
        except Exception as error:
            raise TypeError(f"`{argument}` cannot be pickled: {error}") from error
        self.clear_memo()
        self.data = buffer.getbuffer()

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, Tensor | torch.UntypedStorage):
            return NotImplemented
        if isinstance(obj, Tensor):
            require_untraced("obj")
            if is_bare(obj):
                require_storage("tensor", obj)
            self.needing_gradients += [obj] * obj.requires_grad
            self.has_tangents |= has_tangent(obj)
            if type(obj) is torch.nn.Parameter:
                return NotImplemented
            if type(obj) is Tensor and is_bare(obj) and not vars(obj):
                values = obj if obj.is_cpu and is_dense(obj) else flat(obj.detach().cpu())
                data = bytearray((ctypes.c_char * values.nbytes).from_address(values.data_ptr()))
                return _tensor, (data, str(obj.dtype)[6:], tuple(obj.shape), obj.is_cuda, obj.requires_grad)
        torch.save(obj, saved := io.BytesIO())
        return _saved, (saved.getvalue(),)


def dump(argument: str, obj: Any) -> memoryview:
    return Pickler(obj, argument).data


def own_gpu() -> int | None:
    """Ask on the caller's thread: another one starts on GPU 0."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None


def load(data: Bytes, gpu: int | None) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.gpu = gpu
    return unpickler.load()


class _Unpickler(pickle.Unpickler):
    """Loads a peer's pickle, and puts its CUDA tensors on this rank's GPU."""

    gpu: int | None

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(found, gpu=self.gpu) if module == __name__ else found


def _tensor(
    data: bytearray, dtype: str, shape: tuple[int, ...], was_on_gpu: bool, requires_grad: bool, gpu: int | None
) -> Tensor:
    # Memory of its own, because a tensor on a Python buffer cannot grow.
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    if data:
        ctypes.memmove(tensor.data_ptr(), (ctypes.c_char * tensor.nbytes).from_buffer(data), tensor.nbytes)
    tensor = tensor.cuda(gpu) if was_on_gpu and gpu is not None else tensor
    return tensor.requires_grad_() if requires_grad else tensor


def _saved(data: bytes, gpu: int | None) -> Any:
    # Not a function, with which torch refuses to load subclasses such as DTensor.
    places = dict.fromkeys(_GPUS, "cpu" if gpu is None else f"cuda:{gpu}")
    return torch.load(io.BytesIO(data), map_location=places, weights_only=False)
