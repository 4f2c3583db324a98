"""Tracks this rank's progress: which calls it has entered, and which are pending."""

import math
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from fabric_pg._diagnosis.records import OpRecord, RankReport
from fabric_pg._process import clock
from fabric_pg._text import clip
from fabric_pg._transports.protocol import NOWHERE, Call

WORLD = "world"
_MOST_REPORTED = 64
_FUTURE_THREAD = -1


@dataclass(eq=False, slots=True)
class PendingOp:
    """A call that has begun and not ended."""

    group: str
    # Tells this group from others of its name.
    key: str
    call: Call
    # Global ranks.
    peers: tuple[int, ...]
    timeout: float
    # Whether the program is blocked on it. An asynchronous call blocks once it is waited for.
    blocking: bool = True
    # Whether it has had its warning, or is meant to be long.
    is_quiet: bool = False
    is_foreign: bool = False
    # Of a point-to-point call.
    tag: int = 0
    # The thread that can do nothing else until it ends.
    thread: int | None = None
    is_on_gpu: bool = False
    # Whether the GPU's default stream waits for it, and with that for all members.
    holds_stream: bool = False
    started: float = field(default_factory=clock.now)
    # Seconds in all, blocking, and holding a thread or a stream. The watchdog counts them, and leaves out pauses.
    waited: float = 0.0
    blocked: float = 0.0
    held: float = 0.0
    # For NCCL calls, which end without any thread of ours noticing.
    has_ended: Callable[[], bool] = lambda: False

    @classmethod
    def on_world(cls, key: str, op: str, size: int, timeout: float, number: int | None = 0) -> "PendingOp":
        """For a wait in the store that all ranks take part in."""
        return cls(WORLD, key, Call(op, number=number), tuple(range(size)), timeout)

    @property
    def needs_one_peer(self) -> bool:
        return self.call.op == "recv" and len(self.peers) > 1

    @property
    def is_left_to_gpu(self) -> bool:
        return self.is_on_gpu and self.timeout == math.inf

    def advance(self, seconds: float) -> None:
        self.waited += seconds
        if self.blocking or self.thread is not None:
            self.blocked += seconds
        if self.thread is not None or self.holds_stream:
            self.held += seconds

    def hold_thread(self, for_now: bool = False) -> None:
        """The calling thread waits for it. Unless that is only `for_now`, it is blocking from here on."""
        self.thread = threading.get_ident()
        self.blocking = self.blocking or not for_now

    def hold_callback(self) -> None:
        """Its end will start a thread, for the callbacks of its future."""
        self.thread, self.blocking = self.thread or _FUTURE_THREAD, True

    def release_thread(self) -> None:
        self.thread = None

    def put_on_gpu(self, holds_stream: bool) -> None:
        self.is_on_gpu, self.holds_stream = True, holds_stream

    def leave_to_gpu(self, has_ended: Callable[[], bool], is_quiet: bool) -> None:
        """From here on, torch's watchdog times it."""
        self.has_ended, self.timeout, self.is_quiet = has_ended, math.inf, is_quiet

    def block(self) -> None:
        self.blocking = True

    def silence(self) -> None:
        self.is_quiet = True

    def ends_when(self, has_ended: Callable[[], bool]) -> None:
        self.has_ended = has_ended

    def expire_within(self, seconds: float) -> None:
        self.timeout = min(self.timeout, self.waited + seconds)

    def restart_timeout(self, seconds: float) -> None:
        self.timeout = self.waited + seconds

    def record(self) -> OpRecord:
        return OpRecord(
            group=self.group,
            key=self.key,
            op=self.call.op,
            call=str(self.call),
            source=self.call.source,
            number=self.call.number,
            peers=list(self.peers),
            blocking=self.blocking or self.thread is not None,
            needs_one_peer=self.needs_one_peer,
            started=self.started,
            is_foreign=self.is_foreign,
            api=self.call.api,
            moment=self.call.moment,
            tag=self.tag,
            data=clip(self.call.terms[0]) if self.call.terms and self.call.number is None else "",
            holds_thread=self.thread is not None,
            is_on_gpu=self.is_on_gpu,
            holds_stream=self.holds_stream,
        )


class OpTracker:
    """The pending calls of one rank. Any thread may use it: each change is one atomic operation on a dict or set."""

    def __init__(self) -> None:
        # By key, the sequence number of the last call entered in each open group. Opening the group is call 0.
        self.entered: dict[str, int] = {}
        self._ops: dict[PendingOp, bool] = {}
        # The messages that have ended: by receiver those sent, and under None those received.
        self._messages: Counter[int | None] = Counter()
        self._counting = threading.RLock()
        self._blockers: dict[str, set[object]] = {}

    def blockers(self, key: str) -> set[object]:
        """What keeps a group's calls out of the plan cache, which runs them untracked: an earlier call, a failure."""
        return self._blockers.setdefault(key, set())

    def block_all(self, reason: str) -> None:
        for blockers in list(self._blockers.values()):
            blockers.add(reason)

    def unblock_all(self, reason: str) -> None:
        for blockers in list(self._blockers.values()):
            blockers.discard(reason)

    def begin(self, op: PendingOp) -> None:
        self._ops[op] = True
        if op.call.number is not None:
            self.entered[op.key] = max(op.call.number, self.entered.get(op.key, 0))

    def end(self, op: PendingOp) -> None:
        if self._ops.pop(op, False) and op.call.number is None and op.call.op in ("send", "recv"):
            self.count_message(op.peers[0] if op.call.op == "send" else None)

    def count_message(self, receiver: int | None) -> None:
        """One that has ended. None stands for this rank."""
        with self._counting:
            self._messages[receiver] += 1

    def forget_group(self, key: str) -> None:
        self.entered.pop(key, None)
        self._blockers.pop(key, None)

    def is_pending(self, op: PendingOp) -> bool:
        if op in self._ops and op.has_ended():
            self.end(op)
        return op in self._ops

    def tracked(self) -> list[PendingOp]:
        """It does not query the GPU, so it may include NCCL calls that have ended."""
        return list(self._ops)

    def pending(self) -> list[PendingOp]:
        return [op for op in self.tracked() if self.is_pending(op)]

    def report(self, answers: int = 0) -> RankReport:
        # A program can have any number of asynchronous calls pending. The oldest of each group holds up the rest.
        pending, oldest = self.pending(), dict[str, PendingOp]()
        for op in pending:
            oldest.setdefault(op.key, op)
        pending.sort(key=lambda op: (op.thread is None, oldest[op.key] is not op, not op.blocking))
        with self._counting:
            messages = self._messages.copy()
        return RankReport(
            answers=answers,
            has_left=False,
            has_finished=False,
            error=None,
            entered=dict(self.entered),
            pending=[op.record() for op in pending[:_MOST_REPORTED]],
            is_complete=not any(op.call.number is None for op in pending[_MOST_REPORTED:]),
            received=messages.pop(None, 0),
            sent={str(peer): count for peer, count in messages.items()},
            line="",
            moment=NOWHERE,
            recent=[],
            free_threads=[],
        )
