"""Reducing many tensors and numbers in one exchange for each dtype and device."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fabric_pg._compat import flatten
from fabric_pg._ops import in_place
from fabric_pg._ops.values import scalars
from fabric_pg._ops.values.operation import Operation
from fabric_pg._ops.values.scalars import Number

# Up to this many floats of one dtype travel as float64, and so in one exchange with the numbers and the weight.
_FEW = 1024

# Its stub says that it returns nothing.
_unbind_copy: Any = torch.unbind_copy

Weight = float | Tensor


class Reduced(NamedTuple):
    """The result of one fused reduction."""

    tensors: list[Tensor]
    numbers: list[Number]
    # Of a mean: the total weight, for each type of device.
    totals: dict[str, Weight]


def reduce_all(
    operation: Operation,
    op: str,
    tensors: Sequence[Tensor],
    numbers: Sequence[Number] = (),
    weight: Weight | None = None,
) -> Reduced:
    """Call it without grad. The inputs are left alone."""
    kinds: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        kinds[tensor.device, tensor.dtype].append(index)
    batches = [[tensors[index] for index in indices] for indices in kinds.values()]
    pieces = [_for_the_wire(batch, op, weight) for batch in batches]
    if numbers:
        pieces.append(_as_tensor(_spread(numbers, op, weight)))
    devices = {piece.device.type: piece.device for piece in pieces}
    totals: dict[str, Weight] = dict.fromkeys(devices, operation.comm.members.size)
    if weight is not None:
        pieces += [torch.as_tensor(weight, dtype=_widest(place), device=place).reshape(1) for place in devices.values()]
    pieces = _exchange(operation, "sum" if op == "mean" else op, pieces)
    if weight is not None:
        totals = {total.device.type: total[0] for total in pieces[-len(devices) :]} if devices else {}
    results = list(tensors)
    for indices, batch, piece in zip(kinds.values(), batches, pieces, strict=False):
        if op == "mean":
            piece.div_(move(totals[piece.device.type], piece.device))
        parts = _unflatten(piece.to(_result_dtype(batch[0].dtype, op)), batch)
        for index, part in zip(indices, parts, strict=True):
            results[index] = part
    return Reduced(results, _read(pieces[len(batches)].tolist(), op, totals["cpu"]) if numbers else [], totals)


def reduce_numbers(operation: Operation, numbers: Sequence[Number]) -> list[Number]:
    """The exchange that `reduce_all` makes of numbers without a weight, in a fraction of its time."""
    op = operation.op
    lanes = _spread(numbers, op, None)
    operation.replay(in_place.all_reduce, _as_tensor(lanes), "sum" if op == "mean" else op)
    return _read(lanes, op, operation.comm.members.size)


def move(weight: Weight, device: torch.device) -> Weight:
    return weight.to(device) if isinstance(weight, Tensor) else weight


def weigh(values: Tensor, weight: Weight) -> Tensor:
    """A member of weight 0 does not count, even if it holds NaN."""
    if isinstance(weight := move(weight, values.device), Tensor):
        return torch.where(weight == 0, 0, values * weight)
    return values * weight if weight else torch.zeros_like(values)


def _for_the_wire(batch: list[Tensor], op: str, weight: Weight | None) -> Tensor:
    values = flatten(batch)
    dtype = values.dtype
    if op in ("sum", "mean"):
        # On the CPU, weights of an extreme scale are noticed afterwards. A GPU's must fit from the start.
        needs_range = weight is not None and values.is_cuda
        if dtype.is_complex:
            dtype = torch.complex128 if needs_range else torch.promote_types(dtype, torch.complex64)
        elif dtype.is_floating_point and dtype is not torch.float64 and values.numel() > _FEW and not needs_range:
            dtype = torch.float32
        else:
            dtype = _widest(values.device) if dtype.is_floating_point or op == "mean" else _result_dtype(dtype, op)
    if weight is not None:
        return weigh(values.to(dtype), weight)
    # One tensor is flattened to a view of itself.
    return values.to(dtype, copy=len(batch) == 1)


def _unflatten(row: Tensor, models: Sequence[Tensor]) -> Sequence[Tensor]:
    """In the shapes of `models`. Views of one buffer would get in each other's way when changed in place."""
    if len(models) == 1:
        return [row.view(models[0].shape).detach()]
    if all(model.ndim == 0 for model in models):
        return list(_unbind_copy(row))
    parts = row.split([model.numel() for model in models])
    return [part.view(model.shape).clone() for part, model in zip(parts, models, strict=True)]


def _result_dtype(dtype: torch.dtype, op: str) -> torch.dtype:
    """As in torch, integers add up in 64 bits, and their quotient has the default dtype."""
    if dtype.is_floating_point or dtype.is_complex or op in ("min", "max"):
        return dtype
    return torch.get_default_dtype() if op == "mean" else dtype if dtype is torch.uint64 else torch.int64


def _widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _spread(numbers: Sequence[Number], op: str, weight: Weight | None) -> "array[Any]":
    if op in ("min", "max"):
        return array("q", scalars.spread_for_extreme(numbers, op))
    if weight is not None:
        factor = float(weight)
        numbers = [number * factor if factor else 0.0 for number in numbers]
    return array("d", scalars.spread_for_sum(numbers))


def _as_tensor(lanes: "array[Any]") -> Tensor:
    """On the same memory."""
    return torch.frombuffer(lanes, dtype=torch.int64 if lanes.typecode == "q" else torch.float64)


def _read(lanes: Sequence[Any], op: str, total: Weight) -> list[Number]:
    if op in ("min", "max"):
        return scalars.read_extremes(lanes, op)
    sums = scalars.read_sums(lanes)
    divisor = (total.item() if isinstance(total, Tensor) else total) or float("nan")
    return [total / divisor for total in sums] if op == "mean" else sums


def _exchange(operation: Operation, op: str, pieces: list[Tensor]) -> list[Tensor]:
    buckets: dict[tuple[str, torch.dtype], list[int]] = defaultdict(list)
    for index, piece in enumerate(pieces):
        buckets[piece.device.type, piece.dtype].append(index)
    if not buckets:
        # A peer may have keys that this rank lacks.
        operation.run(in_place.plain_barrier)
    results = list(pieces)
    for indices in buckets.values():
        first = pieces[indices[0]]
        if len(indices) == 1:
            # A weight is needed again for the gradients.
            results[indices[0]] = operation.replay(
                in_place.all_reduce, first.clone() if first.numel() == 1 else first, op
            )
            continue
        wire = operation.replay(
            in_place.all_reduce, torch.cat([pieces[index].to(first.device) for index in indices]), op
        )
        for index, part in zip(indices, wire.split([pieces[index].numel() for index in indices]), strict=True):
            results[index] = part.to(pieces[index].device)
    return results
