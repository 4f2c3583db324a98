"""The exchanges behind one operation, under that operation's name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, TypeVar

import torch
from torch import Tensor

from fabric_pg._arguments import Duration
from fabric_pg._control import blame
from fabric_pg._control.cause import Cause
from fabric_pg._ops.channel import Channel
from fabric_pg._ops.plan import Plan, calling_line
from fabric_pg._transports.protocol import Call

T = TypeVar("T")

Convention = Literal["sum", "local"]


@dataclass(slots=True)
class Calls:
    channel: Channel
    timeout: Duration | None
    op: str
    terms: tuple[str, ...] = ()
    source: str = ""
    # Of the first exchange.
    number: int | None = None

    def __post_init__(self) -> None:
        self.channel.require_usable()

    def describe(self) -> Call:
        self.source = self.source or calling_line()
        return Call(self.op, self.terms, source=self.source)

    def run(self, prepare: Callable[..., Plan[T]], *arguments: Any) -> T:
        """`prepare` gets the channel and the arguments. The terms must cover all that its own call would."""
        call = self.describe()

        def renamed() -> Plan[T]:
            plan = prepare(self.channel, *arguments)
            plan.call = call
            return plan

        result = self.channel.exchange(renamed, self.timeout)
        self.number = self.number or call.number
        return result

    def for_backward(self) -> "Calls":
        """The number keeps two backward passes that look alike from being taken for each other."""
        return Calls(self.channel, self.timeout, f"{self.op}.backward", (f"of call {self.number}",), self.source)

    def disagree(self, texts: Mapping[int, str], sources: Mapping[int, str], advice: str) -> NoReturn:
        """For what the members learn of each other in an exchange. Both are by member."""
        members = self.channel.members
        by_rank = [{members.ranks[member]: text for member, text in it.items()} for it in (texts, sources)]
        title = f"ranks of group {members.name!r} disagree on call {self.number}"
        cause = blame.for_disagreement(title, by_rank[0], advice, sources=by_rank[1], group=members.name, op=self.op)
        raise self.fail(cause).error()

    def fail(self, cause: Cause) -> Cause:
        """For a caller that is about to raise."""
        self.channel.job.is_reported = True
        return self.channel.job.fail(cause)


def require_convention(grad: Any) -> None:
    if grad not in ("sum", "local"):
        raise ValueError(
            f"`grad` must be 'sum', if the members' losses add up as under DDP, or 'local', if all hold the same loss. "
            f"It is {grad!r}."
        )


def needs_grad(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()
