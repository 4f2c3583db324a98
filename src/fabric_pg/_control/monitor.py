"""The thread that keeps deadlines, notices other ranks' failures, answers roll calls, and beats."""

import threading
import time
from collections import deque

from fabric_pg._control import blame
from fabric_pg._control.board import FAILED, LEFT, Board
from fabric_pg._control.cause import Cause
from fabric_pg._control.job import Job
from fabric_pg._control.ledger import Wait
from fabric_pg._control.waiting import roll_call
from fabric_pg._errors import CollectiveError, PeerFailedError
from fabric_pg._threads import Task

_TICK = 0.05
# Larger jobs tick more slowly, so that the store sees no more requests than from this many ranks.
_RANKS_AT_FULL_RATE = 128
_BEAT = 0.25
_NEIGHBOURS_PER_TICK = 3


class Monitor:
    """Each rank watches the heartbeat of the next, and the processes of the ranks on its own host.

    The monitor's thread only keeps time. `_visit` runs on the store's thread, which may block.
    """

    def __init__(self, job: Job, heartbeat_timeout: float | None) -> None:
        self._job = job
        self._heartbeat_timeout = heartbeat_timeout
        self._tick = min(_TICK * max(job.size / _RANKS_AT_FULL_RATE, 1), 1.0)
        self._beat_interval = min(_BEAT, (heartbeat_timeout or _BEAT * 10) / 10)
        # Seconds for which this process has been running. A job that was suspended has missed no deadline.
        self._awake = 0.0
        self._answered = 0
        self._beats = 0
        self._next_beat = 0.0
        self._successors: deque[int] = deque()
        self._last_heard: tuple[int | str | None, float] = (None, 0.0)
        self._neighbours: deque[int] = deque()
        self._inquiry: Task[None] | None = None
        self._stopped = threading.Event()
        self._thread = Task("monitor", self._run)

    def watch_peers(self) -> None:
        """Call once all ranks have joined."""
        rank, size = self._job.rank, self._job.size
        self._last_heard = (None, self._awake)
        self._successors = deque((rank + step) % size for step in range(1, size))
        self._neighbours = deque(self._job.roster.neighbours)

    def stop(self, seconds: float) -> None:
        self._stopped.set()
        for task in (self._thread, self._inquiry):
            if task is not None:
                task.poll(seconds)

    def _run(self) -> None:
        try:
            self._keep_time()
        except BaseException as error:
            # Without a monitor no deadline would ever pass.
            self._job.fail_with(error)

    def _keep_time(self) -> None:
        job = self._job
        assert job.line is not None
        visit, visit_began = job.line.submit(self._visit), 0.0
        before = time.monotonic()
        while not self._stopped.wait(self._tick) and job.failure is None:
            now = time.monotonic()
            elapsed, before = min(now - before, self._tick + _BEAT), now
            self._awake += elapsed
            for wait in job.ledger.waits():
                wait.waited += max(min(elapsed, now - wait.started), 0)
                is_free = self._inquiry is None or self._inquiry.poll(0)
                if wait.waited >= wait.timeout and is_free and job.ledger.is_pending(wait):
                    self._inquire_about(wait)
            if visit.poll(0):
                visit, visit_began = job.line.submit(self._visit), self._awake
            elif self._is_too_long_since(visit_began):
                job.lose_store(f"no answer for {self._heartbeat_timeout:g} s")

    def _inquire_about(self, wait: Wait) -> None:
        job = self._job

        def inquire() -> None:
            try:
                reports = roll_call(job, set(range(job.size)), seconds=1.0)
            except CollectiveError:
                return
            if job.ledger.is_pending(wait):
                departure = blame.for_departure(job.rank, wait, reports, job.roster)
                job.fail(departure or blame.for_timeout(job.rank, wait, reports, job.roster))

        self._inquiry = Task("inquiry", inquire)

    def _visit(self, board: Board) -> None:
        job = self._job
        if job.failure is not None:
            return
        if (alarms := board.alarms()) != self._answered:
            if (cause := board.failure()) is not None:
                job.accept(cause)
                return
            board.report(job.ledger.report(alarms))
            self._answered = alarms
        cause = self._look_at_neighbours(board)
        if cause is None and self._awake >= self._next_beat:
            self._next_beat = self._awake + self._beat_interval
            self._beats += 1
            board.beat(self._beats)
            self._end_hopeless_waits(board)
            cause = self._listen_to_successor(board)
        if cause is not None:
            job.accept(board.publish(cause))

    def _end_hopeless_waits(self, board: Board) -> None:
        """A receive from any sender is the one wait that no closed socket ends."""
        for wait in self._job.ledger.waits():
            if wait.takes_any and set(board.beats(wait.peers).values()) == {LEFT}:
                wait.timeout = min(wait.timeout, wait.waited)

    def _look_at_neighbours(self, board: Board) -> Cause | None:
        roster = self._job.roster
        self._neighbours.rotate(_NEIGHBOURS_PER_TICK)
        if not roster.ended(list(self._neighbours)[:_NEIGHBOURS_PER_TICK]):
            return None
        ended = roster.ended(self._neighbours)
        beats = board.beats(ended)
        self._neighbours = deque(rank for rank in self._neighbours if rank not in ended)
        if not (dead := tuple(rank for rank in ended if beats.get(rank) not in (LEFT, FAILED))):
            return None
        message = f"{roster.describe(dead)} died. Was it killed, perhaps for lack of memory, or did it crash?"
        return Cause(PeerFailedError, message, dead)

    def _listen_to_successor(self, board: Board) -> Cause | None:
        if not self._successors or self._heartbeat_timeout is None:
            return None
        successor = self._successors[0]
        beat = board.beats([successor]).get(successor)
        last_beat, heard_at = self._last_heard
        if beat in (LEFT, FAILED):
            self._successors.popleft()
            self._last_heard = (None, self._awake)
        elif beat != last_beat:
            self._last_heard = (beat, self._awake)
        elif self._is_too_long_since(heard_at):
            message = (
                f"{self._job.roster.describe([successor])} froze or was cut off: no heartbeat for "
                f"{self._heartbeat_timeout:g} s. For a debugger that stops all threads, set "
                "`heartbeat_timeout=None`."
            )
            return Cause(PeerFailedError, message, (successor,))
        return None

    def _is_too_long_since(self, moment: float) -> bool:
        return self._heartbeat_timeout is not None and self._awake - moment > self._heartbeat_timeout
