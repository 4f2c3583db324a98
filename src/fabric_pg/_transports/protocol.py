"""What the layers above ask of a transport, and how it answers."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from fabric_pg._process.limits import resource_limit_hit
from fabric_pg._process.threads import Task
from fabric_pg._text import clip, fingerprint

T = TypeVar("T")

Kind = Literal[
    "barrier",
    "broadcast",
    "all_reduce",
    "reduce",
    "all_gather",
    "gather",
    "scatter",
    "reduce_scatter",
    "all_to_all",
    "send",
    "recv",
]

# Every transport can add and multiply these.
NATIVE_DTYPES = (torch.uint8, torch.int8, torch.int32, torch.int64, torch.float32, torch.float64)
# Tags from here up are our own.
TAG_LIMIT = 1 << 30
# Characters that one member takes in, to explain a mismatch.
_ALL_TERMS = 64 << 20


def spec(tensor: Tensor) -> str:
    """'float32[2, 3]'. All tensors of one element count as one shape."""
    return _spec(tensor.dtype, tensor.shape)


@functools.lru_cache(maxsize=1024)
def _spec(dtype: torch.dtype, shape: torch.Size) -> str:
    return f"{str(dtype).removeprefix('torch.')}{'[1]' if shape.numel() == 1 else list(shape)}"


def tag_terms(tag: int) -> tuple[str, ...]:
    return (f"tag={tag}",) if tag else ()


class Moment(NamedTuple):
    """Where a Trainer is in its run."""

    hook: str = ""
    loop: str = ""
    epoch: int | None = None
    batch: int | None = None
    # Whether the loop has ended, and `batch` was its last.
    is_past: bool = False
    # Whether the epoch's last training batch is over.
    has_trained_epoch: bool = False


NOWHERE = Moment()
# The group, number, op, terms, api, moment and source of a call. A plain tuple, since every foreign call makes one.
EarlierCall = tuple[str, int | None, str, Sequence[str], str, Moment, str]


@dataclass(slots=True)
class Call:
    """One call as the user made it. The check compares it between ranks, and errors quote it."""

    op: str
    # What all members must agree on: types, shapes, reduction, root.
    terms: tuple[str, ...] = ()
    # Type and shape by member, for pieces that only their two ends know.
    sends: tuple[str, ...] = ()
    receives: tuple[str, ...] = ()
    # Counts the group's collective calls from 1. Point-to-point calls have none.
    number: int | None = None
    # From here on, the fields are shown and never compared.
    source: str = ""
    # Only foreign calls have these: the function that the program has called, and this rank's calls before.
    api: str = ""
    moment: Moment = NOWHERE
    earlier: Sequence[EarlierCall] = ()

    def split(self, sends: tuple[str, ...], receives: tuple[str, ...]) -> None:
        self.sends, self.receives = sends, receives

    def place(self, number: int | None, earlier: Sequence[EarlierCall]) -> None:
        self.number, self.earlier = number, earlier

    def with_term(self, old: str, new: str) -> "Call":
        def swap(terms: tuple[str, ...]) -> tuple[str, ...]:
            return tuple([new if term == old else term for term in terms]) if terms else ()

        return Call(self.op, swap(self.terms), swap(self.sends), swap(self.receives))

    def __str__(self) -> str:
        return clip(self.in_full())

    def in_full(self) -> str:
        return self.op if " " in self.op and not self.terms else f"{self.op}({', '.join(self.terms)})"

    def encode(self, receivers: int = 1) -> bytes:
        """Terms that would not fit, if all members sent as many, are cut down."""
        terms, text = self.terms, ", ".join(self.terms)
        if len(text) * receivers > _ALL_TERMS:
            terms = (fingerprint(text),)
        shown = [self.source, self.api, self.moment, self.earlier]
        return json.dumps([self.op, terms, self.sends, self.receives, self.number, *shown]).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Call":
        op, terms, sends, receives, number, source, api, moment, earlier = json.loads(data)
        return cls(op, tuple(terms), tuple(sends), tuple(receives), number, source, api, Moment(*moment), earlier)


@dataclass(slots=True)
class Request:
    """The data movement of one call. Tensors are flat and contiguous, and members count within the group.

    `sends` and `receives` say all: what goes to each member, and where each member's data belongs. With a
    `reduction`, all of `receives` is one tensor, into which the pieces are folded. Without one, the tensors are
    bytes. `kind` and `root` let a transport choose a better algorithm than sending every piece.
    """

    kind: Kind
    sends: dict[int, Tensor] = field(default_factory=dict)
    receives: dict[int, Tensor] = field(default_factory=dict)
    reduction: str | None = None
    root: int = 0
    tag: int = 0

    @property
    def is_p2p(self) -> bool:
        return self.kind in ("send", "recv")

    @property
    def nbytes(self) -> int:
        """The size of what this member gives or of what it takes, whichever is larger."""
        if self.kind in ("all_reduce", "broadcast", "reduce", "recv"):
            return next(iter((self.sends or self.receives).values())).nbytes
        given = 0 if self.kind == "all_gather" else sum(piece.nbytes for piece in self.sends.values())
        return max(given, 0 if self.reduction else sum(piece.nbytes for piece in self.receives.values()))


class Transfer(Protocol):
    """Something under way."""

    def poll(self, seconds: float) -> bool:
        """Wait at most `seconds`, and tell whether it has finished. Giving up on a poll harms nothing."""


class Capabilities(NamedTuple):
    """What a transport can reduce beyond the sums, products and integer comparisons that all can."""

    # It takes these dtypes as they are for every reduction, and a NaN wins its `min` and `max`.
    exact_dtypes: tuple[torch.dtype, ...] = ()
    has_mean: bool = False
    adds_16_bit_floats: bool = False


class Transport(Protocol):
    """Carries the CPU collectives of one group, one at a time."""

    @property
    def name(self) -> str: ...

    @property
    def capabilities(self) -> Capabilities: ...

    def start(self, request: Request, call: Call, seconds: float) -> Transfer:
        """Begin without blocking. In a checked group, no data arrives unless the calls agree.

        The caller enforces the deadline; `seconds` only tells how long the transport must be willing to wait.
        """

    def abort(self) -> None:
        """Make all that is under way fail, here and at the peers."""

    def close(self) -> None:
        """Free sockets and threads. After an abort this may block, so call it on a spare thread."""


class BrokenConnectionError(Exception):
    """A peer's connection is gone. The control plane finds out why."""


def connection_from(connecting: Task[T]) -> T:
    """The result of one of torch's constructors. Its error is the network's, unless this process has hit a limit."""
    if isinstance(connecting.error, RuntimeError) and resource_limit_hit(connecting.error) is None:
        raise BrokenConnectionError(str(connecting.error))
    return connecting.result()


class DisagreementError(Exception):
    """The check failed."""

    def __init__(self, calls: dict[int, Call]) -> None:
        super().__init__()
        self.calls = calls


Steps = Iterator[Transfer]


class MultiStepTransfer:
    """A transfer written as a generator, which yields each thing that it must wait for."""

    def __init__(self, phases: Steps) -> None:
        self._phases = phases
        self._current = next(phases, None)

    def poll(self, seconds: float) -> bool:
        while self._current is not None:
            if not self._current.poll(seconds):
                return False
            self._current = next(self._phases, None)
        return True
