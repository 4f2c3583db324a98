"""Entering results that are already computed into the autograd graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fabric_pg._comm.atomicity import all_or_nothing
from fabric_pg._ops.values.fusion import reduce_all
from fabric_pg._ops.values.operation import Convention, Operation

# None for a result that the loss does not depend on.
Gradients = Sequence[Tensor | None]
Model = tuple[torch.Size, torch.dtype, torch.device]
# From the gradients of the results to those of the inputs.
Differentiate = Callable[[Gradients], Gradients]


def attach(
    results: Sequence[Tensor],
    inputs: Sequence[Tensor],
    differentiate: Differentiate,
    operation: Operation,
    grad: Convention,
) -> tuple[Tensor, ...]:
    """One node for all, so that a backward pass makes one exchange whichever of the results it uses.

    The results require grad even if no input does: a member that has only received must still join that exchange.
    """
    if grad == "sum":
        differentiate = functools.partial(_exchange_gradients, operation, differentiate)
    anchor = torch.empty(0, device=results[0].device, requires_grad=True)
    attached: tuple[Tensor, ...] = _Node.apply(list(results), differentiate, anchor, *inputs)  # type: ignore[no-untyped-call]
    return attached


def or_zeros(gradients: Gradients, models: Sequence[Model]) -> list[Tensor]:
    return [
        torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient
        for gradient, (shape, dtype, device) in zip(gradients, models, strict=True)
    ]


def models_of(tensors: Sequence[Tensor]) -> list[Model]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]


def add_up(
    operation: Operation, gradients: Gradients, models: Sequence[Model], extras: Sequence[Tensor] = ()
) -> Gradients:
    """The sums over all members of the gradients, then of `extras`.

    A result that no member has used gets None. A zero would turn into NaN at an infinite slope behind it.
    """
    uses = [int(gradient is not None) for gradient in gradients] if len(gradients) > 1 else []
    sums, uses_of_all, _ = reduce_all(operation, "sum", [*or_zeros(gradients, models), *extras], uses)
    return [None if index < len(uses) and not uses_of_all[index] else total for index, total in enumerate(sums)]


@all_or_nothing(lambda operation: operation.comm)
def _exchange_gradients(operation: Operation, differentiate: Differentiate, gradients: Gradients) -> Gradients:
    return differentiate(gradients)


class _Node(torch.autograd.Function):
    """The autograd node of a by-value operation."""

    @staticmethod
    def forward(ctx: Any, results: list[Tensor], differentiate: Differentiate, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.differentiate = differentiate
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        # With `once_differentiable`, `autograd.grad` would leave this part out of a second derivative, and not raise.
        if torch.is_grad_enabled() and any(gradient is not None and gradient.requires_grad for gradient in gradients):
            raise RuntimeError("A collective call has no second derivative. Keep it out of `create_graph=True`.")
        with torch.no_grad():
            return (None, None, None, *ctx.differentiate(gradients))
