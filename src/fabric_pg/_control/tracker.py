"""Tracks this rank's progress: which calls it has entered, and which are pending."""

from collections.abc import Callable
from dataclasses import dataclass, field

from fabric_pg._diagnosis.records import OpRecord, RankReport
from fabric_pg._process import clock
from fabric_pg._transports.protocol import Call

WORLD = "world"
_MOST_REPORTED = 64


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
    started: float = field(default_factory=clock.now)
    # The watchdog counts these two, and leaves out pauses of the process. The second is the time spent blocking.
    waited: float = 0.0
    blocked: float = 0.0
    # For NCCL calls, which end without any thread of ours noticing.
    has_ended: Callable[[], bool] = lambda: False

    @classmethod
    def on_world(cls, key: str, op: str, size: int, timeout: float, number: int | None = 0) -> "PendingOp":
        """For a wait in the store that all ranks take part in."""
        return cls(WORLD, key, Call(op, number=number), tuple(range(size)), timeout)

    @property
    def needs_one_peer(self) -> bool:
        return self.call.op == "recv" and len(self.peers) > 1

    def advance(self, seconds: float) -> None:
        self.waited += seconds
        if self.blocking:
            self.blocked += seconds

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
            blocking=self.blocking,
            needs_one_peer=self.needs_one_peer,
        )


class OpTracker:
    """The pending calls of one rank. Any thread may use it: each change is one atomic operation on a dict or set."""

    def __init__(self) -> None:
        # By key, the sequence number of the last call entered in each open group. Opening the group is call 0.
        self.entered: dict[str, int] = {}
        self._ops: dict[PendingOp, None] = {}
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
        self._ops[op] = None
        if op.call.number is not None:
            self.entered[op.key] = max(op.call.number, self.entered.get(op.key, 0))

    def end(self, op: PendingOp) -> None:
        self._ops.pop(op, None)

    def forget_group(self, key: str) -> None:
        self.entered.pop(key, None)
        self._blockers.pop(key, None)

    def is_pending(self, op: PendingOp) -> bool:
        # Querying the GPU needlessly could spoil the capture of a CUDA graph.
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
        pending.sort(key=lambda op: (oldest[op.key] is not op, not op.blocking))
        return RankReport(
            answers=answers,
            has_left=False,
            has_finished=False,
            error=None,
            entered=dict(self.entered),
            pending=[op.record() for op in pending[:_MOST_REPORTED]],
            line="",
            history={},
        )
