"""Looks for a deadlock once a call has waited for a moment, so that a certain one need not wait for its timeout."""

import time

from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.roll_call import full_roll_call, is_first_to_ask, roll_call
from fabric_pg._control.tracker import PendingOp
from fabric_pg._diagnosis import deadlocks
from fabric_pg._diagnosis.deadlocks import Deadlock
from fabric_pg._diagnosis.messages import describe_threads
from fabric_pg._diagnosis.records import Reports
from fabric_pg._process.clock import MANY_RANKS, Deadline
from fabric_pg._process.logs import log

_SUSPECT_SECONDS = 2.0
_CONFIRM_SECONDS = 0.5
_AGAIN_SECONDS = 3.0
_KEYS = 8


class DeadlockCheck:
    """A deadlock begins as its last call begins to wait, so each wait is examined once. A long one costs no more."""

    def __init__(self, control: ControlPlane, warns: bool) -> None:
        self._control = control
        self._warns = warns
        self._seconds = max(_SUSPECT_SECONDS, 10 * control.tick)
        self._examined: set[tuple[PendingOp, bool]] = set()
        # Set while the last finding is in doubt.
        self._again: Deadline | None = None
        self._warned_of: Deadlock = {}

    def is_due(self, ops: list[PendingOp]) -> bool:
        waits = {(op, op.thread is not None) for op in ops if op.held >= self._seconds}
        # If one of a rank's waits has ended, the thread that could have broken a cycle may have too.
        new = waits if self._examined - waits else waits - self._examined
        self._examined = waits
        is_new = any(self._control.tracker.is_pending(op) for op, _ in new)
        return is_new or (self._again is not None and not self._again.remaining)

    def run(self) -> None:
        control, is_repeat, self._again = self._control, self._again is not None, None
        # One roll call examines the whole job. Any in this period began after this rank's wait did.
        period = int(time.time() // (self._seconds / 2))
        may_ask_anyway = is_repeat and control.size <= MANY_RANKS
        # Ranks that ask in different periods at once must not take one key from each other in turns.
        if not (may_ask_anyway or is_first_to_ask(control, f"deadlock/{period % _KEYS}", period)):
            return
        first = roll_call(control, set(range(control.size)))
        suspects, pair = deadlocks.find(first), deadlocks.find_unlike_messages(first)
        if suspects or pair or (len(first) < control.size and self._examined):
            self._again = Deadline(_AGAIN_SECONDS)
        if suspects or pair:
            Deadline(_CONFIRM_SECONDS).poll_until(lambda: control.has_failed)
            self._confirm(suspects, pair, full_roll_call(control))

    def _confirm(self, suspects: Deadlock, pair: Deadlock, reports: Reports) -> None:
        if deadlocks.is_unchanged(pair, unlike := deadlocks.find_unlike_messages(reports)):
            self._control.fail_and_raise(deadlocks.for_unlike_messages(unlike))
        threads = {rank: report["free_threads"] for rank, report in reports.items() if report["free_threads"]}
        if deadlocks.is_unchanged(suspects, certain := deadlocks.find(reports, frozenset(threads))):
            self._control.fail_and_raise(deadlocks.for_deadlock(certain, reports))
        likely = deadlocks.find(reports)
        if (
            self._warns
            and deadlocks.is_unchanged(suspects, likely)
            and not deadlocks.is_unchanged(self._warned_of, likely)
        ):
            self._warned_of = likely
            message = deadlocks.for_deadlock(likely, reports).message
            others = describe_threads({rank: names for rank, names in threads.items() if rank in likely})
            log.warning("%s\nThe job goes on waiting, since another thread may yet make a call: %s.", message, others)
