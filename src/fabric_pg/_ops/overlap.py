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
    for tensor in sorted((candidate for candidate in tensors if candidate.numel()), key=Tensor.data_ptr):
        if tensor.data_ptr() >= end:
            runs.append([])
        runs[-1].append(tensor)
        end = max(end, _end(tensor))
    # Tensors that reach into each other may only interleave, like the columns of a matrix.
    return any(
        _collide(tuple(_layout(tensor, run[0].data_ptr()) for tensor in run), max(map(_end, run)) - run[0].data_ptr())
        for run in runs
        if len(run) > 1
    )


def overlaps_itself(tensor: Tensor) -> bool:
    """As after `expand` or `unfold`."""
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride <= reach:
            return stride == 0 or _count_places(tensor) < tensor.numel()
        reach += (length - 1) * stride
    return False


def reach_into_each_other(first: Tensor, second: Tensor) -> bool:
    """By address: `from_numpy` and `frombuffer` give the same memory a new storage each time."""
    return first.data_ptr() < _end(second) and second.data_ptr() < _end(first)


def extent(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _end(tensor: Tensor) -> int:
    return tensor.data_ptr() + extent(tensor)


def _count_places(tensor: Tensor) -> int:
    taken = torch.zeros(extent(tensor) // tensor.element_size(), dtype=torch.bool, device="cpu")
    taken.as_strided(tensor.shape, tensor.stride()).fill_(True)
    return int(taken.count_nonzero())


def _layout(tensor: Tensor, origin: int) -> _Layout:
    size = tensor.element_size()
    return _Layout(
        tensor.data_ptr() - origin, (*tensor.shape, size), (*(stride * size for stride in tensor.stride()), 1)
    )


@functools.lru_cache(maxsize=256)
def _collide(layouts: tuple[_Layout, ...], length: int) -> bool:
    taken = torch.zeros(length, dtype=torch.bool, device="cpu")
    for layout in layouts:
        if (own := taken.as_strided(layout.shape, layout.strides, layout.offset)).any():
            return True
        own.fill_(True)
    return False
