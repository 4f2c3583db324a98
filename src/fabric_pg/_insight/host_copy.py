"""Brings a few numbers from the GPU without waiting for it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fabric_pg._compat import CPU
from fabric_pg._transports.nccl import StreamEvent


class HostCopy:
    """The values of some scalar tensors, once the current stream has come to them. For the program's threads."""

    def __init__(self, scalars: Sequence[Tensor]) -> None:
        device = next((one.device for one in scalars if not one.is_cpu), CPU)
        # Until the copy is over, their memory must not go to another stream.
        self._row = torch.stack([one if one.device == device else one.to(device, non_blocking=True) for one in scalars])
        self._values = self._row.to(CPU, non_blocking=self._row.is_cuda)
        self._end = StreamEvent(device) if self._row.is_cuda else None

    def poll(self, seconds: float) -> bool:
        return self._end is None or self._end.poll(seconds)

    def values(self) -> list[Any]:
        return self._values.tolist()
