"""The operations that return new values, on a collective and on each of its groups."""

import contextlib
from abc import ABC, abstractmethod
from typing import Any, Literal, TypeVar

from torch import Tensor
from torch.nn import Module

from fabric_pg._arguments import Duration
from fabric_pg._comm.atomicity import all_or_nothing
from fabric_pg._comm.communicator import Communicator
from fabric_pg._errors import GroupError
from fabric_pg._metrics.binding import GroupHandle, bind
from fabric_pg._ops.values import joining, reducing, sharing
from fabric_pg._ops.values.operation import Operation
from fabric_pg._runtime.runtime import Runtime

T = TypeVar("T")
M = TypeVar("M", bound=Module)

Grad = Literal["sum", "local"]
Timeout = Duration | None


def open_comm_of(owner: "ByValue") -> Communicator | None:
    """Unlike `_comm`, it opens nothing and never raises."""
    if owner._runtime.groups.is_new and owner._runtime.origin is None:
        return None
    with contextlib.suppress(RuntimeError, GroupError):
        return owner._comm()
    return None


operation = all_or_nothing(open_comm_of)


class ByValue(ABC):
    """The operations that return new values and stay in the autograd graph. `TorchCollective` has their arguments."""

    _runtime: Runtime

    @abstractmethod
    def _comm(self) -> Communicator:
        """The open group, or an error that says why there is none."""

    @abstractmethod
    def _handle(self) -> GroupHandle:
        """Of the group that the operations run on, also before it is open."""

    @operation
    def sum(self, x: Any, *, grad: Grad = "sum", timeout: Timeout = None) -> Any:
        """The sum over all members, in the form of `x`. Integers add up in 64 bits."""
        return reducing.reduce(Operation(self._comm(), timeout, "sum"), x, grad=grad)

    @operation
    def mean(self, x: Any, weight: float | Tensor | None = None, *, grad: Grad = "sum", timeout: Timeout = None) -> Any:
        """The mean over all members, in the form of `x`. That of integers is a float.

        A member whose `weight` is 0 does not count, whatever its value. If all have 0, the mean is NaN.
        """
        return reducing.reduce(Operation(self._comm(), timeout, "mean"), x, weight, grad)

    @operation
    def min(self, x: T, *, timeout: Timeout = None) -> T:
        """The smallest value, element by element. A NaN wins. Its gradient is that of ``grad="sum"``."""
        return reducing.reduce(Operation(self._comm(), timeout, "min"), x)  # type: ignore[no-any-return]

    @operation
    def max(self, x: T, *, timeout: Timeout = None) -> T:
        """The largest value, element by element. A NaN wins. Its gradient is that of ``grad="sum"``."""
        return reducing.reduce(Operation(self._comm(), timeout, "max"), x)  # type: ignore[no-any-return]

    @operation
    def any(self, flag: bool | Tensor, *, timeout: Timeout = None) -> bool:
        """Whether `flag` is true on any member. The exchange never touches the GPU."""
        return reducing.vote(Operation(self._comm(), timeout, "any"), flag)

    @operation
    def all(self, flag: bool | Tensor, *, timeout: Timeout = None) -> bool:
        """Whether `flag` is true on every member. The exchange never touches the GPU."""
        return reducing.vote(Operation(self._comm(), timeout, "all"), flag)

    @operation
    def cat(self, tensor: Tensor, dim: int = 0, *, grad: Grad = "sum", timeout: Timeout = None) -> Tensor:
        """Every member's tensor, joined along `dim` in the group's order. Their lengths may differ, or be 0."""
        return joining.cat(Operation(self._comm(), timeout, "cat"), tensor, dim, grad)

    @operation
    def stack(self, tensor: Tensor, *, grad: Grad = "sum", timeout: Timeout = None) -> Tensor:
        """Every member's tensor, along a new first dimension in the group's order."""
        return joining.stack(Operation(self._comm(), timeout, "stack"), tensor, grad)

    @operation
    def collect(self, obj: T, *, timeout: Timeout = None) -> list[T]:
        """A copy of every member's object, in the group's order. They travel as pickles, and carry no gradient."""
        return sharing.collect(Operation(self._comm(), timeout, "collect"), obj)

    @operation
    def share(
        self,
        obj: Any,
        src: int | None = None,
        *,
        group_src: int | None = None,
        grad: Grad = "sum",
        timeout: Timeout = None,
    ) -> Any:
        """A copy of the root's object, which travels as a pickle. What the others pass does not matter."""
        return sharing.share(Operation(self._comm(), timeout, "share"), obj, src, group_src, grad)

    def bind_metric(self, metric: M) -> M:
        """Make a torchmetrics metric, collection or wrapper sync over this group, and return it. Local.

        From then on every member makes each call of its ``compute()``, and gets the value on the data of all.
        """
        bind(self._handle(), metric)
        return metric
