"""Connects the Gloo process group behind `.group` only once some member asks for it. Few groups ever need theirs."""

import functools
import threading
from collections.abc import Callable
from dataclasses import replace

from fabric_pg._c10d.backends import Backend
from fabric_pg._comm.members import Members
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.summons import GRACE_SECONDS, Summons
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.waiting import FailOnError, await_transfer, connect_interruptibly, meet
from fabric_pg._errors import GroupClosedError
from fabric_pg._process.clock import Deadline
from fabric_pg._process.stacks import calling_line
from fabric_pg._process.threads import Task
from fabric_pg._transports.protocol import Call


class OnDemandConnection:
    """Gloo needs all members to connect, but `.group` is local. So the first member that asks summons the others."""

    def __init__(
        self,
        control: ControlPlane,
        summons: Summons,
        members: Members,
        key: str,
        timeout: float,
        build: Callable[[], object],
        stand_in: Callable[[Members], Backend],
    ) -> None:
        """`build` makes this member's end, and `stand_in` that of one which has closed the group."""
        self._control = control
        self._summons = summons
        self._op = PendingOp(members.name, key, Call("group", number=0), members.ranks, timeout, blocking=False)
        self._members = members
        self._build = build
        self._stand_in = stand_in
        self._meeting = f"{key}/public"
        self._lock = threading.RLock()
        self._task: Task[None] | None = None
        self._has_withdrawn = False
        summons.answer(self._meeting, lambda caller: self._start())

    def wait(self) -> None:
        with FailOnError(self._control):
            self._start()
        if (task := self._task) is None:
            raise GroupClosedError(f"Group {self._members.name!r} is being destroyed or torn down.")
        if not task.poll(0):
            op = replace(self._op, call=replace(self._op.call, source=calling_line()))
            self._control.tracker.begin(op)
            try:
                await_transfer(self._control, task)
            finally:
                self._control.tracker.end(op)
        task.result()

    def withdraw(self, deadline: Deadline) -> None:
        """As the group closes. The members that stay may yet connect."""
        self._summons.forget(self._meeting)
        with self._lock:
            is_news, self._has_withdrawn = not self._has_withdrawn, True
        if (task := self._task) is not None:
            deadline.poll_until(lambda: task.poll(0) or self._control.has_failed)
        elif is_news:
            self._control.submit(lambda store: store.arrive(self._meeting, False, self._members.size))

    def _start(self) -> None:
        with self._lock:
            if self._task is None and not self._has_withdrawn:
                self._task = Task("connect", self._connect)

    def _connect(self) -> None:
        control, members, op = self._control, self._members, replace(self._op, key=self._meeting)
        with FailOnError(control, self._op):
            is_present = meet(control, op, True, functools.cache(self._summon_the_rest), first_look=GRACE_SECONDS)
            present = tuple(rank for rank in members.ranks if is_present[rank])
            absent = [index for index, rank in enumerate(members.ranks) if not is_present[rank]]
            stand_ins = [
                Task("connect", functools.partial(self._stand_in, replace(members, index=index)))
                for index in (absent if control.rank == present[0] else ())
            ]
            connect_interruptibly(control, self._build)
            if absent:
                # Once all have connected the stand-ins go, and leave the closed sockets that their members would have.
                meet(control, replace(op, key=f"{op.key}/built", peers=present), None, lambda: None)
                stand_ins.clear()

    def _summon_the_rest(self) -> None:
        control, meeting = self._control, self._meeting
        if control.request(lambda store: store.count(f"{meeting}/summoned", add=1)) == 1:
            self._summons.send(
                meeting, set(self._members.ranks) - control.request(lambda store: store.arrivals(meeting))
            )
