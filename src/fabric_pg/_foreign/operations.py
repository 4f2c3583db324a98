"""What each of torch's operators asks for, in the terms of our own calls.

Calls that torch accepts must pass, so this is more lenient than `_ops/validation.py`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fabric_pg._c10d.invocation import Invocation
from fabric_pg._comm.members import Members
from fabric_pg._ops.buffers import specs
from fabric_pg._transports.protocol import Kind, spec

# A tensor for each member, or one that holds all their pieces in a row.
Side = Tensor | list[Tensor]


@dataclass(slots=True)
class Operation:
    """A collective call. Without a `kind`, we can check it, but only torch can move its data."""

    op: str
    terms: tuple[str, ...]
    # What the call's future gives.
    results: list[Tensor]
    kind: Kind | None = None
    given: Side | None = None
    taken: Side | None = None
    reduction: str | None = None
    root: int = 0
    # In `all_to_all`, the number of elements for each member and from each.
    counts: tuple[Sequence[int], Sequence[int]] = ((), ())

    @property
    def tensor(self) -> Tensor:
        """One of its tensors, unless it is a barrier. Only the root of a `gather` has results."""
        return self.results[0] if self.results else _listed(self.given if self.given is not None else [])[0]

    @property
    def nbytes(self) -> int:
        """Of what this member gives or of what it takes, whichever is larger. Sparse tensors count as nothing."""
        sides = [self.results] if self.given is self.taken else [self.given, self.taken]
        dense = ((tensor for tensor in _listed(side) if not tensor.is_sparse) for side in sides if side is not None)
        return max(sum(tensor.numel() * tensor.element_size() for tensor in side) for side in dense)

    @property
    def is_bare(self) -> bool:
        """Whether its request has one buffer at most, which is the tensor's own memory."""
        if self.kind in ("all_reduce", "broadcast"):
            return self.results[0].is_cpu and self.results[0].is_contiguous()
        return self.kind == "barrier"

    def describe_pieces(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        dtype = str(self.results[0].dtype).removeprefix("torch.")
        sends, receives = (tuple(f"{dtype}[{count}]" for count in counts) for counts in self.counts)
        return sends, receives


BARRIER = Operation("barrier", (), [], "barrier")


def read(invocation: Invocation, members: Members) -> Operation | None:
    """None if the arguments contradict each other. torch then has the error for it."""
    return _READERS.get(invocation.name, _unknown)(invocation, members)


def all_reduce(tensor: Tensor, reduction: str) -> Operation:
    return Operation("all_reduce", (spec(tensor), reduction), [tensor], "all_reduce", tensor, tensor, reduction)


def broadcast(tensor: Tensor, root: int, members: Members) -> Operation:
    terms = (spec(tensor), f"src={members.ranks[root]}")
    return Operation("broadcast", terms, [tensor], "broadcast", tensor, tensor, None, root)


def _root(invocation: Invocation, members: Members) -> int | None:
    root: int = invocation.get("root_rank")
    return root if 0 <= root < members.size else None


def _is_one_dense(tensors: list[Tensor]) -> bool:
    return len(tensors) == 1 and tensors[0].layout is torch.strided


def _is_a_piece_each(side: Side, piece: Tensor, members: Members) -> bool:
    if isinstance(side, Tensor):
        return side.dtype is piece.dtype and side.numel() == piece.numel() * members.size
    return len(side) == members.size and all(
        tensor.dtype is piece.dtype and tensor.numel() == piece.numel() for tensor in side
    )


def _is_uneven_row(side: Side, own: Tensor, members: Members) -> bool:
    """NCCL takes pieces of different sizes."""
    return isinstance(side, list) and len(side) == members.size and side[members.index].numel() == own.numel()


def _listed(side: Side) -> list[Tensor]:
    return [side] if isinstance(side, Tensor) else side


def _row_spec(side: Side, piece: Tensor) -> str:
    """The same for a list of tensors as for one that holds them all, since torch pairs the two."""
    return specs(side) if isinstance(side, list) and len(set(map(spec, side))) > 1 else spec(piece)


def _unknown(invocation: Invocation, members: Members) -> Operation:
    tensors = [leaf for leaf in tree_leaves(invocation.arguments) if isinstance(leaf, Tensor)]
    return Operation(invocation.name.strip("_"), (), tensors)


def _all_reduce(invocation: Invocation, members: Members) -> Operation | None:
    tensors, reduction = invocation.arguments[0], invocation.reduction
    if _is_one_dense(tensors):
        return all_reduce(tensors[0], reduction)
    if not tensors:
        return None
    layout = ("sparse",) if tensors[0].is_sparse else ()
    return Operation("all_reduce", (" + ".join(map(spec, tensors)), *layout, reduction), tensors)


def _broadcast(invocation: Invocation, members: Members) -> Operation | None:
    tensors, root = invocation.arguments[0], _root(invocation, members)
    if root is None or not tensors:
        return None
    operation = broadcast(tensors[0], root, members)
    return operation if _is_one_dense(tensors) else Operation(operation.op, operation.terms, tensors)


def _reduce(invocation: Invocation, members: Members) -> Operation | None:
    tensors, root, reduction = invocation.arguments[0], _root(invocation, members), invocation.reduction
    if root is None or not _is_one_dense(tensors):
        return None
    terms = (spec(tensors[0]), reduction, f"dst={members.ranks[root]}")
    return Operation("reduce", terms, tensors, "reduce", tensors[0], tensors[0], reduction, root)


def _all_gather(invocation: Invocation, members: Members) -> Operation | None:
    rows, pieces = map(_listed, invocation.arguments[:2])
    if len(rows) != len(pieces) or not pieces:
        return None
    terms, row, piece = tuple(map(_row_spec, rows, pieces)), rows[0], pieces[0]
    if _is_one_dense(pieces) and _is_a_piece_each(row, piece, members):
        return Operation("all_gather", terms, _listed(row), "all_gather", piece, row)
    if len(pieces) > 1 or _is_uneven_row(row, piece, members):
        return Operation("all_gather", terms, [tensor for row in rows for tensor in _listed(row)])
    return None


def _all_gather_coalesced(invocation: Invocation, members: Members) -> Operation:
    rows, pieces = invocation.arguments[:2]
    return Operation("all_gather_coalesced", tuple(map(spec, pieces)), [tensor for row in rows for tensor in row])


def _reduce_scatter(invocation: Invocation, members: Members) -> Operation | None:
    pieces, rows = map(_listed, invocation.arguments[:2])
    if len(rows) != len(pieces) or not pieces:
        return None
    reduction, row, piece = invocation.reduction, rows[0], pieces[0]
    terms = (*map(_row_spec, rows, pieces), reduction)
    if _is_one_dense(pieces) and _is_a_piece_each(row, piece, members):
        return Operation("reduce_scatter", terms, pieces, "reduce_scatter", row, piece, reduction)
    if len(pieces) > 1 or _is_uneven_row(row, piece, members):
        return Operation("reduce_scatter", terms, pieces)
    return None


def _rooted(kind: Kind, invocation: Invocation, members: Members) -> Operation | None:
    """`gather` and `scatter`, in which only the root has a tensor for each member."""
    outputs, inputs = map(_listed, invocation.arguments[:2])
    rows, pieces = (outputs, inputs) if kind == "gather" else (inputs, outputs)
    if (root := _root(invocation, members)) is None or not _is_one_dense(pieces):
        return None
    piece = pieces[0]
    row: Side = rows[0] if rows and root == members.index else []
    if root == members.index and not _is_a_piece_each(row, piece, members):
        return None
    if kind == "gather":
        terms = (spec(piece), f"dst={members.ranks[root]}")
        return Operation(kind, terms, _listed(row), kind, piece, row, root=root)
    return Operation(kind, (spec(piece), f"src={members.ranks[root]}"), pieces, kind, row, piece, root=root)


def _all_to_all(invocation: Invocation, members: Members) -> Operation | None:
    taken, given = invocation.arguments[:2]
    sends = _count_pieces(given, invocation.get("input_split_sizes"), members.size)
    receives = _count_pieces(taken, invocation.get("output_split_sizes"), members.size)
    if sends is None or receives is None or len({tensor.dtype for tensor in (*_listed(given), *_listed(taken))}) > 1:
        return None
    if sends[members.index] != receives[members.index]:
        return None
    return Operation("all_to_all", (), _listed(taken), "all_to_all", given, taken, counts=(sends, receives))


def _count_pieces(side: Side, lengths: Sequence[int] | None, size: int) -> list[int] | None:
    if isinstance(side, list):
        return [tensor.numel() for tensor in side] if len(side) == size else None
    if not side.dim():
        return None
    lengths = lengths or [len(side) // size] * size
    if len(lengths) != size or sum(lengths) != len(side) or min(lengths) < 0:
        return None
    return [length * math.prod(side.shape[1:]) for length in lengths]


_READERS: dict[str, Callable[[Invocation, Members], Operation | None]] = {
    "barrier": lambda invocation, members: BARRIER,
    "allreduce_": _all_reduce,
    "allreduce_coalesced_": _all_reduce,
    "broadcast_": _broadcast,
    "reduce_": _reduce,
    "allgather_": _all_gather,
    "_allgather_base_": _all_gather,
    "allgather_into_tensor_coalesced_": _all_gather,
    "allgather_coalesced_": _all_gather_coalesced,
    "reduce_scatter_": _reduce_scatter,
    "_reduce_scatter_base_": _reduce_scatter,
    "reduce_scatter_tensor_coalesced_": _reduce_scatter,
    "gather_": functools.partial(_rooted, "gather"),
    "gather_into_tensor_": functools.partial(_rooted, "gather"),
    "scatter_": functools.partial(_rooted, "scatter"),
    "alltoall_": _all_to_all,
    "alltoall_base_": _all_to_all,
}
