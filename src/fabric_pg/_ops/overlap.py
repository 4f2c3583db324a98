"""Whether tensors have memory in common."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class _Layout(NamedTuple):
    """Of a tensor's bytes."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def any_overlap(tensors: Sequence[Tensor]) -> bool:
    runs: list[list[Tensor]] = []
    end = 0
    for tensor in sorted((it for it in tensors if it.numel()), key=Tensor.data_ptr):
        if tensor.data_ptr() >= end:
            runs.append([])
        runs[-1].append(tensor)
        end = max(end, _end(tensor))
    # Tensors that reach into each other may only interleave, like the columns of a matrix.
    return any(
        _collide(tuple(_layout(it, run[0].data_ptr()) for it in run), max(map(_end, run)) - run[0].data_ptr())
        for run in runs
        if len(run) > 1
    )


def _end(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.data_ptr() + tensor.nbytes
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def _layout(tensor: Tensor, origin: int) -> _Layout:
    size = tensor.element_size()
    return _Layout(tensor.data_ptr() - origin, (*tensor.shape, size), (*(it * size for it in tensor.stride()), 1))


@functools.lru_cache(maxsize=256)
def _collide(layouts: tuple[_Layout, ...], length: int) -> bool:
    taken = torch.zeros(length, dtype=torch.bool, device="cpu")
    for layout in layouts:
        if (own := taken.as_strided(layout.shape, layout.strides, layout.offset)).any():
            return True
        own.fill_(True)
    return False
