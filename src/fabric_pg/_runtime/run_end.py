"""Tells an exception that leaves the ranks in step, such as a pruned trial, from one that others would wait for.

If every rank ends its run after the same calls, by an exception or not, no call is half made, and nothing needs to be
aborted.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.roll_call import roll_call, roll_call_seconds
from fabric_pg._control.store import ControlStore
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.waiting import tracking
from fabric_pg._diagnosis import blame
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._errors import CollectiveError, GroupClosedError
from fabric_pg._foreign.traffic import Traffic
from fabric_pg._process.clock import Deadline

T = TypeVar("T")

# How many calls a rank has begun, by the key of their group.
_Progress = dict[str, int]


class RunEndAgreement:
    """Compares how the ranks end a run. Every rank ends each with one call of `finish` or `confirm`.

    An exception waits `seconds` for the others. Those that are later still may end their run in their own time, but
    their next call fails the job: it could pair with one that the first rank makes outside the run.
    """

    def __init__(self, control: ControlPlane, traffic: Traffic, seconds: float) -> None:
        self._control = control
        self._traffic = traffic
        self._seconds = seconds
        self._ended = 0
        self._ending = threading.Lock()
        # Set if this rank's exception has propagated while others were still in the run.
        self._unconfirmed: Cause | None = None
        # Whether this rank has ended its last run with an exception that did not fail the job.
        self.is_unwinding = False
        # Whether a launched function has raised, and so has left the generation open.
        self.has_launch_raised = False

    def note_launch_raised(self) -> None:
        self.has_launch_raised = True

    def stop_unwinding(self) -> None:
        self.is_unwinding = False

    def finish(self) -> None:
        """For a run without an exception. It waits for nothing."""
        ending = [self._end_run(), self._count()]
        self._control.submit(lambda store: store.end_run(ending))

    def confirm(self, error: Exception) -> bool:
        """Whether the ranks are in step, as far as is known. If not, the first to raise has failed the job."""
        control, deadline = self._control, Deadline(self._seconds)
        cause = blame.for_exception(control.rank, error).with_processes(control.processes)
        run, progress = self._end_run(), self._count()

        def announce(store: ControlStore) -> Cause:
            first = Cause.decode(store.claim("raised", run, [cause.encode(), progress])[0])
            if first.ranks == (control.rank,):
                store.raise_alarm()
            return first

        def is_healthy() -> bool:
            # Peers that wait for this rank are freed by its abort, so it must not wait for its next heartbeat.
            return not self._request(control.poll_failure)

        with contextlib.suppress(CollectiveError, GroupClosedError, TimeoutError):
            cause = self._request(announce)
            self._request(lambda store: store.end_run([run, progress]))
            deadline.poll_until(lambda: is_healthy() and self._request(self._have_all_ended))
            are_in_step, late = self._request(self._compare_endings)
            self.is_unwinding = are_in_step and (not late or self._tell_late_ranks(late))
            self._unconfirmed = cause if late else None
        if not self.is_unwinding:
            control.fail(cause)
        return self.is_unwinding

    def await_late_ranks(self, timeout: float) -> None:
        """Raises the job's failure if the last run turns out not to have ended in step."""
        control, cause, self._unconfirmed = self._control, self._unconfirmed, None
        if cause is None:
            return
        with tracking(control, PendingOp.on_world("ending", "the end of a run", control.size, timeout, number=None)):
            # A rank that has torn down notes no ending.
            Deadline(math.inf).poll_until(
                lambda: control.request(lambda store: self._have_all_ended(store) or store.departures() > 0)
            )
        if not control.request(self._compare_endings)[0]:
            control.fail_and_raise(cause)

    def abandon_late_ranks(self) -> None:
        """Fail the job with the exception of which they have been told, if there is one."""
        if self._unconfirmed is not None:
            self._control.fail(self._unconfirmed)

    def respond(self, store: ControlStore) -> bool:
        """Runs on the store worker. It fails the job once this rank waits for one that has raised."""
        if (notice := store.get("raised")) is None or notice[0] <= self._ended:
            return False
        control, run, cause, progress = self._control, notice[0], Cause.decode(notice[1][0]), notice[1][1]
        if is_late := store.get("raised/late") == run:
            with self._ending:
                if run > self._ended:
                    control.failure.defer(cause)
        has_called = is_late and (control.tracker.pending() or self._traffic.is_in_torch_distributed)
        # The program may have ended its run meanwhile, and have moved on to other calls.
        if (has_called or self._is_ahead_of(cause.ranks[0], progress)) and run > self._ended:
            control.publish(store, cause)
        return True

    def _end_run(self) -> int:
        with self._ending:
            self._ended, self.is_unwinding, self._unconfirmed = self._ended + 1, False, None
            self._control.failure.defer(None)
        return self._ended

    def _request(self, request: Callable[[ControlStore], T]) -> T:
        return self._control.request(request, Deadline(roll_call_seconds(self._control)))

    def _have_all_ended(self, store: ControlStore) -> bool:
        return store.count("ended") >= self._ended * self._control.size

    def _compare_endings(self, store: ControlStore) -> tuple[bool, set[int]]:
        """Whether the ranks that have ended this run are in step, and which have not ended it."""
        ranks, run = range(self._control.size), self._ended
        endings = {rank: ending for rank, ending in store.endings(ranks).items() if ending[0] >= run}
        is_same_run = all(ended == run for ended, _ in endings.values())
        return is_same_run and _agree(progress for _, progress in endings.values()), set(ranks) - endings.keys()

    def _tell_late_ranks(self, late: set[int]) -> bool:
        """Whether all have heard. A rank runs its responders before it answers a roll call."""
        self._request(lambda store: store.put("raised/late", self._ended))
        return roll_call(self._control, late).keys() == late

    def _is_ahead_of(self, rank: int, theirs: _Progress) -> bool:
        # A point-to-point call has no number, and a group that is still opening is unknown to a rank that has not come.
        for op in self._control.tracker.tracked():
            is_uncounted = op.peers == (rank,) if op.call.number is None else op.key not in theirs
            if op.blocking and rank in op.peers and is_uncounted:
                return True
        return any(count > theirs.get(key, count) for key, count in self._count().items())

    def _count(self) -> _Progress:
        return self._traffic.unused_lanes() | self._control.tracker.entered


def _agree(everyones: Iterable[dict[str, int]]) -> bool:
    first: dict[str, int] = {}
    return all(first.setdefault(key, count) == count for counts in everyones for key, count in counts.items())
