"""A foreign `send` or `recv` over Gloo.

Gloo kills a process that receives too much, and keeps quiet about too little. So the dtype and shape go into the tag:
a message and a receive that differ never meet, and `_diagnosis/deadlocks.py` finds the pair. That takes no further
message, and no thread until the program waits.
"""

import weakref
from datetime import timedelta

from fabric_pg._c10d.backends import NativeWork
from fabric_pg._c10d.invocation import Invocation
from fabric_pg._c10d.work import Future, claim, native_future
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.waiting import FailOnError
from fabric_pg._foreign.async_call import await_foreign
from fabric_pg._foreign.lane import LOOK_SECONDS, Lane, has_a_peer_left
from fabric_pg._process import clock
from fabric_pg._transports.check import digest
from fabric_pg._transports.gloo.work import MessageTransfer, native_timeout
from fabric_pg._transports.protocol import TAG_LIMIT, BrokenConnectionError, Transfer


class ForeignMessage:
    """The claimant of the native work, and a `Transfer` once the program waits."""

    def __init__(self, lane: Lane, op: PendingOp, invocation: Invocation, is_checked: bool) -> None:
        invocation.forget_caller()
        self._lane, self._control = lane, lane.control
        self._op = op
        self._invocation = invocation
        self._has_own_tag = is_checked
        self._transfers: list[Transfer] = []
        self._next_look = 0.0
        self._has_seen_departure = False

    def post(self) -> NativeWork:
        control, op, invocation = self._control, self._op, self._invocation
        tag = (op.tag + digest(op.call.terms[0])) % TAG_LIMIT if self._has_own_tag else op.tag
        control.fail_if_deferred()
        control.raise_if_failed()
        work = invocation.start(tag=tag)
        control.begin(op)
        # As in torch, a program may drop the work, and that ends the call.
        weakref.finalize(self, control.tracker.end, op).atexit = False
        claim(work, self)
        return work

    def wait(self, work: NativeWork, timeout: timedelta) -> bool:
        control, op, seconds = self._control, self._op, timeout.total_seconds()
        if not self._transfers:
            op.restart_timeout(max(self._lane.timeout, 2 * seconds))
            self._next_look = clock.now() + LOOK_SECONDS
            self._wait_on_thread(work)
        with control.failure.delivering():
            try:
                await_foreign(control, op, self, seconds)
            except BrokenConnectionError:
                with FailOnError(control, op):
                    raise
        control.tracker.end(op)
        return True

    def get_future(self, work: NativeWork) -> Future:
        return native_future(work)

    def poll(self, seconds: float) -> bool:
        if any(transfer.poll(seconds) for transfer in self._transfers):
            return True
        if self._has_own_tag and clock.now() > self._next_look:
            self._look_for_departure()
        return False

    def _look_for_departure(self) -> None:
        """Once either end has torn its collective down, the other may use the plain tag."""
        if self._has_seen_departure:
            self._has_own_tag = False
            self._wait_on_thread(self._invocation.start())
        else:
            # Not at once: the message may be on its way.
            self._has_seen_departure = self._lane.is_closed or has_a_peer_left(self._control, self._op)
        self._next_look = clock.now() + LOOK_SECONDS

    def _wait_on_thread(self, work: NativeWork) -> None:
        self._transfers.append(MessageTransfer(work, native_timeout(self._op.timeout)))
