"""How every call waits, and what happens when the wait goes wrong. The monitor keeps the deadline."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from fabric_pg._control import blame
from fabric_pg._control.blame import Reports
from fabric_pg._control.board import Board
from fabric_pg._control.cause import Cause
from fabric_pg._control.job import SLICE, Job
from fabric_pg._control.ledger import Report, Wait, describe
from fabric_pg._errors import CollectiveError, MismatchError
from fabric_pg._limits import shortage_behind
from fabric_pg._threads import Deadline
from fabric_pg._transports.protocol import BrokenConnectionError, Call, DisagreementError, Transfer

_LOOK_AROUND_SECONDS = 0.25


def await_transfer(job: Job, transfer: Transfer) -> None:
    while not transfer.poll(SLICE):
        job.raise_if_failed()


class failing_the_job:
    """Whatever ends a call halfway fails the job, Ctrl+C included: the members are no longer in step."""

    def __init__(self, job: Job, wait: Wait, members: Sequence[int] = ()) -> None:
        self._job = job
        self._wait = wait
        self._members = members

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None or isinstance(error, CollectiveError):
            return
        job, wait, members = self._job, self._wait, self._members
        if shortage_behind(error) is not None:
            job.fail_with(error)
            job.raise_if_failed()
        if isinstance(error, BrokenConnectionError):
            explain_broken_connection(job, wait, str(error))
        if isinstance(error, DisagreementError):
            calls = {members[member]: call for member, call in error.calls.items()}
            job.fail_and_raise(blame.for_mismatch(wait.group, calls, members))
        job.fail_with(error)


def explain_broken_connection(job: Job, wait: Wait, detail: str) -> NoReturn:
    """Raise the job's cause. Most often a peer has published one, and the roll call ends at once."""
    try:
        job.raise_if_failed()
        reports = roll_call(job, {job.rank, *wait.peers}) if job.line else {}
    except CollectiveError as first_cause:
        raise first_cause from None
    reports = {job.rank: job.ledger.report(0), **reports}
    cause = blame.for_broken_connection(job.rank, wait, reports, job.roster, detail.split("\n")[0])
    if not cause.ranks:
        # Gloo closes the sockets of a rank whose call has timed out, and that rank is about to say why.
        Deadline(roll_call_seconds(job) + 1).poll_until(lambda: job.failure is not None)
    job.fail_and_raise(cause)


def roll_call_seconds(job: Job) -> float:
    """How long a rank may take to answer a roll call before it counts as silent."""
    return 2.0 + 2 * job.tick


def full_roll_call(job: Job) -> Reports:
    """Ask all ranks, also about torch's own calls and about where their programs are."""
    return roll_call(job, set(range(job.size)), is_full=True)


def roll_call(job: Job, ranks: set[int], seconds: float = math.inf, is_full: bool = False) -> Reports:
    """Ask the ranks' monitors where they stand. Ranks that have left answer with their last report."""
    deadline = Deadline(min(seconds, roll_call_seconds(job)))
    answers: dict[int, Report] = {}

    def all_have_answered() -> bool:
        missing = ranks - answers.keys()
        reports = job.ask(lambda board: board.reports(missing, is_full), deadline)
        answers.update((rank, it) for rank, it in reports.items() if it["left"] or it["answers"] >= question)
        return len(answers) == len(ranks)

    def ask_all(board: Board) -> int:
        inquiry = board.inquiries(add=1) if is_full else None
        alarm = board.raise_alarm()
        # Most often a dead neighbour is the reason to ask, and it will not answer.
        job.look_for_failure(board)
        return inquiry or alarm

    with contextlib.suppress(TimeoutError):
        question = job.ask(ask_all, deadline)
        deadline.poll_until(all_have_answered)
    # The job's own timeout error is a `TimeoutError` too.
    job.raise_if_failed()
    return answers


def meet(job: Job, wait: Wait, note: Any, look_around: Callable[[], None] | None = None) -> dict[int, Any]:
    """Wait in the store for all of `wait.peers`, and return everybody's note.

    Native rendezvous cannot be interrupted and names nobody, so it begins only once all are known to be there.
    `look_around` fails the job if some peer will never come. By default that is one which has left.
    """
    notes: dict[int, Any] = {}
    look_around = look_around or functools.partial(_look_for_departure, job, wait)

    def all_have_come() -> bool:
        notes.update(job.ask(lambda board: board.collect_notes(wait.key, len(wait.peers))))
        return bool(notes)

    job.ask(lambda board: board.arrive(wait.key, note))
    while not Deadline(_LOOK_AROUND_SECONDS).poll_until(all_have_come):
        look_around()
    return notes


def _look_for_departure(job: Job, wait: Wait) -> None:
    def reports_of_the_absent(board: Board) -> Reports:
        if not board.departures():
            return {}
        reports = board.reports(set(wait.peers) - board.arrivals(wait.key))
        # A peer may have come, and gone on to leave, since the first look.
        return {rank: reports[rank] for rank in reports.keys() - board.arrivals(wait.key)}

    if cause := blame.for_departure(job.rank, describe(wait), job.ask(reports_of_the_absent), job.roster):
        job.fail_and_raise(cause)


def confirm_skip(job: Job, group: str, key: str, members: tuple[int, ...], number: int, seconds: float) -> None:
    """Return once all members have had an invalid argument in this call, and fail the job if one makes it."""
    wait = Wait(group, f"{key}-without-{number}", Call("skip", (f"call {number}",), number=0), members, seconds)

    def look_around() -> None:
        reports = roll_call(job, set(members))
        if any((it["key"], it["number"]) == (key, number) for report in reports.values() for it in report["waits"]):
            message = (
                f"rank {job.rank} went on after an invalid argument in call {number} of group {group!r}, "
                "which other members have made."
            )
            job.fail_and_raise(Cause(MismatchError, message, (job.rank,), group))
        _look_for_departure(job, wait)

    job.ledger.begin(wait)
    with failing_the_job(job, wait):
        meet(job, wait, None, look_around)
    job.ledger.end(wait)
    job.ledger.forget_group(wait.key)
