"""`cat` and `stack`, and their gradients."""

import json
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fabric_pg._arguments import as_integer
from fabric_pg._ops import in_place, parcels
from fabric_pg._ops.atomicity import complete
from fabric_pg._ops.buffers import flat
from fabric_pg._ops.channel import Channel
from fabric_pg._ops.plan import Plan
from fabric_pg._ops.validation import require_input
from fabric_pg._ops.values.calls import Calls, Convention, needs_grad, require_convention
from fabric_pg._ops.values.graph import Gradients, attach, models_of, or_zeros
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


def stack(calls: Calls, tensor: Tensor, grad: Convention) -> Tensor:
    _require_arguments(tensor, grad)
    calls.terms = (f"{_name(tensor.dtype)}{list(tensor.shape)}", *_shared_terms(calls.channel, tensor, grad))
    return _join(calls, tensor.unsqueeze(0), 0, [1] * calls.channel.members.size, grad)


def cat(calls: Calls, tensor: Tensor, dim: Any, grad: Convention) -> Tensor:
    _require_arguments(tensor, grad)
    dim = as_integer("dim", dim)
    if tensor.ndim == 0:
        raise ValueError("`tensor` has no dimension to join along. Use `stack`.")
    own = _Part(_name(tensor.dtype), list(tensor.shape), calls.describe().source)
    if not (own.is_blank or -tensor.ndim <= dim < tensor.ndim):
        raise ValueError(f"`dim` is {dim}, but `tensor` has {tensor.ndim} dimensions.")
    calls.terms = (f"dim={dim}", *_shared_terms(calls.channel, tensor, grad))
    data = bytearray(json.dumps(own).encode())
    notes = calls.run(lambda channel: parcels.from_all(channel.members, calls.describe(), data))
    parts = [_Part(*json.loads(bytes(note))) for note in notes]
    if (model := _require_alike(calls, parts, dim)) is None:
        return tensor.clone()
    dim %= len(model.shape)
    if own.is_blank:
        shape = [0 if axis == dim else size for axis, size in enumerate(model.shape)]
        tensor = tensor.to(getattr(torch, model.dtype)).reshape(shape)
    return _join(calls, tensor, dim, [0 if part.is_blank else part.shape[dim] for part in parts], grad)


def _require_arguments(tensor: Tensor, grad: Convention) -> None:
    require_convention(grad)
    require_input("tensor", tensor)


def _shared_terms(channel: Channel, tensor: Tensor, grad: Convention) -> list[str]:
    return ["on the GPU"] * (tensor.is_cuda and channel.gpu is not None) + [f"grad={grad!r}"] * needs_grad(tensor)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _require_alike(calls: Calls, parts: list[_Part], dim: int) -> _Part | None:
    """Returns one of the parts that are not blank, if there is any."""

    def describe(part: _Part) -> str:
        sizes = ("*" if axis == dim % len(part.shape) else str(size) for axis, size in enumerate(part.shape))
        return f"cat({part.dtype}[{', '.join(sizes)}])"

    texts = {member: describe(part) for member, part in enumerate(parts) if not part.is_blank}
    if len(set(texts.values())) > 1:
        advice = "The tensors must have the same dtype, and the same shape but for `dim`."
        calls.disagree(texts, {member: parts[member].source for member in texts}, advice)
    return parts[min(texts)] if texts else None


def _join(calls: Calls, tensor: Tensor, dim: int, lengths: list[int], grad: Convention) -> Tensor:
    own = calls.channel.members.index
    with torch.no_grad():
        rows = tensor.movedim(dim, 0)
        joined = torch.empty(sum(lengths), *rows.shape[1:], dtype=rows.dtype, device=calls.channel.device_for([rows]))
        joined.split(lengths)[own].copy_(rows)
        calls.run(_fill_in, joined, lengths)
        complete()
        joined = (joined.movedim(0, dim).contiguous() if dim else joined).to(tensor.device)
    if not needs_grad(tensor):
        return joined
    backward, models = calls.for_backward(), models_of([joined])

    def differentiate(gradients: Gradients) -> Gradients:
        parts = list(or_zeros(gradients, models)[0].split(lengths, dim))
        if grad == "local":
            return [parts[own]]
        return [backward.run(in_place.reduce_scatter, parts[own].new_empty(parts[own].shape), parts, "sum")]

    return attach([joined], [tensor], differentiate, calls, grad)[0]


def _fill_in(channel: Channel, joined: Tensor, lengths: list[int]) -> Plan[None]:
    """Each member's rows are already in their place, and are sent from there."""
    members = channel.members
    pieces = dict(enumerate(as_bytes(flat(rows)) for rows in joined.split(lengths)))
    request = Request("all_gather", dict.fromkeys(pieces, pieces[members.index]), pieces)
    return Plan(Call(""), request, lambda: None, joined.device)
