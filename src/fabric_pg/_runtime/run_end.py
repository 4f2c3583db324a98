"""Tells an exception that leaves the ranks in step, such as a pruned trial, from one that others would wait for.

If every rank ends its run after the same calls, by an exception or not, no call is half made, and nothing needs to be
aborted.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from torch.distributed import ProcessGroup

from fabric_pg._c10d.backends import backends_of, count_calls, is_gloo, is_nccl
from fabric_pg._c10d.groups import common_name
from fabric_pg._control.roll_call import roll_call, roll_call_seconds
from fabric_pg._control.store import ControlStore
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.waiting import tracking
from fabric_pg._diagnosis import blame
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._errors import CollectiveError, GroupClosedError
from fabric_pg._foreign.calls import ForeignCalls
from fabric_pg._foreign.recorder import is_gloo_known_to_be_idle
from fabric_pg._process.clock import Deadline

T = TypeVar("T")

# Time for a Gloo call that has returned to be marked as finished.
_RETIRE_SECONDS = 0.1


class _Progress(NamedTuple):
    """How many calls a rank has begun, by group. Travels as JSON."""

    collectives: dict[str, int]
    # Gloo's count includes `send` and `recv`, and so may differ between ranks that are in step.
    gloo_calls: dict[str, int]
    # Whether the rank is known to have none of torch's calls under way.
    is_idle: bool = False


class RunEndAgreement:
    """Compares how the ranks end a run. Every rank ends each with one call of `finish` or `confirm`.

    An exception waits `seconds` for the others. Those that are later still may end their run in their own time, but
    their next call fails the job: it could pair with one that the first rank makes outside the run.
    """

    def __init__(self, foreign: ForeignCalls, process_groups: Callable[[], list[ProcessGroup]], seconds: float) -> None:
        self._foreign = foreign
        self._control = foreign.control
        self._process_groups = process_groups
        self._seconds = seconds
        self._ended = 0
        self._ending = threading.Lock()
        # Set if this rank's exception has propagated while others were still in the run.
        self._unconfirmed: Cause | None = None
        # Set once this rank has heard that it is late.
        self._calls_when_told: dict[str, int] | None = None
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
        ending = [self._end_run(), self._count()._replace(is_idle=is_gloo_known_to_be_idle())]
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
            is_idle = Deadline(_RETIRE_SECONDS).poll_until(lambda: is_healthy() and is_gloo_known_to_be_idle())
            self._request(lambda store: store.end_run([run, progress._replace(is_idle=is_idle)]))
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
        control, run, cause, progress = self._control, notice[0], Cause.decode(notice[1][0]), _Progress(*notice[1][1])
        if is_late := store.get("raised/late") == run:
            with self._ending:
                if run > self._ended and self._calls_when_told is None:
                    control.failure.defer(cause)
                    self._calls_when_told = self._count().gloo_calls
        has_called = is_late and (
            self._foreign.program.may_be_in_collective() or control.tracker.pending() or self._has_called_torch_since()
        )
        # The program may have ended its run meanwhile, and have moved on to other calls.
        if (has_called or self._is_ahead_of(cause.ranks[0], progress)) and run > self._ended:
            control.publish(store, cause)
        return True

    def _end_run(self) -> int:
        if self._has_called_torch_since():
            self._control.fail_if_deferred()
        with self._ending:
            self._calls_when_told = None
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
        return is_same_run and _are_in_step([_Progress(*progress) for _, progress in endings.values()]), set(
            ranks
        ) - endings.keys()

    def _tell_late_ranks(self, late: set[int]) -> bool:
        """Whether all have heard. A rank runs its responders before it answers a roll call."""
        self._request(lambda store: store.put("raised/late", self._ended))
        return roll_call(self._control, late).keys() == late

    def _has_called_torch_since(self) -> bool:
        """Such a call cannot be stopped, and returns at once if a rank outside the run waits in a like one."""
        before = self._calls_when_told
        return before is not None and _exceeds(self._count().gloo_calls, before)

    def _is_ahead_of(self, rank: int, theirs: _Progress) -> bool:
        own = self._count()
        # A point-to-point call has no number, and a group that is still opening is unknown to a rank that has not come.
        for op in self._control.tracker.tracked():
            is_uncounted = op.peers == (rank,) if op.call.number is None else op.key not in theirs.collectives
            if op.blocking and rank in op.peers and is_uncounted:
                return True
        if _exceeds(own.collectives, theirs.collectives):
            return True
        if not _exceeds(own.gloo_calls, theirs.gloo_calls):
            return False
        return self._foreign.program.may_be_in_collective() or not is_gloo_known_to_be_idle()

    def _count(self) -> _Progress:
        progress = _Progress(dict(self._control.tracker.entered), {})
        for group in self._process_groups():
            for backend in backends_of(group):
                if is_gloo(backend):
                    progress.gloo_calls[common_name(group)] = count_calls(backend)
                elif is_nccl(backend):
                    progress.collectives[common_name(group)] = count_calls(backend)
        return progress


def _exceeds(own: dict[str, int], theirs: dict[str, int]) -> bool:
    return any(count > theirs.get(key, count) for key, count in own.items())


def _are_in_step(everyones: list[_Progress]) -> bool:
    if not _agree(progress.collectives for progress in everyones):
        return False
    # A Gloo call that some member has not entered stays under way on another.
    return _agree(progress.gloo_calls for progress in everyones) or all(progress.is_idle for progress in everyones)


def _agree(everyones: Iterable[dict[str, int]]) -> bool:
    first: dict[str, int] = {}
    return all(first.setdefault(key, count) == count for counts in everyones for key, count in counts.items())
