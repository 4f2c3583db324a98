"""How every call waits, and what happens when the wait goes wrong. The watchdog enforces the deadline."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from fabric_pg._control.plane import SLICE, ControlPlane
from fabric_pg._control.roll_call import is_first_to_ask, patience_with_first, roll_call, roll_call_seconds
from fabric_pg._control.store import ControlStore
from fabric_pg._control.tracker import PendingOp
from fabric_pg._diagnosis import blame
from fabric_pg._diagnosis.cause import Cause
from fabric_pg._diagnosis.reasons import Reason
from fabric_pg._diagnosis.records import Reports
from fabric_pg._errors import CollectiveError
from fabric_pg._process.clock import MANY_RANKS, Deadline
from fabric_pg._process.limits import resource_limit_hit
from fabric_pg._process.threads import Role, Task
from fabric_pg._transports.protocol import BrokenConnectionError, Call, DisagreementError, Transfer, connection_from

T = TypeVar("T")

_LOOK_SECONDS = 0.25


def await_transfer(control: ControlPlane, transfer: Transfer) -> None:
    while not transfer.poll(SLICE):
        control.raise_if_failed()


def run_interruptibly(control: ControlPlane, role: Role, function: Callable[[], T]) -> T:
    """Run a function that may block in native code on another thread, and give up on it if the job fails."""
    task = Task(role, function)
    await_transfer(control, task)
    return task.result()


class FailOnError:
    """A context in which any exception fails the job, Ctrl+C included: the members are no longer in step."""

    def __init__(self, control: ControlPlane, op: PendingOp | None = None, members: Sequence[int] = ()) -> None:
        """`op` is needed to explain a transport's error, and `members` to explain a mismatch."""
        self._control = control
        self._op = op
        self._members = members

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None or isinstance(error, CollectiveError):
            return
        control, members = self._control, self._members
        if resource_limit_hit(error) is not None:
            control.fail_with(error)
            control.raise_if_failed()
        if isinstance(error, BrokenConnectionError) and self._op is not None:
            explain_broken_connection(control, self._op, str(error))
        if isinstance(error, DisagreementError) and self._op is not None:
            calls = {members[member]: call for member, call in error.calls.items()}
            control.fail_and_raise(blame.for_mismatch(self._op.group, calls, members))
        control.fail_with(error)


@contextlib.contextmanager
def tracking(control: ControlPlane, op: PendingOp) -> Iterator[PendingOp]:
    """Makes the block a pending call, with its warning and its timeout."""
    op.hold_thread()
    control.tracker.begin(op)
    try:
        with FailOnError(control, op):
            yield op
    finally:
        control.tracker.end(op)


def explain_broken_connection(
    control: ControlPlane, op: PendingOp, detail: str, own_fault: Cause | None = None
) -> NoReturn:
    """Raise the job's failure. Most often a peer has published one, and the roll call ends at once.

    `own_fault` is the cause if all peers turn out to be well.
    """
    try:
        control.raise_if_failed()
        if len(op.peers) > MANY_RANKS and not is_first_to_ask(control, f"{op.key}/broken", None):
            patience_with_first(control).poll_until(lambda: control.has_failed)
        reports = roll_call(control, {control.rank, *op.peers}) if control.worker else {}
    except CollectiveError as first_failure:
        raise first_failure from None
    reports = {control.rank: control.tracker.report(), **reports}
    cause = blame.for_broken_connection(control.rank, op.record(), reports, detail.partition("\n")[0])
    if not cause.ranks:
        # Gloo closes the sockets of a rank whose call has timed out, and that rank is about to say why.
        Deadline(roll_call_seconds(control) + 1).poll_until(lambda: control.has_failed)
        cause = own_fault or cause
    control.fail_and_raise(cause)


def connect_interruptibly(control: ControlPlane, connect: Callable[[], T]) -> T:
    """Run one of torch's blocking constructors, and give up on it if the job fails."""
    task = Task("connect", connect)
    await_transfer(control, task)
    return connection_from(task)


def meet(
    control: ControlPlane,
    op: PendingOp,
    value: Any,
    check: Callable[[], None] | None = None,
    inquire: Callable[[], None] | None = None,
    first_look: float = _LOOK_SECONDS,
) -> dict[int, Any]:
    """An all-gather of JSON values through the store, among the peers of a tracked call.

    A native rendezvous cannot be interrupted and names nobody, so it begins only after this. While ranks are missing,
    every rank that waits calls `check`, and the first to have come also `inquire`, which may read about all the others.
    They fail the job if a rank never will arrive. Without either, that is one which has left.
    """
    if control.worker is None:
        return {control.rank: value}
    values: dict[int, Any] = {}
    size, next_look = len(op.peers), Deadline(first_look)
    if check is None and inquire is None:
        inquire = functools.partial(_check_for_departure, control, op)

    def have_all_arrived() -> bool:
        nonlocal next_look
        values.update(control.request(lambda store: store.collect(op.key, size)))
        if not (values or next_look.remaining):
            if check is not None:
                check()
            if is_first:
                control.request(lambda store: store.complete_meeting(op.key, size))
            if is_first and inquire is not None:
                inquire()
            next_look = Deadline(max(_LOOK_SECONDS, 2 * control.tick))
        return bool(values)

    is_first = control.request(lambda store: store.arrive(op.key, value, size)) == 1
    Deadline(math.inf).poll_until(have_all_arrived, size)
    return values


def decode_each(values: Mapping[int, Any], decode: Callable[[Any], T]) -> dict[int, T]:
    """For a meeting's values. Those that are equal are one object, which is decoded once."""
    decoded = {id(value): value for value in values.values()}
    decoded = {key: decode(value) for key, value in decoded.items()}
    return {rank: decoded[id(value)] for rank, value in values.items()}


def exchange(
    control: ControlPlane, op: PendingOp, value: Any, inquire: Callable[[], None] | None = None
) -> dict[int, Any]:
    """`meet` as a call of its own."""
    with tracking(control, op):
        return meet(control, op, value, inquire=inquire)


def require_equal(control: ControlPlane, reason: Reason, values: Mapping[int, str], op: PendingOp) -> None:
    """Fail the job unless all ranks have brought the same value to `op`."""
    if len(set(values.values())) > 1:
        control.fail_and_raise(blame.for_disagreement(reason, values, op.group, op.call.op))


def confirm_skip(
    control: ControlPlane, group: str, key: str, members: tuple[int, ...], number: int, seconds: float
) -> None:
    """Return once all members have had an invalid argument in this call, and fail the job if one makes it."""
    op = PendingOp(group, f"{key}-without-{number}", Call("skip", (f"call {number}",), number=0), members, seconds)

    def inquire() -> None:
        calls = (call for report in roll_call(control, set(members)).values() for call in report["pending"])
        if any((call["key"], call["number"]) == (key, number) for call in calls):
            facts = {"rank": control.rank, "number": number}
            control.fail_and_raise(Cause(Reason.SKIPPED_CALL, (control.rank,), facts, group))
        _check_for_departure(control, op)

    exchange(control, op, None, inquire)
    control.tracker.forget_group(op.key)


def _check_for_departure(control: ControlPlane, op: PendingOp) -> None:
    def reports_of_the_absent(store: ControlStore) -> Reports:
        if not store.departures():
            return {}
        reports = store.reports(set(op.peers) - store.arrivals(op.key))
        # A peer may have arrived, and then left, since the first look.
        return {rank: reports[rank] for rank in reports.keys() - store.arrivals(op.key)}

    if cause := blame.for_departure(control.rank, op.record(), control.request(reports_of_the_absent)):
        control.fail_and_raise(cause)
