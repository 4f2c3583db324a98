"""An operation that is ready to run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from fabric_pg._compat import CPU, inference_mode, mark_written
from fabric_pg._transports.protocol import Call, Request, Transfer

T = TypeVar("T")


@dataclass(slots=True)
class Plan(Generic[T]):
    """A validated call: its description, its data movement, and how to make its result."""

    call: Call
    request: Request
    # Runs once the data has moved. Gives the result, or the call's next exchange.
    finish: Callable[[], "T | Plan[T]"]
    # Where the request's tensors are.
    device: torch.device = CPU
    # Must have ended before the request starts.
    after: Transfer | None = None
    # Whether a long wait is no reason for a warning.
    is_quiet: bool = False


@dataclass(slots=True)
class Finish(Generic[T]):
    """What is left to do once the data has moved."""

    result: T
    outputs: Sequence[Tensor] = ()
    copies: Sequence[tuple[Tensor, Callable[[], Tensor]]] = ()

    def __call__(self) -> T:
        for tensor, compute in self.copies:
            with inference_mode():
                values = compute()
                if values.data_ptr() != tensor.data_ptr():
                    tensor.copy_(values.view(tensor.shape))
        mark_written(self.outputs)
        return self.result
