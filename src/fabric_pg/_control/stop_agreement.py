"""Agreeing on the step at which all ranks stop. It costs nothing until some rank asks.

Each rank's store thread answers with the last point that its program has passed, and the program then passes no
further one until all have answered. All stop at the first point after the furthest. The answers need nothing from the
programs, so a rank may be in any call meanwhile.
"""

import contextlib
import math

from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.roll_call import roll_call_seconds
from fabric_pg._control.store import ControlStore
from fabric_pg._control.tracker import PendingOp
from fabric_pg._errors import CollectiveError, GroupClosedError
from fabric_pg._process.clock import Deadline

# The number of the run, and then the place in it. Later points are greater, and mean the same on all ranks.
_Point = tuple[float, ...]


class StopAgreement:
    """One rank's part in the agreement."""

    def __init__(self, control: ControlPlane) -> None:
        self._control = control
        self._run = 0
        self._timeout = math.inf
        self._passed: _Point = (0,)
        # These two belong to the store worker: the last run for which it has answered, and the results.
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
        control, run = self._control, self._run

        def publish(store: ControlStore) -> None:
            if self._answered < run:
                store.put("stop", run)
                store.raise_alarm()

        control.submit(publish)
        with contextlib.suppress(CollectiveError, GroupClosedError, TimeoutError):
            self._await_answers(Deadline(roll_call_seconds(control)))

    def is_due(self, *place: int) -> bool:
        """Whether to stop here."""
        # In this order, and the reverse in `respond`: either the answer has this point, or we see that there is one.
        self._passed = point = (self._run, *place)
        if not self.is_requested:
            return False
        control = self._control
        op = PendingOp.on_world("stop", "the agreement on SIGTERM", control.size, self._timeout, number=None)
        control.tracker.begin(op)
        try:
            self._await_answers(Deadline(math.inf))
        finally:
            control.tracker.end(op)
        return point > self._furthest[self._run]

    def respond(self, store: ControlStore) -> bool:
        """Runs on the store worker."""
        if (run := store.get("stop") or 0) > self._answered:
            self._answered = run
            store.arrive(f"stop-{run}", self._passed, self._control.size)
        if run not in self._furthest:
            # A rank that has left without an answer is past every point.
            has_one_left = store.departures() > 0
            if answers := store.collect(f"stop-{run}", self._control.size):
                self._furthest[run] = max(map(tuple, answers.values()))
            elif has_one_left:
                self._furthest[run] = (math.inf,)
        return run not in self._furthest

    def _await_answers(self, deadline: Deadline) -> None:
        deadline.poll_until(
            lambda: self._run in self._furthest or not self._control.request(self.respond, deadline), self._control.size
        )
