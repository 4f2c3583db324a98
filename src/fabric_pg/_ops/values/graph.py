"""Entering results that are already computed into the autograd graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# From the gradients of the results to those of the inputs.
Differentiate = Callable[[Sequence[Tensor]], Sequence[Tensor | None]]


def attach(results: Sequence[Tensor], inputs: Sequence[Tensor], differentiate: Differentiate) -> tuple[Tensor, ...]:
    """One node for all, so that a backward pass makes one exchange whichever of the results it uses.

    The results require grad even if no input does: a member that has only received must still join that exchange.
    """
    anchor = torch.empty(0, device=results[0].device, requires_grad=True)
    attached: tuple[Tensor, ...] = _Node.apply(list(results), differentiate, anchor, *inputs)  # type: ignore[no-untyped-call]
    return attached


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], differentiate: Differentiate, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.differentiate = differentiate
        # Views of one buffer could not be changed in place afterwards.
        return tuple(result.clone() if len(results) > 1 else result.detach() for result in results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return (None, None, None, *ctx.differentiate(gradients))
