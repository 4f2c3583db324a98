"""One rank's share of one commit: its own state, and that of the ranks whose partner it is."""

import io
import pickle
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from fabric_pg._state.layouts import Box, Layout, Layouts, Shape, is_copyable, is_dtensor
from fabric_pg._transports.pieces import as_bytes

# The keys that lead to a part of the state, and within a part to a tensor.
Path = tuple[Hashable, ...]
# The generation, and how many commits it has had.
CommitId = tuple[int, int]


class Piece(NamedTuple):
    """One rank's values of one tensor. Equal pieces have equal values, whichever rank they come from."""

    path: Path
    dtype: torch.dtype
    shape: Shape
    mark: str
    box: Box | None
    is_on_gpu: bool

    @property
    def key(self) -> tuple[Any, ...]:
        return self[:4]


class Ref(NamedTuple):
    """Stands for a tensor in what a part has saved."""

    path: Path


class Tree(NamedTuple):
    """What one part has saved."""

    # Plain data and `Ref`s, by which the part plans its loading.
    outline: bytes
    # A pickle that can be read only once the values of the tensors that it mentions are there.
    rest: bytes
    mentions: list[Path]


class Index(NamedTuple):
    """One rank's state, but for the values of its tensors."""

    trees: dict[Path, Tree]
    pieces: dict[Path, Piece]
    # Equal for ranks that can stand in for each other.
    fingerprint: int


@dataclass
class Snapshot:
    """It has the values of every piece of every index that it holds."""

    id: CommitId
    # Those of all ranks that took part.
    seats: list[int]
    are_generators_alike: bool
    indexes: dict[int, Index] = field(default_factory=dict)
    data: dict[tuple[Any, ...], Tensor] = field(default_factory=dict)
    # Until the exchange with its partner and wards has ended.
    is_unshared: bool = False
    # By seat, once all ranks are known to have finished.
    fingerprints: dict[int, int] = field(default_factory=dict)


class Buffers:
    """The memory of a snapshot that is no longer needed. New memory costs several times as much as the copy into it."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._free: dict[tuple[torch.dtype, Shape], list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            self._free[tensor.dtype, tuple(tensor.shape)].append(tensor)

    def take(self, dtype: torch.dtype, shape: Shape, is_pinned: bool = False) -> Tensor:
        free = self._free[dtype, shape]
        for place, tensor in enumerate(free):
            if not is_pinned or tensor.is_pinned():
                return free.pop(place)
        with torch.inference_mode(False):
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=is_pinned)


class _Taken(NamedTuple):
    """A tensor that is still the program's."""

    values: Tensor
    layout: Layout
    is_essential: bool


class Capture:
    """Collects the state of one rank. Until `copy`, it holds the program's own tensors, and has changed nothing."""

    def __init__(self, layouts: Layouts, seat: int) -> None:
        self.layouts = layouts
        self.seat = seat
        self.trees: dict[Path, Tree] = {}
        self._essential: list[bytes] = []
        self._taken: dict[Path, _Taken] = {}
        self._paths: dict[tuple[Any, ...], Path] = {}
        self._copies: dict[Path, Tensor] = {}
        self._part: Path = ()
        self._is_essential = True

    @property
    def gpu(self) -> torch.device | None:
        return next((taken.values.device for taken in self._taken.values() if taken.values.is_cuda), None)

    def add(self, part: Path, save: Callable[["Capture"], tuple[Any, Any]], is_essential: bool) -> None:
        """Without a part that is not essential, another rank's state can still stand in for this one's."""
        self._part, self._is_essential = part, is_essential
        mentions: list[Path] = []

        def mention(tensor: Any, name: Path) -> Path:
            mentions.append(self.take(tensor, name).path)
            return mentions[-1]

        outline, rest = save(self)
        self.trees[part] = tree = Tree(pickle.dumps(outline), dump(rest, mention), mentions)
        if is_essential:
            self._essential += [tree.outline, tree.rest]

    def take(self, tensor: Any, name: Path, layout: Layout | None = None, is_essential: bool = True) -> Ref:
        """For a tensor that `is_copyable`. One that shows up twice is copied once."""
        values, path = self.layouts.values_of(tensor), (*self._part, *name)
        if (identity := self._identity(tensor)) and (first := self._paths.setdefault(identity, path)) != path:
            return Ref(first)
        layout = layout or self.layouts.of(tensor)
        self._taken[path] = _Taken(values.detach(), layout, is_essential and self._is_essential)
        return Ref(path)

    def has_taken(self, value: Any) -> bool:
        return is_copyable(value) and (self._identity(value) in self._paths or not value.numel())

    def copy(self, buffers: Buffers) -> None:
        """From the first GPU it only queues the copies, on the current stream. No other is waited for later."""
        gpu = self.gpu
        for path, (values, _, _) in self._taken.items():
            buffer = buffers.take(values.dtype, tuple(values.shape), is_pinned=values.is_cuda)
            self._copies[path] = buffer.copy_(values, non_blocking=values.device == gpu)

    def finish(self, snapshot: Snapshot) -> Index:
        """Once the copies have ended, and are known to be right."""
        pieces, essential = {}, []
        for path, copy in self._copies.items():
            values, layout, is_essential = self._taken[path]
            mark = layout.mark or f"crc {zlib.crc32(as_bytes(copy.view(-1)).numpy().data) if copy.numel() else 0}"
            pieces[path] = piece = Piece(path, copy.dtype, tuple(copy.shape), mark, layout.box, values.is_cuda)
            snapshot.data[piece.key] = copy
            if is_essential:
                essential.append((piece.key, layout.box and layout.box.offsets))
        fingerprint = zlib.crc32(b"".join([*self._essential, repr(essential).encode()]))
        snapshot.indexes[self.seat] = index = Index(self.trees, pieces, fingerprint)
        return index

    def _identity(self, tensor: Any) -> tuple[Any, ...] | None:
        values = self.layouts.values_of(tensor)
        if values.numel() or is_dtensor(tensor):
            memory = (values.untyped_storage()._cdata, values.storage_offset())
            return (*memory, values.dtype, values.shape, values.stride(), values.is_conj())
        # FSDP 1 cuts all its empty shards from one place.
        return (id(tensor),) if isinstance(tensor, Parameter) else None


def _tensor(path: Path, is_parameter: bool) -> Tensor:
    """What a pickle calls for a tensor. `load` puts another function in its place."""
    raise NotImplementedError


def dump(tree: Any, take: Callable[[Any, Path], Path | None]) -> bytes:
    """A pickle without the values of its tensors. `take` gets each, with a name by its order."""
    counts = {"tensor": 0, "dtensor": 0}

    class Pickler(pickle.Pickler):
        """Unlike `persistent_id`, this method is not called for numbers, strings and containers."""

        def reducer_override(self, value: Any) -> Any:
            if not is_copyable(value):
                return NotImplemented
            counts[kind := "dtensor" if is_dtensor(value) else "tensor"] += 1
            return _tensor, (take(value, (f"<{kind}>", counts[kind])), isinstance(value, Parameter))

    Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(tree)
    return stream.getvalue()


def load(data: bytes, find: Callable[[Path, bool], Any]) -> Any:
    """`find` gives the tensor at a path, and is told whether that was a `Parameter`."""

    class Unpickler(pickle.Unpickler):
        """Only other ranks of the job have written what it reads."""

        def find_class(self, module: str, name: str) -> Any:
            return find if (module, name) == (__name__, _tensor.__name__) else super().find_class(module, name)

    return Unpickler(io.BytesIO(data)).load()
