"""Runs one group's plans on its host transport, in the order in which they were made."""

import itertools
from typing import TypeVar

from fabric_pg._compat import inference_mode
from fabric_pg._control.job import Job
from fabric_pg._control.ledger import Wait
from fabric_pg._control.waiting import await_transfer, confirm_skip, failing_the_job
from fabric_pg._ops.lane import Lane
from fabric_pg._ops.members import Members
from fabric_pg._ops.plan import Plan
from fabric_pg._ops.work import HostWork, Work
from fabric_pg._threads import Outcome
from fabric_pg._transports.protocol import Transfer, Transport

T = TypeVar("T")


class HostCalls:
    def __init__(self, job: Job, members: Members, key: str, transport: Transport, is_checked: bool) -> None:
        self.job = job
        self.transport = transport
        self._members = members
        self._key = key
        self._is_checked = is_checked
        self.numbers = itertools.count(1)
        self._skipped: list[int] = []
        self._lane = Lane()
        self._obstacles = job.ledger.obstacles(key)

    def next_number(self) -> int:
        return next(self.numbers)

    def skip_number(self) -> None:
        number = self.next_number()
        if not self._is_checked and self._members.size > 1:
            self._skipped.append(number)
            self._obstacles.add(number)

    def confirm_skips(self, seconds: float) -> None:
        """Without the check, only the store can tell whether the other members have skipped the same calls."""
        while self._skipped:
            members, number = self._members, self._skipped.pop(0)
            confirm_skip(self.job, members.name, self._key, members.ranks, number, seconds)
            self._obstacles.discard(number)

    def new_wait(self, plan: Plan[T], seconds: float, async_op: bool) -> Wait:
        request, peers = plan.request, self._members.ranks
        if request.is_message:
            peers = tuple(peers[member] for member in request.gives or request.takes)
        return Wait(
            self._members.name, self._key, plan.call, peers, seconds, blocking=not async_op, is_quiet=plan.is_quiet
        )

    def run(self, plan: Plan[T], seconds: float) -> T:
        """Number the call and see it through: on this thread, unless other calls are ahead of it."""
        wait, lane = self.new_wait(plan, seconds, async_op=False), self._lane
        if plan.request.is_message:
            return self._complete(plan, wait, self._post(plan, wait))
        with failing_the_job(self.job, wait), lane.lock:
            self._enter(wait)
            queued = None if lane.take_if_idle() else self._queue(lane, plan, wait, [])
        if queued is not None:
            return queued.wait()
        try:
            return self._complete(plan, wait, [])
        finally:
            lane.hand_on()

    def start(self, plan: Plan[T], seconds: float) -> Work[T]:
        """Number the call and return at once."""
        wait = self.new_wait(plan, seconds, async_op=True)
        if plan.request.is_message:
            # A message must not hold up the calls behind it, so it has a lane of its own.
            return self._queue(Lane(), plan, wait, self._post(plan, wait))
        with failing_the_job(self.job, wait), self._lane.lock:
            self._enter(wait)
            if self._members.size > 1:
                return self._queue(self._lane, plan, wait, [])
            # A group of one copies on the caller's stream.
            turn = Outcome(lambda: self._complete(plan, wait, []))
            turn.run()
            return HostWork(self.job, wait, turn)

    def close(self, seconds: float) -> None:
        self._lane.join(seconds)
        self.transport.close()

    def _enter(self, wait: Wait) -> None:
        self._obstacles.add(wait)
        wait.call.number = self.next_number()
        self.job.ledger.begin(wait)
        self.job.begin_call()

    def _post(self, plan: Plan[T], wait: Wait) -> list[Transfer]:
        with failing_the_job(self.job, wait):
            self.job.ledger.begin(wait)
            self.job.begin_call()
            self.job.raise_if_failed()
            return [self._start(plan, wait)]

    def _queue(self, lane: Lane, plan: Plan[T], wait: Wait, posted: list[Transfer]) -> Work[T]:
        turn = Outcome(lambda: self._complete(plan, wait, posted))
        lane.queue(turn)
        return HostWork(self.job, wait, turn)

    def _complete(self, plan: Plan[T], wait: Wait, posted: list[Transfer]) -> T:
        try:
            while True:
                self.job.raise_if_failed()
                with failing_the_job(self.job, wait, self._members.ranks), inference_mode():
                    if plan.after is not None:
                        await_transfer(self.job, plan.after)
                    await_transfer(self.job, posted.pop() if posted else self._start(plan, wait))
                result = plan.finish()
                if not isinstance(result, Plan):
                    return result
                plan = result
        finally:
            self.job.ledger.end(wait)
            self._obstacles.discard(wait)

    def _start(self, plan: Plan[T], wait: Wait) -> Transfer:
        return self.transport.start(plan.request, plan.call, wait.timeout)
