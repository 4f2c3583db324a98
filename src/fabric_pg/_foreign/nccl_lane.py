"""The calls on an NCCL backend. They go to NCCL at once and as they are, and are checked beside it."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from fabric_pg._c10d.backends import NativeWork
from fabric_pg._c10d.invocation import Invocation
from fabric_pg._c10d.work import Future, claim, native_future, wait_natively
from fabric_pg._compat import is_on_default_stream
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.waiting import FailOnError
from fabric_pg._errors import CollectiveError
from fabric_pg._foreign import operations
from fabric_pg._foreign.lane import P2P_OPERATORS, DetachedError, Lane, LaneSpec
from fabric_pg._foreign.nccl_checks import Checker, CollectiveChecker, MessageChecker
from fabric_pg._foreign.origins import Caller
from fabric_pg._transports.protocol import BrokenConnectionError, Call, Transport

# No member can finish one of these before all have begun it.
_NEED_ALL = ("all_reduce", "all_gather", "reduce_scatter", "barrier")


class NcclLane(Lane):
    """A call is pending until it is checked, which shows that all members have made it."""

    def __init__(self, spec: LaneSpec, world: Transport | None) -> None:
        """`world` carries the checks of point-to-point calls, for which the members never all meet."""
        super().__init__(spec)
        check = spec.check
        self._checks_first = check is True
        self._collectives = CollectiveChecker(self, self._with_transport, check is not False)
        self._messages = None if world is None else MessageChecker(self, world, check is not False)

    def make(self, invocation: Invocation) -> Any:
        if invocation.name in P2P_OPERATORS:
            return self._make_p2p(invocation)
        if (operation := operations.read(invocation, self.members)) is None:
            return invocation.run()
        is_async = invocation.is_async
        # Native callers have the stream wait for their calls before the step ends.
        is_claimed = is_async and self._origins.caller(invocation.caller) in (Caller.PYTHON, Caller.OURS)
        call = self._describe(operation, invocation.caller)
        device = (operation.tensor if operation.op != "barrier" else invocation.arguments[0]).device
        holds_stream = not is_async and operation.op in _NEED_ALL and is_on_default_stream(device)
        if (op := self._enter(call, invocation, device, not is_claimed, holds_stream)) is None:
            return invocation.run()
        if self._checks_first and not is_async:
            self._collectives.await_checks()
        return self._launch(invocation, op, is_claimed)

    def await_checks(self) -> None:
        """For the calls whose results the program may be using."""
        for checker in self._checkers():
            checker.await_checks()

    def stop_calls(self, patient: bool) -> None:
        self.is_closed = True
        with contextlib.suppress(CollectiveError):
            if patient:
                self.await_checks()
        for checker in self._checkers():
            checker.stop()

    def close(self) -> None:
        for checker in self._checkers():
            checker.stop()
            checker.join()
        super().close()

    def _checkers(self) -> list[Checker]:
        return [self._collectives] if self._messages is None else [self._collectives, self._messages]

    def _enter(
        self, call: Call, invocation: Invocation, device: torch.device, is_blocking: bool, holds_stream: bool
    ) -> PendingOp | None:
        with self._collectives.lock:
            if self.is_closed:
                return None
            self._number(call)
            op = self._begin(call, invocation, is_blocking)
            op.put_on_gpu(holds_stream)
            self._collectives.add(op, device)
            return op

    def _make_p2p(self, invocation: Invocation) -> Any:
        # NCCL ignores tags.
        if self._messages is None or (op := self._new_p2p_op(invocation, 0, self.timeout)) is None:
            return invocation.run()
        op.put_on_gpu(holds_stream=False)
        with self._messages.lock:
            if not self.is_closed:
                self.control.begin(op)
                self._messages.add(op, invocation.arguments[0][0].device)
        return self._launch(invocation, op, is_claimed=True)

    def _launch(self, invocation: Invocation, op: PendingOp, is_claimed: bool) -> Any:
        control = self.control
        control.raise_if_failed()
        # The host waits in a barrier, and in a first call, which connects.
        op.hold_thread(for_now=True)
        try:
            result = invocation.run()
        finally:
            op.release_thread()
        # An aborted call ends as if it had succeeded.
        control.raise_if_failed()
        if is_claimed:
            claim(invocation.work_in(result), _Waiter(self, op))
        return result

    def _with_transport(self, op: PendingOp, use: Callable[[Transport, Callable[..., None]], None]) -> bool:
        """For the checker's thread. `use` also gets the way to wait. Returns False if there is no transport."""
        with FailOnError(self.control, op, self.members.ranks), torch.inference_mode():
            try:
                if (transport := self._open(op)) is None:
                    return False
                use(transport, self._await)
            except (BrokenConnectionError, DetachedError) as error:
                if self.is_closed or self._has_detached(error, op):
                    return False
                raise
        return True


class _Waiter:
    """The claimant of a native work. From its wait on, the program may use the call's results."""

    def __init__(self, lane: NcclLane, op: PendingOp) -> None:
        self._control = lane.control
        self._op = op

    def wait(self, work: NativeWork, timeout: timedelta) -> bool:
        self._op.block()
        try:
            return wait_natively(work, timeout)
        finally:
            if self._control.has_failed:
                with self._control.failure.delivering():
                    self._control.raise_if_failed()

    def get_future(self, work: NativeWork) -> Future:
        self._op.block()
        return native_future(work)
