"""Runs one group's plans on its host transport, in the order in which they were made."""

import functools
import itertools
from typing import TypeVar

from fabric_pg._comm.call_queue import CallQueue
from fabric_pg._comm.members import Members
from fabric_pg._comm.plan import Plan
from fabric_pg._comm.work import CpuWork, Work
from fabric_pg._compat import inference_mode
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.waiting import FailOnError, await_transfer, confirm_skip
from fabric_pg._process.threads import Outcome
from fabric_pg._transports.p2p.channel import Channel, Message
from fabric_pg._transports.protocol import Transfer, Transport

T = TypeVar("T")


class CpuExecutor:
    """Numbers one group's CPU calls and runs them in order, on the caller's thread if none is ahead."""

    def __init__(
        self,
        control: ControlPlane,
        members: Members,
        key: str,
        transport: Transport,
        channel: Channel | None,
        is_checked: bool,
    ) -> None:
        """`channel` carries the messages. A group of one has none, and neither has a job without Gloo."""
        self.control = control
        self.transport = transport
        self.channel = channel
        self._members = members
        self._key = key
        self._is_checked = is_checked
        self.numbers = itertools.count(1)
        self._skipped: list[int] = []
        self._calls = CallQueue()
        self._blockers = control.tracker.blockers(key)

    def next_number(self) -> int:
        return next(self.numbers)

    def skip_number(self) -> None:
        number = self.next_number()
        if not self._is_checked and self._members.size > 1:
            self._skipped.append(number)
            self._blockers.add(number)

    def confirm_skips(self, seconds: float) -> None:
        """Without the check, only the store can tell whether the other members have skipped the same calls."""
        while self._skipped:
            members, number = self._members, self._skipped.pop(0)
            confirm_skip(self.control, members.name, self._key, members.ranks, number, seconds)
            self._blockers.discard(number)

    def new_op(self, plan: Plan[T], seconds: float, async_op: bool) -> PendingOp:
        request, peers = plan.request, self._members.ranks
        if request.is_p2p:
            peers = tuple(peers[member] for member in request.sends or request.receives)
        name, is_quiet = self._members.name, plan.is_quiet
        return PendingOp(name, self._key, plan.call, peers, seconds, not async_op, is_quiet, tag=request.tag)

    def run(self, plan: Plan[T], seconds: float) -> T:
        """Number the call and see it through: on this thread, unless other calls are ahead of it."""
        op, calls = self.new_op(plan, seconds, async_op=False), self._calls
        op.hold_thread()
        if plan.request.is_p2p:
            return self._complete(plan, op, [self._post(plan, op)])
        with FailOnError(self.control, op), calls.lock:
            self._enter(op)
            queued = None if calls.acquire_if_idle() else self._queue(plan, op)
        if queued is not None:
            return queued.wait()
        try:
            return self._complete(plan, op, [])
        finally:
            calls.release()

    def start(self, plan: Plan[T], seconds: float) -> Work[T]:
        """Number the call and return at once."""
        op = self.new_op(plan, seconds, async_op=True)
        if plan.request.is_p2p:
            return self._start_message(plan, op)
        with FailOnError(self.control, op), self._calls.lock:
            self._enter(op)
            if self._members.size > 1:
                return self._queue(plan, op)
            # A group of one copies on the caller's stream.
            turn = Outcome(lambda: self._complete(plan, op, []))
            turn.run()
            return CpuWork(self.control, op, turn)

    def close(self, seconds: float) -> None:
        self._calls.join(seconds)
        self.transport.close()
        if self.channel is not None:
            self.channel.close()

    def _enter(self, op: PendingOp) -> None:
        self._blockers.add(op)
        op.call.number = self.next_number()
        self.control.begin(op)

    def _post(self, plan: Plan[T], op: PendingOp) -> Message:
        assert self.channel is not None
        with FailOnError(self.control, op):
            self.control.begin(op)
            self.control.raise_if_failed()
            return self.channel.post(plan.request, plan.call)

    def _start_message(self, plan: Plan[T], op: PendingOp) -> Work[T]:
        """It does not hold up the calls behind it."""
        assert self.channel is not None
        message, progress = self._post(plan, op), self.channel.progress
        turn = Outcome(lambda: self._complete(plan, op, [message]))
        progress.add(message, turn.run)
        return CpuWork(self.control, op, turn, functools.partial(progress.take_over, message))

    def _queue(self, plan: Plan[T], op: PendingOp) -> Work[T]:
        turn = Outcome(lambda: self._complete(plan, op, []))
        self._calls.queue(turn)
        return CpuWork(self.control, op, turn)

    def _complete(self, plan: Plan[T], op: PendingOp, posted: list[Transfer]) -> T:
        try:
            while True:
                self.control.raise_if_failed()
                with FailOnError(self.control, op, self._members.ranks), inference_mode():
                    if plan.after is not None:
                        await_transfer(self.control, plan.after)
                    await_transfer(self.control, posted.pop() if posted else self._start(plan, op))
                result = plan.finish()
                if not isinstance(result, Plan):
                    return result
                plan = result
        finally:
            self.control.tracker.end(op)
            self._blockers.discard(op)

    def _start(self, plan: Plan[T], op: PendingOp) -> Transfer:
        return self.transport.start(plan.request, plan.call, op.timeout)
