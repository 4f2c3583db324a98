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

from fabric_pg import _compat
from fabric_pg._control.board import Board
from fabric_pg._control.cause import Cause
from fabric_pg._control.job import Job
from fabric_pg._control.ledger import Wait
from fabric_pg._control.waiting import failing_the_job, roll_call, roll_call_seconds
from fabric_pg._errors import CollectiveError, GroupClosedError
from fabric_pg._threads import Deadline
from fabric_pg._transports.process_groups import common_name
from fabric_pg._transports.protocol import Call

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


class Unanimity:
    """Every rank ends each run with one call of `finish` or `confirm`.

    An exception waits `seconds` for the others. Those that are later still may end their run in their own time, but
    their next call fails the job: it could pair with one that the first rank makes outside the run.
    """

    def __init__(self, job: Job, process_groups: Callable[[], list[ProcessGroup]], seconds: float) -> None:
        self._job = job
        self._process_groups = process_groups
        self._seconds = seconds
        self._ended = 0
        self._ending = threading.Lock()
        # Set if this rank's exception has gone on while others were still in the run.
        self._unconfirmed: Cause | None = None
        # Set once this rank has heard that it is late.
        self._calls_when_told: dict[str, int] | None = None
        # Whether this rank has ended its last run with an exception that did not fail the job.
        self.is_unwinding = False

    def finish(self) -> None:
        """For a run without an exception. It waits for nothing."""
        assert self._job.line is not None
        ending = [self._end_run(), self._count()._replace(is_idle=_compat.is_gloo_known_to_be_idle())]
        self._job.line.submit(lambda board: board.note_ending(ending))

    def confirm(self, error: Exception) -> bool:
        """Whether the ranks are in step, as far as is known. If not, the first to raise has failed the job."""
        job, deadline, cause = self._job, Deadline(self._seconds), self._job.cause_for(error)
        run, progress = self._end_run(), self._count()

        def announce(board: Board) -> Cause:
            first = Cause.decode(board.claim("raised", run, [cause.encode(), progress])[0])
            if first.ranks == (job.rank,):
                board.raise_alarm()
            return first

        def is_healthy() -> bool:
            # Peers that wait for this rank are freed by its abort, so it must not wait for its monitor's next tick.
            return not self._ask(job.look_for_failure)

        with contextlib.suppress(CollectiveError, GroupClosedError, TimeoutError):
            cause = self._ask(announce)
            is_idle = Deadline(_RETIRE_SECONDS).poll_until(lambda: is_healthy() and _compat.is_gloo_known_to_be_idle())
            self._ask(lambda board: board.note_ending([run, progress._replace(is_idle=is_idle)]))
            deadline.poll_until(lambda: is_healthy() and self._ask(self._have_all_ended))
            are_in_step, late = self._ask(self._compare_endings)
            self.is_unwinding = are_in_step and (not late or self._tell_the_late(late))
            self._unconfirmed = cause if late else None
        if not self.is_unwinding:
            job.fail(cause)
        return self.is_unwinding

    def await_the_late(self, timeout: float) -> None:
        """Raises the job's failure if the last run turns out not to have ended in step."""
        job, cause, self._unconfirmed = self._job, self._unconfirmed, None
        if cause is None:
            return
        wait = Wait("world", "ending", Call("the end of a run"), tuple(range(job.size)), timeout)
        job.ledger.begin(wait)
        with failing_the_job(job, wait):
            # A rank that has torn down notes no ending.
            Deadline(math.inf).poll_until(lambda: job.ask(lambda it: self._have_all_ended(it) or it.departures() > 0))
        job.ledger.end(wait)
        if not job.ask(self._compare_endings)[0]:
            job.fail_and_raise(cause)

    def abandon_the_late(self) -> None:
        """Fail the job with the exception of which they have been told, if there is one."""
        if self._unconfirmed is not None:
            self._job.fail(self._unconfirmed)

    def visit(self, board: Board) -> bool:
        """An errand of the store's thread. It fails the job once this rank waits for one that has raised."""
        if (notice := board.get("raised")) is None or notice[0] <= self._ended:
            return False
        job, run, cause, progress = self._job, notice[0], Cause.decode(notice[1][0]), _Progress(*notice[1][1])
        if is_late := board.get("raised/late") == run:
            with self._ending:
                if run > self._ended and self._calls_when_told is None:
                    job.fail_at_next_call(cause)
                    self._calls_when_told = self._count().gloo_calls
        has_called = is_late and (self._may_be_in_torch() or job.ledger.pending() or self._has_called_torch_since())
        # The program may have ended its run meanwhile, and have gone on to other calls.
        if (has_called or self._is_ahead_of(cause.ranks[0], progress)) and run > self._ended:
            job.accept(board.publish(cause))
        return True

    def _end_run(self) -> int:
        if self._has_called_torch_since():
            self._job.begin_call()
        with self._ending:
            self._calls_when_told = None
            self._ended, self.is_unwinding, self._unconfirmed = self._ended + 1, False, None
            self._job.fail_at_next_call(None)
        return self._ended

    def _ask(self, request: Callable[[Board], T]) -> T:
        return self._job.ask(request, Deadline(roll_call_seconds(self._job)))

    def _have_all_ended(self, board: Board) -> bool:
        return board.count("ended") >= self._ended * self._job.size

    def _compare_endings(self, board: Board) -> tuple[bool, set[int]]:
        """Whether the ranks that have ended this run are in step, and which have not ended it."""
        ranks, run = range(self._job.size), self._ended
        endings = {rank: ending for rank, ending in board.endings(ranks).items() if ending[0] >= run}
        is_same_run = all(ended == run for ended, _ in endings.values())
        return is_same_run and _are_in_step([_Progress(*it) for _, it in endings.values()]), set(ranks) - endings.keys()

    def _tell_the_late(self, late: set[int]) -> bool:
        """Whether all have heard. A rank does its errands before it answers a roll call."""
        self._ask(lambda board: board.put("raised/late", self._ended))
        return roll_call(self._job, late).keys() == late

    def _has_called_torch_since(self) -> bool:
        """Such a call cannot be stopped, and returns at once if a rank outside the run waits in a like one."""
        before = self._calls_when_told
        return before is not None and _exceeds(self._count().gloo_calls, before)

    def _may_be_in_torch(self) -> bool:
        return self._job.program.is_in_torch_distributed() or self._job.program.may_await_work()

    def _is_ahead_of(self, rank: int, theirs: _Progress) -> bool:
        own = self._count()
        # A message has no number, and a group that is still opening is unknown to a rank that has not come.
        for wait in self._job.ledger.waits():
            is_uncounted = wait.peers == (rank,) if wait.call.number is None else wait.key not in theirs.collectives
            if wait.blocking and rank in wait.peers and is_uncounted:
                return True
        if _exceeds(own.collectives, theirs.collectives):
            return True
        if not _exceeds(own.gloo_calls, theirs.gloo_calls):
            return False
        return self._may_be_in_torch() or not _compat.is_gloo_known_to_be_idle()

    def _count(self) -> _Progress:
        progress = _Progress(dict(self._job.ledger.entered), {})
        for group in self._process_groups():
            for backend in _compat.backends_of(group):
                if _compat.is_gloo(backend):
                    progress.gloo_calls[common_name(group)] = _compat.count_calls(backend)
                elif _compat.is_nccl(backend):
                    progress.collectives[common_name(group)] = _compat.count_calls(backend)
        return progress


def _exceeds(own: dict[str, int], theirs: dict[str, int]) -> bool:
    return any(count > theirs.get(key, count) for key, count in own.items())


def _are_in_step(everyones: list[_Progress]) -> bool:
    if not _agree(it.collectives for it in everyones):
        return False
    # A Gloo call that some member has not entered stays under way on another.
    return _agree(it.gloo_calls for it in everyones) or all(it.is_idle for it in everyones)


def _agree(everyones: Iterable[dict[str, int]]) -> bool:
    first: dict[str, int] = {}
    return all(first.setdefault(key, count) == count for counts in everyones for key, count in counts.items())
