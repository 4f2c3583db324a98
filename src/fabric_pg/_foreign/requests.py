"""From a foreign operation to a request for one of our transports."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fabric_pg._comm.members import Members
from fabric_pg._compat import CPU
from fabric_pg._foreign.operations import Operation, Side
from fabric_pg._ops.buffers import Staging, flat, is_dense
from fabric_pg._ops.reductions import is_plain_reduction
from fabric_pg._transports.pieces import as_bytes
from fabric_pg._transports.protocol import Capabilities, Request


def can_carry(operation: Operation, capabilities: Capabilities) -> bool:
    """The same on all members that make the same call. Gloo does the rest, with its own results and errors."""
    if operation.kind is None or operation.reduction is None:
        return operation.kind is not None
    return is_plain_reduction(operation.reduction, operation.results[0].dtype, capabilities)


def stage(operation: Operation, members: Members) -> tuple[Request, Callable[[], None]]:
    """The request, and what puts its results in place. Use it in inference mode."""
    kind, root, own, everyone = operation.kind, operation.root, members.index, range(members.size)
    assert kind is not None
    if operation.given is None or operation.taken is None:
        return Request(kind), lambda: None
    if kind == "all_reduce" and operation.is_bare:
        everywhere = dict.fromkeys(everyone, flat(operation.results[0].data))
        return Request(kind, everywhere, everywhere, operation.reduction), lambda: None
    # As in torch, these calls leave a tensor's version as it is, and `data` has a version of its own.
    given, taken = _unversioned(operation.given), _unversioned(operation.taken)
    staging = Staging(CPU, taken)
    counts_given, counts_taken = operation.counts
    sends: dict[int, Tensor] = {}
    receives: dict[int, Tensor] = {}

    def to_send(count: int) -> list[Tensor]:
        return _pieces([staging.values(tensor) for tensor in given], counts_given, count)

    def to_fill(count: int, keep_values: bool = False) -> list[Tensor]:
        return _pieces([_buffer(staging, tensor, keep_values) for tensor in taken], counts_taken, count)

    match kind:
        case "all_reduce":
            sends = receives = dict.fromkeys(everyone, to_fill(1, keep_values=True)[0])
        case "reduce" if own == root:
            receives = dict.fromkeys(everyone, to_fill(1, keep_values=True)[0])
            sends = {root: receives[own]}
        case "reduce":
            sends = {root: to_send(1)[0]}
        case "broadcast" if own == root:
            sends = dict.fromkeys(everyone, as_bytes(to_send(1)[0]))
        case "broadcast":
            receives = {root: as_bytes(to_fill(1)[0])}
        case "reduce_scatter":
            sends = dict(enumerate(_apart(staging, piece) for piece in to_send(members.size)))
            receives = dict.fromkeys(everyone, to_fill(1)[0])
        case "all_gather" | "gather":
            receives = dict(enumerate(map(as_bytes, to_fill(members.size))))
            piece = _apart(staging, as_bytes(to_send(1)[0]), receives.get(own))
            sends = dict.fromkeys(everyone if kind == "all_gather" else [root], piece)
        case "scatter" | "all_to_all":
            sends = dict(enumerate(_apart(staging, as_bytes(piece)) for piece in to_send(members.size)))
            targets = map(as_bytes, to_fill(members.size if kind == "all_to_all" else 1))
            receives = dict(zip(everyone if kind == "all_to_all" else [root], targets, strict=True))
    return Request(kind, sends, receives, operation.reduction, root), staging.returning(None)


def _unversioned(side: Side) -> list[Tensor]:
    return [side.data] if isinstance(side, Tensor) else [tensor.data for tensor in side]


def _buffer(staging: Staging, tensor: Tensor, keep_values: bool) -> Tensor:
    if tensor.is_cpu and is_dense(tensor):
        return flat(tensor)
    buffer = staging.values(tensor) if keep_values else torch.empty(tensor.numel(), dtype=tensor.dtype, device=CPU)
    staging.copy_later(tensor, lambda: buffer)
    return buffer


def _pieces(buffers: list[Tensor], lengths: Sequence[int], count: int) -> list[Tensor]:
    """Cuts up a single buffer that holds `count` pieces."""
    if len(buffers) != 1 or count == 1:
        return buffers
    return list(buffers[0].split_with_sizes(list(lengths) or [len(buffers[0]) // count] * count))


def _apart(staging: Staging, piece: Tensor, own_target: Tensor | None = None) -> Tensor:
    """A copy if a result could overwrite it. FSDP's piece lies right where it is gathered to, which is safe."""
    is_in_place = own_target is not None and own_target.data_ptr() == piece.data_ptr()
    return piece.clone() if not is_in_place and staging.is_written(piece) else piece
