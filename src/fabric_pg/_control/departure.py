"""Leaving a group or the job without harming the ranks that stay."""

import contextlib
from collections.abc import Collection, Mapping, Sequence

from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.roll_call import roll_call
from fabric_pg._control.store import LEFT, ControlStore
from fabric_pg._control.tracker import PendingOp
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._diagnosis.records import OpRecord, RankReport
from fabric_pg._errors import CollectiveError
from fabric_pg._process.clock import Deadline
from fabric_pg._process.logs import logging_errors

# Most often all members close together, and no roll call is needed.
_TOGETHER_SECONDS = 0.03
_ABORT_RESERVE_SECONDS = 1.5
# Time for data that has been sent to arrive.
DELIVERY_SECONDS = 1.0


def drain(
    control: ControlPlane,
    groups: Mapping[str, Sequence[int]],
    connected: Collection[int],
    deadline: Deadline,
    patient: bool,
) -> None:
    """Wait until closing these groups, given as members by key, cuts off nobody's call.

    Only the ranks that are `connected` to this one can be cut off.
    Calls of this rank that do not end in time, or at once unless `patient`, fail the job.
    """
    if control.has_failed or control.worker is None:
        return

    def unfinished() -> list[PendingOp]:
        # torch's messages do not depend on our transports.
        ours = (op for op in control.tracker.pending() if op.call.number is not None or not op.is_foreign)
        return [op for op in ours if op.key in groups]

    patience = deadline.remaining - min(deadline.remaining / 2, _ABORT_RESERVE_SECONDS) if patient else 0
    Deadline(patience).poll_until(lambda: control.has_failed or not unfinished())
    if ops := unfinished():
        facts = {"call_text": str(ops[0].call), "call_group": ops[0].group}
        control.fail(Cause(Reason.CLOSED_EARLY, (control.rank,), facts))
        return
    with (
        logging_errors("ask whether the other ranks have finished"),
        contextlib.suppress(CollectiveError, TimeoutError),
    ):
        _let_peers_finish(control, {key: ranks for key, ranks in groups.items() if len(ranks) > 1}, connected, deadline)


def _let_peers_finish(
    control: ControlPlane, groups: Mapping[str, Sequence[int]], connected: Collection[int], deadline: Deadline
) -> None:
    """Gloo closes with a reset, which drops data that we have sent and a slower member has not yet read.

    This is no barrier: a member that is past our last call is not waited for.
    """

    def count_closed(store: ControlStore, add: int = 0) -> bool:
        missing = [key for key, ranks in groups.items() if store.count(f"{key}/closed", add) < len(ranks)]
        return not missing

    def needs_us(call: OpRecord) -> bool:
        # A pending receive may be for data that we have sent, or for data that we never will.
        is_ours = call["number"] is not None and call["number"] <= entered.get(call["key"], 0)
        return call["key"] in groups and (is_ours or bool(delivery.remaining))

    def are_all_done() -> bool:
        reports = roll_call(control, peers, deadline.remaining)
        peers.difference_update(peer for peer, report in reports.items() if not any(map(needs_us, report["pending"])))
        return not peers

    control.request(lambda store: count_closed(store, add=1), deadline)
    if not Deadline(_TOGETHER_SECONDS).poll_until(lambda: control.request(count_closed, deadline)):
        entered, delivery = dict(control.tracker.entered), Deadline(DELIVERY_SECONDS)
        peers = {rank for ranks in groups.values() for rank in ranks}.intersection(connected) - {control.rank}
        deadline.poll_until(lambda: not peers or are_all_done())


def sign_off(control: ControlPlane, report: RankReport) -> None:
    """Leave a last report, and tell the peers that this rank's silence from now on is no fault."""

    def write(store: ControlStore) -> None:
        store.report(report)
        store.report(report, is_full=True)
        store.departures(add=1)
        store.beat(LEFT)

    if control.worker is not None:
        control.worker.submit_last(write)
