"""Finds out which rank holds up a slow call, and says so in a warning or in the job's failure."""

import contextlib
import functools
import math
import operator
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from fabric_pg._control.deadlock_check import DeadlockCheck
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.roll_call import full_roll_call, is_first_to_ask, patience_with_first
from fabric_pg._control.store import ControlStore
from fabric_pg._control.tracker import PendingOp
from fabric_pg._diagnosis import blame, stalls
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.messages import describe_call, describe_ranks, describe_stall
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._diagnosis.records import OpRecord
from fabric_pg._errors import CollectiveError, GroupClosedError
from fabric_pg._process.logs import log, log_once
from fabric_pg._process.threads import Task

# How often a rank that is blocked in a call asks whether some rank has left.
DEPARTURE_INTERVAL = 2.0
# A rank whose launched function has returned may still make a call through torch, once its teardown is over.
_LATE_CALL_SECONDS = 4.0
_FRESH_SECONDS = 5.0


class Inquiry(NamedTuple):
    """An investigation that needs the store and the other ranks."""

    run: Callable[[], object]
    # If the job must fail whatever is found: the cause in case the inquiry itself goes wrong.
    fallback: Cause | None = None


class StallInspector:
    """Runs one inquiry at a time, on a thread of its own, because the watchdog must never wait."""

    def __init__(self, control: ControlPlane, warn_after: float | None) -> None:
        self._control = control
        self._warn_after = warn_after or math.inf
        self._task: Task[None] | None = None
        self._departures = DepartureCheck(control)
        self._deadlocks = DeadlockCheck(control, warns=warn_after is not None)

    def inspect(self, now: float) -> None:
        if self._task is not None and not self._task.poll(0):
            return
        if inquiry := self._choose_inquiry(now):
            try:
                self._task = Task("inspector", functools.partial(self._run, inquiry))
            except RuntimeError as error:
                self._give_up(inquiry, error)

    def join(self, seconds: float) -> None:
        if self._task is not None:
            self._task.poll(seconds)

    def _run(self, inquiry: Inquiry) -> None:
        try:
            # The job has failed or closed meanwhile.
            with contextlib.suppress(CollectiveError, GroupClosedError):
                inquiry.run()
        except Exception as error:
            self._give_up(inquiry, error)

    def _give_up(self, inquiry: Inquiry, error: Exception) -> None:
        log_once("find out which rank holds up a call", error)
        if inquiry.fallback is not None:
            self._control.fail(inquiry.fallback)

    def _choose_inquiry(self, now: float) -> Inquiry | None:
        control, tracker = self._control, self._control.tracker
        ops = tracker.tracked()
        for op in ops:
            if op.waited >= op.timeout and tracker.is_pending(op):
                cause = blame.in_call(Reason.UNEXPLAINED_TIMEOUT, (), control.rank, op.record(), seconds=op.timeout)
                return Inquiry(functools.partial(self._time_out, op), cause)
        for op in ops:
            if op.blocked >= self._warn_after and not op.is_quiet and tracker.is_pending(op):
                # The calls behind it wait for the same reason.
                for other in ops:
                    if other.blocking:
                        other.silence()
                return Inquiry(functools.partial(self._warn, op.record(), functools.partial(tracker.is_pending, op)))
        if self._deadlocks.is_due(ops):
            return Inquiry(self._deadlocks.run)
        overdue = [op for op in ops if op.blocked >= (_LATE_CALL_SECONDS if op.is_foreign else DEPARTURE_INTERVAL)]

        def calls() -> list[OpRecord]:
            examined = (op for op in tracker.pending() if (op in overdue if op.is_foreign else op.call.number))
            return [op.record() for op in examined]

        return self._departures.inquiry(now, set(map(id, overdue)), calls)

    def _time_out(self, op: PendingOp) -> None:
        control, call = self._control, op.record()
        if not _is_first_in_call(control, call, "timeout"):
            patience_with_first(control).poll_until(lambda: control.has_failed or not control.tracker.is_pending(op))
        control.raise_if_failed()
        reports = full_roll_call(control)
        if control.tracker.is_pending(op):
            departure = blame.for_departure(control.rank, call, reports)
            control.fail(departure or stalls.for_timeout(control.rank, call, op.timeout, reports))

    def _warn(self, call: OpRecord, is_pending: Callable[[], bool]) -> None:
        control, key = self._control, f"{call['key']}/finding"
        # An older finding may name ranks that have arrived since. Only the wall clock is the same on all hosts.
        period = time.time() // min(_FRESH_SECONDS, self._warn_after / 2)
        occasion = [call["number"], period]
        finding: list[Any] = []

        def is_shared() -> bool:
            finding[:] = control.request(lambda store: store.get(key)) or [None]
            return bool(finding[0] == occasion)

        is_first = _is_first_in_call(control, call, "warning", period)
        if is_first or not patience_with_first(control).poll_until(is_shared, control.size):
            finding[:] = [occasion, *stalls.explain(control.rank, call, full_roll_call(control))]
            control.request(lambda store: store.put(key, finding))
        if is_pending():
            _, stall, culprits = finding
            text = describe_stall(stall, f"{describe_ranks(culprits, control.processes)} still to arrive.")
            log.warning("%s has waited %g s on rank %d\n%s", describe_call(call), self._warn_after, control.rank, text)


class DepartureCheck:
    """Looks for awaited ranks that have left. NCCL may never notice, and Gloo only if it waits on their socket."""

    def __init__(self, control: ControlPlane) -> None:
        self._control = control
        self._due = 0.0
        self._seen: tuple[set[object], int] = (set(), 0)

    def inquiry(self, now: float, overdue: set[object], calls: Callable[[], list[OpRecord]]) -> Inquiry | None:
        """`overdue` identifies the waits that are long enough, so that the same ones are not examined twice."""
        if not overdue or now < self._due:
            return None
        self._due = now + max(DEPARTURE_INTERVAL, 10 * self._control.tick)
        return Inquiry(functools.partial(self._run, overdue, calls))

    def _run(self, overdue: set[object], calls: Callable[[], list[OpRecord]]) -> None:
        control = self._control
        departures = control.request(ControlStore.departures)
        if not departures or (overdue, departures) == self._seen:
            return
        self._seen = (overdue, departures)
        for call in calls():
            if _is_first_in_call(control, call, "departure", departures):
                reports = control.request(functools.partial(ControlStore.reports, ranks=call["peers"], is_full=True))
                # A rank that has only torn its collective down can still make a call through torch.
                is_gone = operator.itemgetter("has_finished" if call["is_foreign"] else "has_left")
                gone = {rank: report for rank, report in reports.items() if is_gone(report)}
                if cause := blame.for_departure(control.rank, call, gone):
                    control.fail_and_raise(cause)


def _is_first_in_call(control: ControlPlane, call: OpRecord, topic: str, detail: float = 0) -> bool:
    return call["number"] is None or is_first_to_ask(control, f"{call['key']}/{topic}", [call["number"], detail])
