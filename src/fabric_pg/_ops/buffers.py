"""From the user's tensors, of any stride and device, to the flat buffers that transports take, and back."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fabric_pg._comm.plan import Finish
from fabric_pg._compat import is_zero_tensor
from fabric_pg._ops.overlap import reach_into_each_other
from fabric_pg._transports.pieces import as_bytes
from fabric_pg._transports.protocol import spec

T = TypeVar("T")


def specs(tensors: Iterable[Tensor]) -> str:
    each = [spec(tensor) for tensor in tensors]
    return each[0] if len(set(each)) == 1 else " + ".join(each)


def is_dense(tensor: Tensor) -> bool:
    """Whether its memory holds its values as they are, in order."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor))


def flat(tensor: Tensor) -> Tensor:
    """The values in one row. Shares the tensor's memory where it can."""
    dense = tensor if is_dense(tensor) else tensor.clone(memory_format=torch.contiguous_format)
    # Not `view`: a tensor of one element is contiguous whatever its stride.
    return dense.as_strided((dense.numel(),), (1,))


class Staging:
    """The buffers of one call, on the device of its transport. Use it in inference mode."""

    def __init__(self, device: torch.device, outputs: Sequence[Tensor] = ()) -> None:
        self.device = device
        self._outputs = outputs
        self._copies: list[tuple[Tensor, Callable[[], Tensor]]] = []
        for tensor in outputs:
            if tensor.is_cuda and tensor.device != device:
                # The copy back may run on another thread, and so on another stream.
                torch.cuda.current_stream(tensor.device).synchronize()

    def values(self, tensor: Tensor) -> Tensor:
        return flat(tensor if tensor.device == self.device else tensor.to(self.device))

    def is_written(self, buffer: Tensor) -> bool:
        """Whether writing an output could change it."""
        return any(reach_into_each_other(buffer, output) for output in self._outputs)

    def to_send(self, tensor: Tensor) -> Tensor:
        buffer = as_bytes(self.values(tensor))
        return buffer.clone() if self.is_written(buffer) else buffer

    def to_fill(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device and is_dense(tensor):
            return as_bytes(flat(tensor))
        buffer = torch.empty(tensor.numel(), dtype=tensor.dtype, device=self.device)
        self.copy_later(tensor, lambda: buffer)
        return as_bytes(buffer)

    def copy_later(self, tensor: Tensor, values: Callable[[], Tensor]) -> None:
        self._copies.append((tensor, values))

    def returning(self, result: T) -> "Finish[T]":
        return Finish(result, self._outputs, self._copies)
