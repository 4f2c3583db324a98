"""A roll call: asking the other ranks' store workers for a report on their calls."""

import contextlib
import math

from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.store import ControlStore
from fabric_pg._diagnosis.records import RankReport, Reports
from fabric_pg._process.clock import MANY_RANKS, Deadline


def roll_call_seconds(control: ControlPlane) -> float:
    """How long a rank may take to answer before it counts as silent."""
    return 2.0 + 2 * control.tick


def full_roll_call(control: ControlPlane) -> Reports:
    """Ask all ranks, also about torch's own calls and about where their programs are."""
    return roll_call(control, set(range(control.size)), is_full=True)


def roll_call(control: ControlPlane, ranks: set[int], seconds: float = math.inf, is_full: bool = False) -> Reports:
    """The reports of those that answer in time. Ranks that have left answer with their last report."""
    deadline = Deadline(min(seconds, roll_call_seconds(control)))
    answers: dict[int, RankReport] = {}
    control.raise_if_failed()

    def announce(store: ControlStore) -> int:
        inquiry = store.inquiries(add=1) if is_full else None
        alarm = store.raise_alarm()
        # Most often a dead process on this host is the reason to ask, and it will not answer.
        control.poll_failure(store)
        return inquiry or alarm

    def have_all_answered() -> bool:
        missing = ranks - answers.keys()
        for rank, report in control.request(lambda store: store.reports(missing, is_full), deadline).items():
            if report["has_left"] or report["answers"] >= number:
                answers[rank] = report
        return len(answers) == len(ranks)

    with contextlib.suppress(TimeoutError):
        number = control.request(announce, deadline)
        if len(ranks) > MANY_RANKS:
            # Each look reads the reports of all that have yet to answer.
            Deadline(min(control.tick, deadline.remaining / 2)).poll_until(lambda: control.has_failed)
        deadline.poll_until(have_all_answered, len(ranks))
    # The job's own timeout error is a `TimeoutError` too.
    control.raise_if_failed()
    return answers


def is_first_to_ask(control: ControlPlane, topic: str, occasion: object) -> bool:
    """A roll call reads every rank's report, so of all ranks that have the same question only one makes it."""
    with contextlib.suppress(TimeoutError):
        first = control.request(lambda store: store.claim(topic, occasion, control.rank), Deadline(1))
        return bool(first == control.rank)
    # A store that is this slow would never recover from everybody's roll calls.
    return control.size <= MANY_RANKS


def patience_with_first(control: ControlPlane) -> Deadline:
    """How long the others wait for that rank's finding. In a large job they do not all give up at once."""
    return Deadline((roll_call_seconds(control) + 1) * (1 + control.rank // MANY_RANKS))
