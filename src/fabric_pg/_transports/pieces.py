"""Putting received pieces where a request wants them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fabric_pg._transports.protocol import Request

FOLDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": Tensor.add_,
    "prod": Tensor.mul_,
    "min": lambda total, piece: torch.minimum(total, piece, out=total),
    "max": lambda total, piece: torch.maximum(total, piece, out=total),
    "band": Tensor.bitwise_and_,
    "bor": Tensor.bitwise_or_,
    "bxor": Tensor.bitwise_xor_,
}


def deliver(request: Request, pieces: Mapping[int, Tensor]) -> None:
    """Copy or fold the bytes of each member into `request.receives`."""
    for member, target in request.receives.items():
        if not target.numel():
            continue
        piece = pieces[member]
        if piece.dtype is not target.dtype:
            piece = piece.view(target.dtype)
        # One piece after the other, so that all members round alike.
        if request.reduction is None or member == 0:
            target.copy_(piece)
        else:
            FOLDS[request.reduction](target, piece)


def as_bytes(flat: Tensor) -> Tensor:
    return flat if flat.dtype is torch.uint8 else flat.view(torch.uint8)
