"""Tells an exception that leaves the ranks in step, such as a pruned trial, from one that others would wait for.

If every rank ends its run after the same calls, by an exception or not, no call is half made, and nothing needs to be
aborted.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch.distributed import ProcessGroup

from fabric_pg import _compat
from fabric_pg._control.board import Board
from fabric_pg._control.cause import Cause
from fabric_pg._control.job import Job
from fabric_pg._control.waiting import roll_call_seconds
from fabric_pg._errors import CollectiveError, GroupClosedError
from fabric_pg._threads import Deadline
from fabric_pg._transports.process_groups import common_name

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
    """Every rank ends each run with one call of `finish` or `confirm`."""

    def __init__(self, job: Job, process_groups: Callable[[], list[ProcessGroup]], seconds: float) -> None:
        self._job = job
        self._process_groups = process_groups
        self._seconds = seconds
        self._ended = 0
        # Whether this rank has ended its last run with an exception that did not fail the job.
        self.is_unwinding = False

    def finish(self) -> None:
        """For a run without an exception. It waits for nothing."""
        assert self._job.line is not None
        ending = [self._end_run(), self._count()._replace(is_idle=_compat.is_gloo_known_to_be_idle())]
        self._job.line.submit(lambda board: board.note_ending(ending))

    def confirm(self, error: Exception) -> bool:
        """Whether all ranks end the run in time and in step. If not, the first to raise has failed the job."""
        job, deadline, cause = self._job, Deadline(self._seconds), self._job.cause_for(error)
        run, progress = self._end_run(), self._count()

        def announce(board: Board) -> Cause:
            first = Cause.decode(board.claim("raised", run, [cause.encode(), progress])[0])
            if first.ranks == (job.rank,):
                board.raise_alarm()
            return first

        def is_healthy() -> bool:
            # Peers that wait for this rank are freed by its abort, so it must not wait for its monitor's next tick.
            return not job.ask(job.look_for_failure, deadline)

        def have_all_ended(board: Board) -> bool:
            return board.count("ended") >= run * job.size

        def decide(board: Board) -> bool:
            # The last rank may come just as the first gives up, so one verdict holds for all.
            return bool(board.claim("raised/verdict", run, _are_in_step(board.endings(range(job.size)), run, job.size)))

        with contextlib.suppress(CollectiveError, GroupClosedError, TimeoutError):
            cause = job.ask(announce, Deadline(roll_call_seconds(job)))
            is_idle = Deadline(_RETIRE_SECONDS).poll_until(lambda: is_healthy() and _compat.is_gloo_known_to_be_idle())
            job.ask(lambda board: board.note_ending([run, progress._replace(is_idle=is_idle)]), deadline)
            deadline.poll_until(lambda: is_healthy() and job.ask(have_all_ended, deadline))
            self.is_unwinding = job.ask(decide, Deadline(roll_call_seconds(job)))
        if not self.is_unwinding:
            job.fail(cause)
        return self.is_unwinding

    def visit(self, board: Board) -> bool:
        """An errand of the store's thread. It fails the job once this rank waits for one that has raised."""
        if (notice := board.get("raised")) is None or notice[0] <= self._ended:
            return False
        cause, progress = Cause.decode(notice[1][0]), _Progress(*notice[1][1])
        # The program may have ended its run meanwhile, and have gone on to other calls.
        if self._is_ahead_of(cause.ranks[0], progress) and notice[0] > self._ended:
            self._job.accept(board.publish(cause))
        return True

    def _end_run(self) -> int:
        self._ended, self.is_unwinding = self._ended + 1, False
        return self._ended

    def _is_ahead_of(self, rank: int, theirs: _Progress) -> bool:
        own, program = self._count(), self._job.program
        # A message has no number, and a group that is still opening is unknown to a rank that has not come.
        for wait in self._job.ledger.waits():
            is_uncounted = wait.peers == (rank,) if wait.call.number is None else wait.key not in theirs.collectives
            if wait.blocking and rank in wait.peers and is_uncounted:
                return True
        if _exceeds(own.collectives, theirs.collectives):
            return True
        is_in_torch = program.is_in_torch_distributed() or program.may_await_work()
        return is_in_torch and _exceeds(own.gloo_calls, theirs.gloo_calls)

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


def _are_in_step(endings: dict[int, Any], run: int, size: int) -> bool:
    everyones = [_Progress(*progress) for ended, progress in endings.values() if ended == run]
    if len(everyones) < size or not _agree(it.collectives for it in everyones):
        return False
    # A Gloo call that some member has not entered stays under way on another.
    return _agree(it.gloo_calls for it in everyones) or all(it.is_idle for it in everyones)


def _agree(everyones: Iterable[dict[str, int]]) -> bool:
    first: dict[str, int] = {}
    return all(first.setdefault(key, count) == count for counts in everyones for key, count in counts.items())
