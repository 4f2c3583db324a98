"""What a commit has for one part of this rank's state, while that part plans how to load it."""

import math
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fabric_pg._state.layouts import Box, Layouts, is_copyable, is_dtensor, local_part
from fabric_pg._state.snapshot import Index, Path, Piece, Ref, Snapshot, dump, load

Lazy = Callable[[], Any]


@dataclass
class Sources:
    """The indexes from which one rank restores, and the pieces that its parts have asked for."""

    snapshot: Snapshot
    # By seat. Each comes with its place in its row of the mesh.
    indexes: Mapping[int, Index]
    columns: Mapping[int, int]
    seat: int
    # Whether that is this rank's own. Otherwise what concerns one rank alone must not be taken from it.
    is_own: bool
    row: int
    layouts: Layouts
    # By key, a seat that has it.
    wanted: dict[tuple[Any, ...], int] = field(default_factory=dict)
    # The program's tensors that are filled, so that a second mention of one gives the same.
    filled: dict[Path, Any] = field(default_factory=dict)
    memories: set[int] = field(default_factory=set)


class Saved:
    """Its methods only note what is needed. The functions that they return work once that has arrived."""

    def __init__(self, sources: Sources, part: Path, seat: int | None = None) -> None:
        self.sources = sources
        self.part = part
        self._seat = sources.seat if seat is None else seat
        self._index = sources.indexes[self._seat]

    def others(self) -> Iterator["Saved"]:
        """The same part of the ranks in the same place of other rows."""
        sources = self.sources
        peers = (seat for seat in sources.indexes if sources.columns[seat] == sources.columns[self._seat])
        return (Saved(sources, self.part, seat) for seat in peers if seat != self._seat)

    def outline(self) -> Any:
        return pickle.loads(self._index.trees[self.part].outline)

    def rest(self, present: Lazy = lambda: None) -> Lazy:
        """With new tensors, but for those that a part has filled.

        A DTensor gets the mesh of the one in the same place of `present()`.
        """
        _, data, paths = self._index.trees[self.part]
        models: dict[Path, Any] = {}
        if any(self.piece(Ref(path)).box and path not in self.sources.filled for path in paths):
            dump(present(), lambda tensor, name: models.update({(*self.part, *name): tensor}))
        tensors = {
            path: self.new_tensor(Ref(path), models.get(path)) for path in paths if path not in self.sources.filled
        }
        made: dict[Path, Any] = {}

        def find(path: Path, is_parameter: bool) -> Any:
            if path not in tensors:
                return self.sources.filled[path]
            if path not in made:
                tensor = tensors[path]()
                made[path] = Parameter(tensor, tensor.is_floating_point()) if is_parameter else tensor
            return made[path]

        return lambda: load(data, find)

    def piece(self, ref: Ref) -> Piece:
        return self._index.pieces[ref.path]

    def fits(self, ref: Ref, target: Any) -> bool:
        piece, box = self.piece(ref), self.sources.layouts.of(target).box
        if piece.box is None or box is None:
            return piece.box is box and piece.shape == tuple(self.sources.layouts.values_of(target).shape)
        return piece.box.whole == box.whole

    def can_fill(self, ref: Ref, target: Any) -> bool:
        """Whether that gives the same as a new tensor. Two entries may start as one tensor, and part ways later."""
        if not is_copyable(target) or ref.path in self.sources.filled:
            return False
        values, piece = local_part(target), self.piece(ref)
        is_own = (
            values.is_contiguous() and not values.is_inference() and _memory_of(values) not in self.sources.memories
        )
        return is_own and self.fits(ref, target) and (piece.dtype, piece.is_on_gpu) == (values.dtype, values.is_cuda)

    def fill(self, ref: Ref, target: Any) -> Lazy:
        """Into a tensor of the program's that `fits`."""
        layouts = self.sources.layouts
        values = layouts.values_of(target)
        copy = self._copier(ref, layouts.of(target).box, tuple(values.shape))
        self.sources.filled[ref.path] = target
        self.sources.memories.add(_memory_of(values))

        def fill() -> Any:
            copy(values)
            return target

        return fill

    def new_tensor(self, ref: Ref, model: Any = None) -> Lazy:
        """A shard is cut like `model`. Any tensor of that shape gets its strides too."""
        piece, layouts = self.piece(ref), self.sources.layouts
        is_alike = model is not None and self.fits(ref, model)
        if piece.box is not None and not is_alike:
            raise ValueError(f"it has a sharded tensor of shape {list(piece.box.whole)}, and `state` has none like it")
        like = (model if is_dtensor(model) else layouts.values_of(model)) if is_alike else None
        shape = tuple(layouts.values_of(model).shape) if is_alike else piece.shape
        copy = self._copier(ref, layouts.of(model).box if is_alike else None, shape)

        def make() -> Any:
            device = torch.device("cuda", torch.cuda.current_device()) if piece.is_on_gpu else torch.device("cpu")
            if like is None:
                tensor = torch.empty(shape, dtype=piece.dtype, device=device)
            else:
                tensor = torch.empty_like(like, dtype=piece.dtype, device=None if is_dtensor(like) else device)
            copy(layouts.values_of(tensor))
            return tensor

        return make

    def _copier(self, ref: Ref, box: Box | None, shape: tuple[int, ...]) -> Callable[[Tensor], None]:
        piece, sources = self.piece(ref), self.sources
        steps: list[tuple[Any, Any, Piece]] = []
        if box is None or piece.box is None or (box.offsets, shape) == (piece.box.offsets, piece.shape):
            steps.append((..., ..., piece))
            sources.wanted.setdefault(piece.key, self._seat)
        else:
            for seat, other in self._shards_beside(piece):
                assert other.box is not None
                if (slices := box.overlap(shape, other.box, other.shape)) is not None:
                    steps.append((*slices, other))
                    sources.wanted.setdefault(other.key, seat)
            if sum(math.prod(side.stop - side.start for side in step[0]) for step in steps) != box.volume(shape):
                raise ValueError(f"its shards of {ref.path[len(self.part) :]} do not make up this rank's")

        def copy(target: Tensor) -> None:
            if box is not None and box.volume(shape) < target.numel():
                target.detach().zero_()
            for into, out_of, source in steps:
                target.detach()[into].copy_(sources.snapshot.data[source.key][out_of])

        return copy

    def _shards_beside(self, piece: Piece) -> list[tuple[int, Piece]]:
        """One of each shard of the same whole, and of replicas one that this rank has."""
        assert piece.box is not None
        found: dict[tuple[Any, ...], tuple[int, Piece]] = {}
        for seat, index in self.sources.indexes.items():
            other = index.pieces.get(piece.path)
            if other is not None and other.box is not None and other.box.family == piece.box.family:
                place = (other.box.offsets, other.shape)
                if place not in found or other.key in self.sources.snapshot.data:
                    found[place] = (seat, other)
        return list(found.values())


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
