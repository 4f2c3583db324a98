"""Finding out who holds up a call that takes long, and saying so in a warning or in the job's failure."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from fabric_pg import _compat
from fabric_pg._control import blame, delays
from fabric_pg._control.blame import Reports
from fabric_pg._control.board import Board
from fabric_pg._control.cause import Cause
from fabric_pg._control.diagnostics import log_once
from fabric_pg._control.job import Job
from fabric_pg._control.ledger import Wait, WaitReport, describe
from fabric_pg._control.symptoms import explain_torch_error
from fabric_pg._control.torch_calls import Standstill
from fabric_pg._control.waiting import full_roll_call, roll_call_seconds
from fabric_pg._errors import CollectiveError, CollectiveTimeoutError, GroupClosedError, PeerFailedError
from fabric_pg._threads import Deadline, Task

log = logging.getLogger("fabric_pg")

_TORCH_INTERVAL = 1.0
# How often a rank that stands still in a call asks whether some rank has left.
_DEPARTURE_INTERVAL = 2.0
_FRESH_SECONDS = 5.0


class _Inquiry(NamedTuple):
    run: Callable[[], object]
    # If the job must fail whatever is found: the cause in case the inquiry itself goes wrong.
    plain_cause: Cause | None = None


class Inquiries:
    """One at a time, on a thread of its own, because an inquiry waits for the store and for other ranks."""

    def __init__(self, job: Job, warn_after: float | None) -> None:
        self._job = job
        self._warn_after = warn_after or math.inf
        self._task: Task[None] | None = None
        self._standstill = Standstill()
        self._warned_of: set[object] = set()
        self._departures_seen: tuple[set[object], int] = (set(), 0)
        self._next_look = 0.0
        self._whereabouts: object = None
        self._next_departure_check = 0.0

    def consider(self, now: float) -> None:
        if self._task is not None and not self._task.poll(0):
            return
        if inquiry := self._for_own_calls() or self._for_torch_calls(now):
            try:
                self._task = Task("inquiry", functools.partial(self._run, inquiry))
            except RuntimeError as error:
                self._give_up(inquiry, error)

    def join(self, seconds: float) -> None:
        if self._task is not None:
            self._task.poll(seconds)

    def _run(self, inquiry: _Inquiry) -> None:
        try:
            # The job has failed or closed meanwhile.
            with contextlib.suppress(CollectiveError, GroupClosedError):
                inquiry.run()
        except Exception as error:
            self._give_up(inquiry, error)

    def _give_up(self, inquiry: _Inquiry, error: Exception) -> None:
        log_once("find out which rank holds up a call", error)
        if inquiry.plain_cause is not None:
            self._job.fail(inquiry.plain_cause)

    def _for_own_calls(self) -> _Inquiry | None:
        ledger = self._job.ledger
        waits = ledger.waits()
        for wait in waits:
            if wait.waited >= wait.timeout and ledger.is_pending(wait):
                message = f"{blame.place(describe(wait))} timed out after {wait.timeout:g} s on rank {self._job.rank}"
                cause = Cause(CollectiveTimeoutError, message, (), wait.group, wait.call.op)
                return _Inquiry(functools.partial(self._time_out, wait), cause)
        for wait in waits:
            if wait.blocked >= self._warn_after and not wait.is_quiet and ledger.is_pending(wait):
                # The calls behind it wait for the same reason.
                for other in waits:
                    other.is_quiet |= other.blocking
                is_pending = functools.partial(ledger.is_pending, wait)
                return _Inquiry(functools.partial(self._warn, describe(wait), is_pending))
        return None

    def _for_torch_calls(self, now: float) -> _Inquiry | None:
        if now < self._next_look:
            return None
        # Reading the recorder during a group's first call can crash, so the program must have stood still for a tick.
        before, self._whereabouts = self._whereabouts, self._job.program.whereabouts()
        is_still = before == self._whereabouts or any(
            wait.blocked >= _TORCH_INTERVAL for wait in self._job.ledger.waits()
        )
        if is_still:
            self._next_look, self._whereabouts = now + _TORCH_INTERVAL, None
        for backend in self._job.torch_calls.nccl_backends():
            if (error := _compat.nccl_error(backend)) is not None:
                cause = Cause(PeerFailedError, f"an NCCL call has ended in {error} on rank {self._job.rank}")
                return _Inquiry(functools.partial(explain_torch_error, self._job, "an NCCL call", error), cause)
        if not is_still:
            return None
        standing = self._standstill.measure(now)
        self._warned_of &= standing.keys()
        if any(seconds >= self._warn_after for key, seconds in standing.items() if key not in self._warned_of):
            self._warned_of = set(standing)
            return _Inquiry(self._warn_of_torch_call)
        overdue = {key for key, seconds in standing.items() if seconds >= _DEPARTURE_INTERVAL}
        overdue.update(id(wait) for wait in self._job.ledger.waits() if wait.blocked >= _DEPARTURE_INTERVAL)
        if overdue and now >= self._next_departure_check:
            self._next_departure_check = now + max(_DEPARTURE_INTERVAL, 10 * self._job.tick)
            return _Inquiry(functools.partial(self._look_for_departure, overdue))
        return None

    def _time_out(self, wait: Wait) -> None:
        job, call = self._job, describe(wait)
        if not self._is_first_to_ask(call, "timeout"):
            Deadline(self._patience).poll_until(lambda: job.failure is not None or not job.ledger.is_pending(wait))
        job.raise_if_failed()
        reports = full_roll_call(job)
        if job.ledger.is_pending(wait):
            departure = blame.for_departure(job.rank, call, reports, job.roster)
            job.fail(departure or delays.for_timeout(job.rank, call, wait.timeout, reports, job.roster))

    def _warn(self, call: WaitReport, is_pending: Callable[[], bool]) -> None:
        job, found, key = self._job, [""], f"{call['key']}/finding"
        # An older finding may name ranks that have come since.
        period = time.time() // min(_FRESH_SECONDS, self._warn_after / 2)
        occasion = [call["number"], period]

        def has_found() -> bool:
            finding = job.ask(lambda board: board.get(key))
            found[0] = finding[1] if finding and finding[0] == occasion else ""
            return bool(found[0])

        if self._is_first_to_ask(call, "warning", period) or not Deadline(self._patience).poll_until(has_found):
            found[0] = delays.explain(job.rank, call, full_roll_call(job), job.roster).text
            job.ask(lambda board: board.put(key, [occasion, found[0]]))
        if is_pending():
            log.warning("%s has waited %g s on rank %d\n%s", blame.place(call), self._warn_after, job.rank, found[0])

    def _warn_of_torch_call(self) -> None:
        # An NCCL call of ours is in the recorder too.
        if any(wait.blocking for wait in self._job.ledger.pending()):
            return
        under_way = _compat.groups_under_way()
        for call in self._job.torch_calls.read():
            if not call.is_finished and call.wait["blocking"] and call.age >= self._warn_after:
                self._warn(call.wait, lambda: under_way <= _compat.groups_under_way())
                return

    def _look_for_departure(self, overdue: set[object]) -> None:
        """NCCL may never notice that a peer has gone. Gloo does only if it waits for that very peer's socket."""
        job = self._job
        seen = (overdue, job.ask(lambda board: board.departures()))
        if not seen[1] or seen == self._departures_seen:
            return
        self._departures_seen = seen
        own = [describe(wait) for wait in job.ledger.pending() if wait.call.number]
        for call in own or [call.wait for call in job.torch_calls.read() if not call.is_finished]:
            if not self._is_first_to_ask(call, "departure", seen[1]):
                continue
            reports = job.ask(functools.partial(_last_reports, call["peers"], "left" if own else "is_done"))
            if cause := blame.for_departure(job.rank, call, reports, job.roster):
                job.fail_and_raise(cause)

    @property
    def _patience(self) -> float:
        return roll_call_seconds(self._job) + 1

    def _is_first_to_ask(self, call: WaitReport, topic: str, detail: float = 0) -> bool:
        """A roll call reads every rank's report, so of all that wait in one call only one makes it."""
        if call["number"] is None:
            return True
        job, key, occasion = self._job, f"{call['key']}/{topic}", [call["number"], detail]
        with contextlib.suppress(TimeoutError):
            return bool(job.ask(lambda board: board.claim(key, occasion, job.rank), Deadline(1)) == job.rank)
        return True


def _last_reports(ranks: list[int], state: Literal["left", "is_done"], board: Board) -> Reports:
    return {rank: report for rank, report in board.reports(ranks, is_full=True).items() if report[state]}
