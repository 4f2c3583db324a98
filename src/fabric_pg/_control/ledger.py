"""This rank's progress: which calls it has entered, and what it is waiting for."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypedDict

from fabric_pg._transports.protocol import Call

_MOST_REPORTED = 64


@dataclass(eq=False, slots=True)
class Wait:
    """A call that has begun and not ended."""

    group: str
    # Tells this group from others of its name.
    key: str
    call: Call
    # Global ranks.
    peers: tuple[int, ...]
    timeout: float
    # Whether the program stands still for it. An asynchronous call blocks once it is waited for.
    blocking: bool = True
    # For NCCL calls, which end without any thread of ours looking on.
    has_ended: Callable[[], bool] = lambda: False
    started: float = field(default_factory=time.monotonic)
    # Kept by the monitor, which leaves out the time for which the process was suspended.
    waited: float = 0.0
    # The part of that for which the program stood still.
    blocked: float = 0.0
    # Whether it has had its warning, or is meant to be long.
    is_quiet: bool = False

    @classmethod
    def at_launch(cls, key: str, size: int, timeout: float) -> "Wait":
        return cls("world", key, Call("setup", number=0), tuple(range(size)), timeout)

    def advance(self, seconds: float) -> None:
        self.waited += seconds
        self.blocked += seconds * self.blocking

    @property
    def takes_any(self) -> bool:
        """Whether one of the peers is enough."""
        return self.call.op == "recv" and len(self.peers) > 1


class WaitReport(TypedDict):
    group: str
    key: str
    op: str
    call: str
    source: str
    number: int | None
    peers: list[int]
    blocking: bool
    takes_any: bool


class Report(TypedDict):
    """A rank's answer to a roll call."""

    answers: int
    left: bool
    # Whether its program has ended too, so that it will make none of torch's own calls either.
    is_done: bool
    # Where its program is. Only a full report says so, and only a full report lists torch's own calls.
    line: str
    # The exception that the rank was handling as it left.
    last_words: str
    entered: dict[str, int]
    waits: list[WaitReport]
    # By key, the names of the last of torch's own calls, up to the one entered.
    history: dict[str, list[str]]


class Ledger:
    """Any thread may use it: each change is one atomic operation on a dict."""

    def __init__(self) -> None:
        # By key, the last call entered in each open group. Opening the group is call 0.
        self.entered: dict[str, int] = {}
        self._waits: dict[Wait, None] = {}
        self._obstacles: dict[str, set[object]] = {}

    def obstacles(self, key: str) -> set[object]:
        """Why a group's next call cannot begin at once and unseen, such as an earlier call that has not ended."""
        return self._obstacles.setdefault(key, set())

    def obstruct_all(self, reason: str = "over") -> None:
        for obstacles in list(self._obstacles.values()):
            obstacles.add(reason)

    def clear_all(self, reason: str) -> None:
        for obstacles in list(self._obstacles.values()):
            obstacles.discard(reason)

    def begin(self, wait: Wait) -> None:
        self._waits[wait] = None
        if wait.call.number is not None:
            self.entered[wait.key] = max(wait.call.number, self.entered.get(wait.key, 0))

    def end(self, wait: Wait) -> None:
        self._waits.pop(wait, None)

    def forget_group(self, key: str) -> None:
        self.entered.pop(key, None)
        self._obstacles.pop(key, None)

    def is_pending(self, wait: Wait) -> bool:
        # Asking the GPU needlessly could spoil the capture of a CUDA graph.
        if wait in self._waits and wait.has_ended():
            self.end(wait)
        return wait in self._waits

    def waits(self) -> list[Wait]:
        """Asks nothing of the GPU, so it may include NCCL calls that have ended."""
        return list(self._waits)

    def pending(self) -> list[Wait]:
        return [wait for wait in self.waits() if self.is_pending(wait)]

    def report(self, answers: int) -> Report:
        # A program can have any number of asynchronous calls pending. The oldest of each group holds up the rest.
        pending, oldest = self.pending(), dict[str, Wait]()
        for wait in pending:
            oldest.setdefault(wait.key, wait)
        pending.sort(key=lambda wait: (oldest[wait.key] is not wait, not wait.blocking))
        waits, entered = [describe(wait) for wait in pending[:_MOST_REPORTED]], dict(self.entered)
        return Report(
            answers=answers, left=False, is_done=False, line="", last_words="", entered=entered, waits=waits, history={}
        )


def describe(wait: Wait) -> WaitReport:
    return WaitReport(
        group=wait.group,
        key=wait.key,
        op=wait.call.op,
        call=str(wait.call),
        source=wait.call.source,
        number=wait.call.number,
        peers=list(wait.peers),
        blocking=wait.blocking,
        takes_any=wait.takes_any,
    )
