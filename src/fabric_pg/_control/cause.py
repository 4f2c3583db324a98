"""Why a job failed, in a form that travels between ranks."""

import json
from collections.abc import Iterable
from dataclasses import astuple, dataclass

from fabric_pg._errors import (
    AbortedError,
    CollectiveError,
    CollectiveTimeoutError,
    MismatchError,
    PeerFailedError,
)
from fabric_pg._text import clip

# The store takes no value of over 8 MB, and every rank prints it.
_LONGEST_MESSAGE = 40_000
_MOST_RUNS = 32
_KINDS = {kind.__name__: kind for kind in (AbortedError, CollectiveTimeoutError, MismatchError, PeerFailedError)}


@dataclass(frozen=True)
class Cause:
    kind: type[CollectiveError]
    message: str
    ranks: tuple[int, ...] = ()
    group: str | None = None
    op: str | None = None
    # Whether `ranks` seem to be gone, so that a recovery need not wait for them.
    is_loss: bool = False
    # Whether somebody wants the program to end.
    is_interruption: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", clip(self.message, _LONGEST_MESSAGE))

    @property
    def is_final(self) -> bool:
        """Whether a restart would be pointless or unwanted."""
        return self.is_interruption or self.kind is MismatchError

    def error(self) -> CollectiveError:
        """A new exception each time, so that tracebacks do not pile up in one."""
        return self.kind(self.message, ranks=self.ranks, group=self.group, op=self.op)

    def encode(self) -> str:
        return json.dumps([self.kind.__name__, *astuple(self)[1:]])

    @classmethod
    def decode(cls, data: bytes | str) -> "Cause":
        kind, message, ranks, *rest = json.loads(data)
        return cls(_KINDS[kind], message, tuple(ranks), *rest)


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 2', 'ranks 0, 1, 3' or 'ranks 0-6, 8'."""
    runs: list[list[int]] = []
    ordered = sorted(ranks)
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = (f"{run[0]}-{run[-1]}" if len(run) > 3 else ", ".join(map(str, run)) for run in runs[:_MOST_RUNS])
    text = f"rank{'s' * (len(ordered) != 1)} {', '.join(parts)}"
    left_out = sum(map(len, runs[_MOST_RUNS:]))
    return f"{text} and {left_out:,} more" if left_out else text
