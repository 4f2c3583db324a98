"""`cat` and `stack`, and their gradients."""

import json
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fabric_pg._arguments import as_integer
from fabric_pg._comm.atomicity import complete
from fabric_pg._comm.communicator import Communicator
from fabric_pg._comm.plan import Plan
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._ops import byte_strings, in_place
from fabric_pg._ops.buffers import flat
from fabric_pg._ops.validation import require_input
from fabric_pg._ops.values.graph import Gradients, attach, models_of, or_zeros
from fabric_pg._ops.values.operation import Convention, Operation, needs_grad, require_convention
from fabric_pg._transports.pieces import as_bytes
from fabric_pg._transports.protocol import Call, Request


class _Part(NamedTuple):
    """What a member brings to `cat`. Travels as JSON."""

    dtype: str
    shape: list[int]
    source: str

    @property
    def is_blank(self) -> bool:
        """As in `torch.cat`, a tensor of shape [0] goes with any other."""
        return self.shape == [0]


def stack(operation: Operation, tensor: Tensor, grad: Convention) -> Tensor:
    _require_arguments(tensor, grad)
    operation.terms = (f"{_name(tensor.dtype)}{list(tensor.shape)}", *_shared_terms(operation.comm, tensor, grad))
    return _join(operation, tensor.unsqueeze(0), 0, [1] * operation.comm.members.size, grad)


def cat(operation: Operation, tensor: Tensor, dim: Any, grad: Convention) -> Tensor:
    _require_arguments(tensor, grad)
    dim = as_integer("dim", dim)
    if tensor.ndim == 0:
        raise ValueError("`tensor` has no dimension to join along. Use `stack`.")
    own = _Part(_name(tensor.dtype), list(tensor.shape), operation.describe().source)
    if not (own.is_blank or -tensor.ndim <= dim < tensor.ndim):
        raise ValueError(f"`dim` is {dim}, but `tensor` has {tensor.ndim} dimensions.")
    operation.terms = (f"dim={dim}", *_shared_terms(operation.comm, tensor, grad))
    data = bytearray(json.dumps(own).encode())
    notes = operation.run(lambda comm: byte_strings.from_all(comm.members, operation.describe(), data))
    parts = [_Part(*json.loads(bytes(note))) for note in notes]
    if (model := _require_alike(operation, parts, dim)) is None:
        return tensor.clone()
    dim %= len(model.shape)
    if own.is_blank:
        shape = [0 if axis == dim else size for axis, size in enumerate(model.shape)]
        tensor = tensor.to(getattr(torch, model.dtype)).reshape(shape)
    return _join(operation, tensor, dim, [0 if part.is_blank else part.shape[dim] for part in parts], grad)


def _require_arguments(tensor: Tensor, grad: Convention) -> None:
    require_convention(grad)
    require_input("tensor", tensor)


def _shared_terms(comm: Communicator, tensor: Tensor, grad: Convention) -> list[str]:
    terms = ["on the GPU"] if tensor.is_cuda and comm.cuda is not None else []
    return [*terms, f"grad={grad!r}"] if needs_grad(tensor) else terms


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _require_alike(operation: Operation, parts: list[_Part], dim: int) -> _Part | None:
    """Returns one of the parts that are not blank, if there is any."""

    def describe(part: _Part) -> str:
        sizes = ("*" if axis == dim % len(part.shape) else str(size) for axis, size in enumerate(part.shape))
        return f"cat({part.dtype}[{', '.join(sizes)}])"

    texts = {member: describe(part) for member, part in enumerate(parts) if not part.is_blank}
    if len(set(texts.values())) > 1:
        operation.disagree(Reason.SHAPES_DIFFER, texts, {member: parts[member].source for member in texts})
    return parts[min(texts)] if texts else None


def _join(operation: Operation, tensor: Tensor, dim: int, lengths: list[int], grad: Convention) -> Tensor:
    own = operation.comm.members.index
    with torch.no_grad():
        rows = tensor.movedim(dim, 0)
        joined = torch.empty(sum(lengths), *rows.shape[1:], dtype=rows.dtype, device=operation.comm.device_for([rows]))
        joined.split(lengths)[own].copy_(rows)
        operation.run(_fill_in, joined, lengths)
        complete()
        joined = (joined.movedim(0, dim).contiguous() if dim else joined).to(tensor.device)
    if not needs_grad(tensor):
        return joined
    backward, models = operation.for_backward(), models_of([joined])

    def differentiate(gradients: Gradients) -> Gradients:
        parts = list(or_zeros(gradients, models)[0].split(lengths, dim))
        if grad == "local":
            return [parts[own]]
        return [backward.run(in_place.reduce_scatter, parts[own].new_empty(parts[own].shape), parts, "sum")]

    return attach([joined], [tensor], differentiate, operation, grad)[0]


def _fill_in(comm: Communicator, joined: Tensor, lengths: list[int]) -> Plan[None]:
    """Each member's rows are already in their place, and are sent from there."""
    members = comm.members
    pieces = dict(enumerate(as_bytes(flat(rows)) for rows in joined.split(lengths)))
    request = Request("all_gather", dict.fromkeys(pieces, pieces[members.index]), pieces)
    return Plan(Call(""), request, lambda: None, joined.device)
