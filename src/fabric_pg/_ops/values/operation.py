"""The exchanges behind one operation, under that operation's name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar, cast

import torch
from torch import Tensor

from fabric_pg._arguments import Duration
from fabric_pg._comm.communicator import Communicator
from fabric_pg._comm.plan import Plan
from fabric_pg._diagnosis import blame
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._process.stacks import calling_line
from fabric_pg._transports.check import are_short
from fabric_pg._transports.protocol import Call

T = TypeVar("T")

Convention = Literal["sum", "local"]


class _Renamed(NamedTuple):
    """A planner under another name. Equal ones are one planner to the plan cache."""

    prepare: Callable[..., Plan[Any]]
    op: str
    terms: tuple[str, ...]

    def __call__(self, comm: Communicator, *arguments: Any) -> Plan[Any]:
        return replace(self.prepare(comm, *arguments), call=Call(self.op, self.terms))


@dataclass(slots=True)
class Operation:
    """One by-value operation, whose exchanges all go by its name."""

    comm: Communicator
    timeout: Duration | None
    op: str
    terms: tuple[str, ...] = ()
    source: str = ""
    # Of the first exchange.
    number: int | None = None
    # A replayed exchange has no number and no line, which a backward pass needs.
    may_replay: bool = True

    def __post_init__(self) -> None:
        self.comm.require_usable()

    def describe(self) -> Call:
        self.source = self.source or calling_line()
        return Call(self.op, self.terms, source=self.source)

    def run(self, prepare: Callable[..., Plan[T]], *arguments: Any) -> T:
        """`prepare` gets the communicator and the arguments. The terms must cover all that its own call would."""
        call = self.describe()

        def renamed() -> Plan[T]:
            plan = prepare(self.comm, *arguments)
            plan.call = call
            return plan

        result = self.comm.exchange(renamed, self.timeout)
        self.number = self.number or call.number
        return result

    def replay(self, prepare: Callable[..., Plan[T]], *arguments: Any) -> T:
        """Like `run`, through the plan cache. Long terms would make that large."""
        if not (self.may_replay and are_short(self.terms)):
            return self.run(prepare, *arguments)
        planner = cast(Callable[..., Plan[T]], _Renamed(prepare, self.op, self.terms))
        return self.comm.replay_or_exchange(planner, arguments, self.timeout)

    def expect_backward(self) -> None:
        self.may_replay = False

    def confirm_read(self, value: Any) -> None:
        """Once the host has read it for a Python result. An aborted NCCL call may have written it.

        A rank that has aborted takes part in no exchange. So only one outside the group can have done that unseen.
        """
        control = self.comm.control
        if isinstance(value, Tensor) and value.is_cuda and self.comm.members.size < control.size:
            with control.failure.delivering():
                control.raise_if_failed_anywhere()

    def for_backward(self) -> "Operation":
        """The number keeps two backward passes that look alike from being taken for each other."""
        return Operation(
            self.comm, self.timeout, f"{self.op}.backward", (f"of call {self.number}",), self.source, may_replay=False
        )

    def disagree(self, reason: Reason, values: Mapping[int, str], sources: Mapping[int, str]) -> NoReturn:
        """For what the members learn of each other in an exchange. Both mappings are by member."""
        members = self.comm.members
        values, sources = ({members.ranks[member]: text for member, text in side.items()} for side in (values, sources))
        raise self.fail(blame.for_disagreement(reason, values, members.name, self.op, sources, self.number)).error()

    def fail(self, cause: Cause) -> Cause:
        """For a caller that is about to raise."""
        cause = self.comm.control.fail(cause)
        self.comm.control.failure.mark_delivered()
        return cause


def require_convention(grad: Any) -> None:
    if grad not in ("sum", "local"):
        raise ValueError(
            f"`grad` must be 'sum', if the members' losses add up as under DDP, or 'local', if all hold the same loss. "
            f"It is {grad!r}."
        )


def needs_grad(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()
