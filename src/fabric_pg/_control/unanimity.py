"""Tells an exception that all ranks raise at the same point, such as a pruned trial, from the failure of some.

The first leaves no rank waiting and no call half made, so nothing needs to be aborted.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from torch.distributed import ProcessGroup

from fabric_pg import _compat
from fabric_pg._control.board import Board
from fabric_pg._control.cause import Cause
from fabric_pg._control.job import Job
from fabric_pg._control.waiting import roll_call_seconds
from fabric_pg._errors import CollectiveError, GroupClosedError
from fabric_pg._threads import Deadline
from fabric_pg._transports.process_groups import common_name

# How many calls a rank has begun in each of its groups, ours and torch's.
_Counts = dict[str, int]


class Unanimity:
    def __init__(self, job: Job, process_groups: Callable[[], list[ProcessGroup]]) -> None:
        self._job = job
        self._process_groups = process_groups
        # How many exceptions all ranks have shared.
        self._shared = 0
        # Whether one has ended the last run.
        self.is_unwinding = False

    def confirm(self, error: Exception) -> bool:
        """Whether all ranks raise within a moment. If not, it fails the job, and blames the first that has."""
        job, turn, counts = self._job, self._shared + 1, self._count_calls()
        meeting, deadline = f"raised-{turn}", Deadline(roll_call_seconds(job))
        cause, notes = job.cause_for(error), dict[int, Any]()

        def announce(board: Board) -> Cause:
            first = Cause.decode(board.claim("raised", turn, [cause.encode(), counts])[0])
            if first.ranks == (job.rank,):
                board.raise_alarm()
            board.arrive(meeting, counts)
            return first

        def is_decided(board: Board) -> bool:
            notes.update(board.collect_notes(meeting, job.size))
            return bool(notes) or board.departures() > 0

        with contextlib.suppress(CollectiveError, GroupClosedError, TimeoutError):
            cause = job.ask(announce, deadline)
            deadline.poll_until(lambda: job.ask(is_decided, Deadline(1)))
            is_unanimous = bool(notes) and _are_in_step(notes.values())
            # The last rank may come just as the first gives up.
            if job.ask(lambda board: board.claim("raised/verdict", turn, is_unanimous), Deadline(1)):
                self._shared, self.is_unwinding = turn, True
                return True
        job.fail(cause)
        return False

    def visit(self, board: Board) -> bool:
        """An errand of the store's thread. It fails the job once this rank waits for one that has raised."""
        if (notice := board.get("raised")) is None or notice[0] <= self._shared:
            return False
        cause, counts = Cause.decode(notice[1][0]), notice[1][1]
        if cause.ranks != (self._job.rank,) and self._is_ahead_of(cause.ranks[0], counts):
            self._job.accept(board.publish(cause))
        return True

    def _is_ahead_of(self, rank: int, counts: _Counts) -> bool:
        # A message has no number, and a group that is still opening is unknown to a rank that has not come.
        for wait in self._job.ledger.waits():
            is_uncounted = wait.peers == (rank,) if wait.call.number is None else wait.key not in counts
            if wait.blocking and rank in wait.peers and is_uncounted:
                return True
        return any(own > counts.get(key, own) for key, own in self._count_calls().items())

    def _count_calls(self) -> _Counts:
        counts = dict(self._job.ledger.entered)
        for group in self._process_groups():
            for index, backend in enumerate(_compat.backends_of(group)):
                # Only Gloo and NCCL count.
                with contextlib.suppress(RuntimeError):
                    counts[f"{common_name(group)}/{index}"] = _compat.count_calls(backend)
        return counts


def _are_in_step(everyones: Iterable[_Counts]) -> bool:
    first: _Counts = {}
    return all(first.setdefault(key, count) == count for counts in everyones for key, count in counts.items())
