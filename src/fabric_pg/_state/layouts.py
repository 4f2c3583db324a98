"""How a tensor is spread over the ranks: the same on several, a shard of a larger one, or not known."""

import math
import sys
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel

from fabric_pg._c10d import fsdp
from fabric_pg._c10d.ddp import replicated_parameters

Shape = tuple[int, ...]
Slices = tuple[slice, ...]


class Box(NamedTuple):
    """The place of a shard in its whole tensor."""

    offsets: Shape
    whole: Shape
    # The lowest of the ranks over which the whole is spread. Others may hold another tensor of the same name.
    family: int

    def overlap(self, shape: Shape, other: "Box", other_shape: Shape) -> tuple[Slices, Slices] | None:
        """What two shards have in common, as slices of this one and of the other. FSDP's padding does not count."""
        own, theirs = [], []
        for at, size, other_at, other_size, limit in zip(
            self.offsets, shape, other.offsets, other_shape, self.whole, strict=True
        ):
            start, stop = max(at, other_at), min(at + size, other_at + other_size, limit)
            if start >= stop:
                return None
            own.append(slice(start - at, stop - at))
            theirs.append(slice(start - other_at, stop - other_at))
        return tuple(own), tuple(theirs)

    def volume(self, shape: Shape) -> int:
        sides = zip(self.offsets, shape, self.whole, strict=True)
        return math.prod(max(min(size, limit - at), 0) for at, size, limit in sides)


class Layout(NamedTuple):
    """What is known of one tensor without looking at its values."""

    # Equal on two ranks only if the values are. Without one, a checksum takes its place.
    mark: str | None = None
    box: Box | None = None


UNKNOWN = Layout()
# By the id of a mesh, since those of two generations compare equal. Finding an offset takes longer than a small copy.
_known: dict[int, dict[Any, Layout]] = {}


def is_dtensor(value: Any) -> bool:
    # Importing it takes a second, and a program that has one has done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_copyable(value: Any) -> bool:
    """Whether it is a tensor of which a copy of this rank's elements says all. Other tensors are pickled."""
    value = local_part(value)
    is_dense = type(value) in (Tensor, Parameter) and value.layout is torch.strided
    return is_dense and not (value.is_meta or value.is_quantized or value.is_nested)


def local_part(tensor: Any) -> Any:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


class Layouts:
    """Those of the parameters of some modules."""

    def __init__(self, modules: Iterable[Module]) -> None:
        self._by_id: dict[int, Layout] = {}
        self._shards: dict[int, Tensor] = {}
        for module in modules:
            for part in module.modules():
                if isinstance(part, DistributedDataParallel):
                    layout = Layout(f"replica of {_lowest_rank(part.process_group)}")
                    self._by_id |= {id(one): layout for _, one in replicated_parameters(part)}
            for shard in fsdp.shards_1(module):
                box = Box((shard.offset,), (shard.whole,), _lowest_rank(shard.group))
                self._by_id[id(shard.parameter)] = _of_shard(box, shard.group.size())
                self._shards[id(shard.parameter)] = shard.values

    def of(self, tensor: Any) -> Layout:
        return _of_dtensor(tensor) if is_dtensor(tensor) else self._by_id.get(id(tensor), UNKNOWN)

    def values_of(self, tensor: Any) -> Any:
        """This rank's own. After a forward pass, a parameter of FSDP 1 may be the gathered one."""
        return self._shards.get(id(tensor), local_part(tensor))

    def of_state(self, tensor: Any, parameter: Tensor) -> Layout:
        """For what an optimizer keeps of a parameter."""
        if is_dtensor(tensor) or is_dtensor(parameter):
            return self.of(tensor)
        layout = self.of(parameter)
        return layout if layout.box is None or tensor.shape == self.values_of(parameter).shape else UNKNOWN


def _lowest_rank(group: Any) -> int:
    return min(dist.get_process_group_ranks(group))


def _of_shard(box: Box, ranks: int) -> Layout:
    """Ranks outside its family may hold the same values, which only a checksum shows."""
    return Layout(f"shard at {box.offsets}" if ranks == dist.get_world_size() else None, box)


def _of_dtensor(tensor: Any) -> Layout:
    if any(placement.is_partial() for placement in tensor.placements):
        return UNKNOWN
    mesh = tensor.device_mesh
    if (known := _known.get(id(mesh))) is None:
        known = _known[id(mesh)] = {}
        weakref.finalize(mesh, _known.pop, id(mesh), None).atexit = False
    if (key := (tuple(tensor.shape), tensor.placements)) not in known:
        (chunk,) = tensor.__create_chunk_list__()
        box = Box(tuple(map(int, chunk.offsets)), key[0], int(mesh.mesh.min()))
        known[key] = _of_shard(box, mesh.size())
    return known[key]
