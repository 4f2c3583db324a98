"""Agreeing on the step at which all ranks stop. It costs nothing until some rank asks.

Each rank's store thread answers with the last point that its program has passed, and the program then passes no
further one until all have answered. All stop at the first point after the furthest. The answers need nothing from the
programs, so a rank may be in any call meanwhile.
"""

import contextlib
import math

from fabric_pg._control.board import Board
from fabric_pg._control.job import Job
from fabric_pg._control.ledger import Wait
from fabric_pg._control.waiting import roll_call_seconds
from fabric_pg._errors import CollectiveError, GroupClosedError
from fabric_pg._threads import Deadline
from fabric_pg._transports.protocol import Call

# The number of the run, and then the place in it. Later points are greater, and mean the same on all ranks.
_Point = tuple[float, ...]


class StopAgreement:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._run = 0
        self._timeout = math.inf
        self._passed: _Point = (0,)
        # These two belong to the store's thread: the last run for which it has answered, and the results.
        self._answered = 0
        self._furthest: dict[int, _Point] = {0: ()}

    def begin_run(self, timeout: float) -> None:
        """Every rank calls this."""
        self._timeout = timeout
        self._run += 1
        self._passed = (self._run,)

    @property
    def is_requested(self) -> bool:
        return self._answered == self._run > 0

    def request(self) -> None:
        """For a signal handler. It waits a moment for the answers, so that no rank gets a step further meanwhile."""
        job, run = self._job, self._run

        def publish(board: Board) -> None:
            if self._answered < run:
                board.put("stop", run)
                board.raise_alarm()

        assert job.line is not None
        job.line.submit(publish)
        with contextlib.suppress(CollectiveError, GroupClosedError, TimeoutError):
            self._await_answers(Deadline(roll_call_seconds(job)))

    def is_due(self, *place: int) -> bool:
        """Whether to stop here."""
        # In this order, and the reverse in `visit`: either the answer has this point, or we see that there is one.
        self._passed = point = (self._run, *place)
        if not self.is_requested:
            return False
        job = self._job
        wait = Wait("world", "stop", Call("the agreement on SIGTERM"), tuple(range(job.size)), self._timeout)
        job.ledger.begin(wait)
        try:
            self._await_answers(Deadline(math.inf))
        finally:
            job.ledger.end(wait)
        return point > self._furthest[self._run]

    def visit(self, board: Board) -> bool:
        """An errand of the store's thread."""
        if (run := board.get("stop") or 0) > self._answered:
            self._answered = run
            board.arrive(f"stop-{run}", self._passed)
        if run not in self._furthest:
            # A rank that has left without an answer is past every point.
            has_one_left = board.departures() > 0
            if answers := board.collect_notes(f"stop-{run}", self._job.size):
                self._furthest[run] = max(map(tuple, answers.values()))
            elif has_one_left:
                self._furthest[run] = (math.inf,)
        return run not in self._furthest

    def _await_answers(self, deadline: Deadline) -> None:
        deadline.poll_until(lambda: self._run in self._furthest or not self._job.ask(self.visit, deadline))
