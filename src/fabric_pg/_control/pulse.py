"""What a rank does in the store at every tick: notice failures, answer roll calls, beat, and listen."""

from collections import deque
from collections.abc import Callable, Sequence

from fabric_pg._control import blame
from fabric_pg._control.board import FAILED, LEFT, Board
from fabric_pg._control.cause import Cause
from fabric_pg._control.diagnostics import logging_errors
from fabric_pg._control.job import Job

_TICKS_PER_BEAT = 5
_BEATS_PER_TIMEOUT = 10

# Runs on the store's thread after an alarm. It returns whether to run at the next tick too.
Errand = Callable[[Board], bool]


class Pulse:
    """Each rank watches the heartbeat of the next, and the processes of the ranks on its own host.

    `visit` runs on the store's thread, and may block.
    """

    def __init__(
        self, job: Job, heartbeat_timeout: float | None, clock: Callable[[], float], errands: Sequence[Errand]
    ) -> None:
        self._errands = errands
        self._due: Sequence[Errand] = ()
        self._job = job
        self._timeout = heartbeat_timeout
        self._clock = clock
        self._beat_interval = job.tick * _TICKS_PER_BEAT
        if heartbeat_timeout is not None:
            self._beat_interval = min(self._beat_interval, heartbeat_timeout / _BEATS_PER_TIMEOUT)
        self.interval = min(job.tick, self._beat_interval)
        self._visited_at = 0.0
        self._visits = 0
        self._alarms = 0
        self._inquiries = 0
        self._successors: deque[int] = deque()
        self._last_heard: tuple[int | str | None, float] = (None, 0.0)

    def watch_peers(self) -> None:
        """Call once all ranks have joined."""
        rank, size = self._job.rank, self._job.size
        self._last_heard = (None, self._clock())
        self._successors = deque((rank + step) % size for step in range(1, size))

    def check_store(self) -> None:
        """For another thread than the store's, which never returns from a frozen host."""
        job = self._job
        if self._is_too_long_since(self._visited_at):
            job.lose_store(f"no answer for {self._timeout:g} s")
        # The host's forked children, such as DataLoader workers, keep its sockets open after its death.
        is_late = self._clock() - self._visited_at > 2 * self.interval
        if is_late and job.store_host is not None and job.roster.ended([job.store_host]):
            job.lose_store("its process is gone")

    def visit(self, board: Board) -> None:
        job = self._job
        if job.failure is not None:
            return
        alarms, visit = board.alarms(), self._visits
        self._visits, self._visited_at = visit + 1, self._clock()
        is_beat = visit % round(self._beat_interval / self.interval) == 0
        if is_beat:
            board.beat(visit)
        if alarms != self._alarms:
            if job.look_for_failure(board):
                return
            self._due = self._errands
        self._due = [errand for errand in self._due if self._run(errand, board)]
        if alarms != self._alarms:
            self._answer(board, alarms)
        if is_beat:
            self._end_hopeless_waits(board)
            if cause := job.find_dead_neighbours(board) or self._listen_to_successor(board):
                job.accept(board.publish(cause))

    @staticmethod
    def _run(errand: Errand, board: Board) -> bool:
        with logging_errors("answer another rank"):
            return errand(board)
        return True

    def _answer(self, board: Board, alarms: int) -> None:
        self._alarms = alarms
        board.report(self._job.ledger.report(alarms))
        if (inquiries := board.inquiries()) != self._inquiries:
            board.report(self._job.full_report(inquiries), is_full=True)
            self._inquiries = inquiries

    def _end_hopeless_waits(self, board: Board) -> None:
        """A receive from any sender is the one wait that no closed socket ends."""
        for wait in self._job.ledger.waits():
            if wait.takes_any and board.departures() >= len(wait.peers) and self._have_left(board, wait.peers):
                wait.timeout = min(wait.timeout, wait.waited)

    @staticmethod
    def _have_left(board: Board, ranks: tuple[int, ...]) -> bool:
        return set(board.beats(ranks).values()) == {LEFT}

    def _listen_to_successor(self, board: Board) -> Cause | None:
        if not self._successors:
            return None
        successor = self._successors[0]
        beat = board.beats([successor]).get(successor)
        last_beat, heard_at = self._last_heard
        if beat in (LEFT, FAILED):
            self._successors.popleft()
            self._last_heard = (None, self._clock())
        elif beat != last_beat:
            self._last_heard = (beat, self._clock())
            if self._job.beats_to_hear:
                self._job.beats_to_hear -= 1
        elif self._timeout is not None and self._is_too_long_since(heard_at):
            return blame.for_silence([successor], self._timeout, self._job.roster)
        return None

    def _is_too_long_since(self, moment: float) -> bool:
        return self._timeout is not None and self._clock() - moment > self._timeout
