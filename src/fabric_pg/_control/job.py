"""One rank's view of the job: its peers, its progress, and the first failure."""

import logging
import os
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn, TypeVar, cast

from torch.distributed import ProcessGroup, Store

from fabric_pg._control.board import FAILED, LEFT, Board
from fabric_pg._control.cause import Cause
from fabric_pg._control.diagnostics import logging_errors
from fabric_pg._control.ledger import Ledger, Report
from fabric_pg._control.line import Line
from fabric_pg._control.program import Program
from fabric_pg._control.roster import Identity, Roster
from fabric_pg._control.torch_calls import TorchCalls
from fabric_pg._errors import AbortedError, CollectiveError, GroupClosedError, PeerFailedError
from fabric_pg._limits import require_room, shortage_behind
from fabric_pg._text import text_of
from fabric_pg._threads import Deadline, Outcome, Task

T = TypeVar("T")

# Every wait is cut into slices this long, and looks for a failure and for Ctrl+C between them.
SLICE = 0.025

_TICK = 0.15
# Larger jobs tick more slowly, so that the store sees no more requests than from this many ranks.
_RANKS_AT_FULL_RATE = 384
# Of what the program has to say in a cause. The store takes no value of over 8 MB.
_LONGEST_TEXT = 16_000
# What the control plane needs to start.
_OWN_SOCKETS, _OWN_THREADS = 4, 3

log = logging.getLogger("fabric_pg")


class Job:
    """A job of one rank has no store, and starts no thread until it fails."""

    def __init__(
        self,
        rank: int,
        size: int,
        store: Store | None,
        store_host: int | None,
        abort: Callable[[Cause], None],
        process_groups: Callable[[], list[ProcessGroup]] = list,
    ) -> None:
        """`process_groups` gives those that the job answers for."""
        self.rank = rank
        self.size = size
        self.store_host = store_host
        # The ranks beside a store that belongs to the launcher, if this rank is not one of them.
        self.store_neighbours: tuple[int, ...] = ()
        self.roster = Roster(rank, {rank: Identity.of_this_process()})
        # How often this rank looks into the store.
        self.tick = _TICK * max(size / _RANKS_AT_FULL_RATE, 1)
        self.ledger = Ledger()
        self.program = Program()
        self.torch_calls = TorchCalls(process_groups, self.program)
        self.failure: Cause | None = None
        self.failed_at = 0.0
        self.ended_at_failure: list[int] = []
        self.has_lost_store = False
        # Whether some rank had closed the job in good order before it failed.
        self.had_departures = False
        self.generation = 0
        # After a suspension, how many of a peer's heartbeats are yet to show that the job has not gone on without us.
        self.beats_to_hear = 0
        # Whether the failure has reached this rank's program.
        self.is_reported = False
        # A failure that the store's host has learnt of after its own orderly end.
        self.later_failure: Cause | None = None
        self.are_groups_aborted = False
        self._deferred_failure: Cause | None = None
        self._publication: Outcome[Cause | None] | None = None
        self._pid = os.getpid()
        self._abort: Callable[[Cause], None] | None = abort
        self._aborting: Task[None] | None = None
        self._lock = threading.RLock()
        self.line: Line | None = None
        if store is not None:
            self._open_line(store)

    def _open_line(self, store: Store) -> None:
        try:
            require_room(self.rank, sockets=_OWN_SOCKETS, threads=_OWN_THREADS)
        except OSError as error:
            # The peers must hear of it, and there may be no thread or socket to tell them with but the caller's.
            raise Board.of_next_job(store, self.rank, is_shared=True).publish(self.cause_for(error)).error() from None
        self.line = Line(lambda: Board.of_next_job(store, self.rank), self.lose_store, self.fail_with)

    @property
    def is_own_process(self) -> bool:
        return os.getpid() == self._pid

    def require_own_process(self) -> None:
        if not self.is_own_process:
            raise RuntimeError("A process forked from a rank, such as a DataLoader worker, cannot use its groups.")

    def raise_if_failed(self) -> None:
        if self.failure is not None:
            raise self.failure.error()

    def ask(self, request: Callable[[Board], T], deadline: Deadline | None = None) -> T:
        """Make a store request. Raises the job's failure, or `TimeoutError` at the deadline."""
        assert self.line is not None
        outcome = self.line.submit(request)
        while not outcome.poll(SLICE):
            self._raise_if_over()
            if deadline is not None and not deadline.remaining:
                raise TimeoutError("The job's store does not answer.")
        self._raise_if_over()
        return cast(T, outcome.result())

    def _raise_if_over(self) -> None:
        self.raise_if_failed()
        if self._abort is None:
            raise GroupClosedError("The collective was torn down by another thread during this call.")

    def full_report(self, answers: int) -> Report:
        report = self.ledger.report(answers)
        with logging_errors("see where this rank's program is"):
            report["line"] = self.program.line()
            for call in self.torch_calls.read():
                report["entered"][call.wait["key"]] = call.entered
                report["history"][call.wait["key"]] = call.history
                if not call.is_finished or self.program.is_cut_off:
                    report["waits"].append(call.wait)
        return report

    def confirm(self) -> None:
        """Raise a failure that the monitor has yet to see. Every rank publishes its cause before it aborts."""
        if self.line is not None and (cause := self.ask(Board.failure)) is not None:
            self.accept(cause)
            raise (self.failure or cause).error()

    def look_for_failure(self, board: Board) -> bool:
        """A store request that takes the job's failure if there is one, and tells whether there is."""
        cause = board.failure()
        if cause is None and (death := self.find_dead_neighbours(board)):
            cause = board.publish(death)
        if cause is not None:
            self.accept(cause)
        return cause is not None

    def find_dead_neighbours(self, board: Board) -> Cause | None:
        if not (ended := self.roster.ended(self.roster.neighbours)):
            return None
        beats = board.beats(ended)
        self.roster.neighbours = [rank for rank in self.roster.neighbours if rank not in ended]
        if not (dead := tuple(rank for rank in ended if beats.get(rank) not in (LEFT, FAILED))):
            return None
        message = f"{self.roster.describe(dead)} died. Was it killed, perhaps for lack of memory, or did it crash?"
        return Cause(PeerFailedError, message, dead, is_loss=True)

    def fail(self, cause: Cause, patience: float = 1.0) -> Cause:
        """Fail the job on all ranks, unless it has failed already. Returns the first cause.

        The cause is published before any socket closes, so that peers blame the right rank.
        """
        if self.failure is None and self.line is not None and self._abort is not None:
            first = self._publication = self.line.submit(lambda board: board.publish(cause))
            if first.poll(patience) and first.error is None:
                cause = first.result() or cause
        self.accept(cause)
        return self.failure or cause

    def fail_at_next_call(self, cause: Cause | None) -> None:
        """None takes that back."""
        self._deferred_failure = cause
        if cause is None:
            self.ledger.clear_all("deferred failure")
        else:
            self.ledger.obstruct_all("deferred failure")

    def begin_call(self) -> None:
        """After its entry in the ledger: either the store's thread sees that, or this sees the deferred failure."""
        if (cause := self._deferred_failure) is not None and self.is_own_process:
            self.fail(cause)

    def await_publication(self, seconds: float) -> None:
        if self._publication is not None:
            self._publication.poll(seconds)

    def fail_and_raise(self, cause: Cause) -> NoReturn:
        raise self.fail(cause).error() from None

    def fail_with(self, error: BaseException) -> None:
        """Tell the peers that this rank raised."""
        if self.failure is None:
            self.fail(self.cause_for(error))

    def cause_for(self, error: BaseException) -> Cause:
        who = self.roster.describe([self.rank])
        message = f"{who} raised {format_error(error)}"
        if (shortage := shortage_behind(error)) is not None and shortage not in message:
            message = f"{who} {shortage}\nIt raised {format_error(error)}"
        return Cause(PeerFailedError, message, (self.rank,), is_interruption=not isinstance(error, Exception))

    def abort(self, reason: str) -> None:
        # A child shares the rank's sockets, and would break them behind its back.
        self.require_own_process()
        message = f"{self.roster.describe([self.rank])} aborted the job{': ' * bool(reason)}{reason[:_LONGEST_TEXT]}"
        # A blocked call must be free within a quarter of a second, even if the store is slow.
        self.fail(Cause(AbortedError, message, (self.rank,)), patience=0.15)

    def accept(self, cause: Cause) -> None:
        """Take a cause as this rank's first, and start the abort."""
        with self._lock:
            if self.failure is not None or self._abort is None:
                return
            self.ledger.obstruct_all()
            self.failed_at = time.monotonic()
            abort, self.failure = self._abort, cause
            if self.line is not None:
                self.line.submit_last(self._sign_off)
            self._aborting = Task("abort", lambda: abort(cause), may_run_inline=True)
        log.info("Rank %d aborts its groups: %s", self.rank, cause.message)

    def _sign_off(self, board: Board) -> None:
        self.had_departures = board.departures() > 0
        board.beat(FAILED)

    def lose_store(self, how: str) -> None:
        self.has_lost_store = True
        if self.store_host is None and self.store_neighbours:
            host = self.roster.describe(self.store_neighbours)
            message = f"rank {self.rank} lost the launcher's store, on the host of {host}: {how}"
            self.accept(Cause(PeerFailedError, message, self.store_neighbours, is_loss=True))
        elif self.store_host in (None, self.rank):
            self.accept(Cause(PeerFailedError, f"rank {self.rank} lost the job's store: {how}"))
        else:
            host = self.roster.describe([self.store_host])
            message = f"{host} died, froze or was cut off, and the job's store with it: {how}"
            self.accept(Cause(PeerFailedError, message, (self.store_host,), is_loss=True))

    def await_abort(self, deadline: Deadline) -> bool:
        with self._lock:
            aborting = self._aborting
        return aborting is None or aborting.is_current or aborting.poll(deadline.remaining)

    def end(self) -> None:
        """From here on no failure concerns this rank."""
        with self._lock:
            self._abort = None


def format_error(error: BaseException) -> str:
    """The exception in one line, then its traceback."""
    text, trace = text_of(error), ""
    summary = f"{type(error).__name__}{': ' * bool(text)}{text}".partition("\n")[0][:_LONGEST_TEXT]
    with logging_errors("format a traceback"):
        if not isinstance(error, CollectiveError):
            trace = "".join(traceback.format_exception(error))[-_LONGEST_TEXT:]
    return summary + "".join(f"\n  | {line}" for line in trace.splitlines())
