"""Leaving a group or the job without harming the ranks that stay."""

import contextlib
from collections.abc import Mapping, Sequence

from fabric_pg._control.board import LEFT, Board
from fabric_pg._control.cause import Cause
from fabric_pg._control.diagnostics import logging_errors
from fabric_pg._control.job import Job
from fabric_pg._control.ledger import Report
from fabric_pg._control.waiting import roll_call
from fabric_pg._errors import AbortedError, CollectiveError
from fabric_pg._threads import Deadline

# Most often all members close together, and nobody needs to be asked.
_TOGETHER_SECONDS = 0.03
_ABORT_RESERVE_SECONDS = 1.5
# Time for data that has been sent to arrive.
DELIVERY_SECONDS = 1.0


def prepare_to_close(job: Job, groups: Mapping[str, Sequence[int]], deadline: Deadline, patient: bool) -> None:
    """Wait until closing these groups, given as members by key, cuts off nobody's call.

    Calls of this rank that do not end in time, or at once unless `patient`, fail the job.
    """
    if job.failure is not None or job.line is None:
        return

    def unfinished() -> list[str]:
        return [f"{wait.call} of group {wait.group!r}" for wait in job.ledger.pending() if wait.key in groups]

    patience = deadline.remaining - min(deadline.remaining / 2, _ABORT_RESERVE_SECONDS) if patient else 0
    Deadline(patience).poll_until(lambda: job.failure is not None or not unfinished())
    if calls := unfinished():
        message = (
            f"{job.roster.describe([job.rank])} closed its groups with {calls[0]} unfinished. "
            "Wait for asynchronous calls, and for threads that make calls, before their group closes."
        )
        job.fail(Cause(AbortedError, message, (job.rank,)))
        return
    with (
        logging_errors("ask whether the other ranks have finished"),
        contextlib.suppress(CollectiveError, TimeoutError),
    ):
        _let_peers_finish(job, {key: ranks for key, ranks in groups.items() if len(ranks) > 1}, deadline)


def _let_peers_finish(job: Job, groups: Mapping[str, Sequence[int]], deadline: Deadline) -> None:
    """Gloo closes with a reset, which drops data that we have sent and a slower member has not yet read.

    This is no barrier: a member that is past our last call is not waited for.
    """

    def count_closed(board: Board, add: int) -> bool:
        missing = [key for key, ranks in groups.items() if board.count(f"{key}/closed", add) < len(ranks)]
        return not missing

    def all_have_closed() -> bool:
        return job.ask(lambda board: count_closed(board, add=0), deadline)

    def is_finishing(report: Report) -> bool:
        return any(
            wait["key"] in groups and wait["number"] is not None and wait["number"] <= entered.get(wait["key"], 0)
            for wait in report["waits"]
        ) or (bool(messages.remaining) and any(wait["key"] in groups for wait in report["waits"]))

    def all_are_done() -> bool:
        answers = roll_call(job, peers, deadline.remaining)
        peers.difference_update(peer for peer, report in answers.items() if not is_finishing(report))
        return not peers

    job.ask(lambda board: count_closed(board, add=1), deadline)
    if not Deadline(_TOGETHER_SECONDS).poll_until(all_have_closed):
        entered = job.ledger.report(0)["entered"]
        peers = {rank for ranks in groups.values() for rank in ranks} - {job.rank}
        # A pending receive may be for a message that we have sent, or for one that we never will.
        messages = Deadline(DELIVERY_SECONDS)
        deadline.poll_until(all_are_done)


def sign_off(job: Job, last_words: str, is_done: bool) -> None:
    """Tell the peers that this rank's silence from now on is no fault."""
    if job.line is None:
        return
    report = job.full_report(0) if is_done else job.ledger.report(0)
    report.update({"left": True, "is_done": is_done, "last_words": last_words})

    def write(board: Board) -> None:
        board.report(report)
        board.report(report, is_full=True)
        board.departures(add=1)
        board.beat(LEFT)

    job.line.submit_last(write)
