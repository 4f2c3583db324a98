"""The calls on an NCCL backend. They go to NCCL at once and as they are, and are checked beside it."""

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch

from fabric_pg._c10d.backends import NativeWork
from fabric_pg._c10d.cuda import is_capturing
from fabric_pg._c10d.invocation import Invocation
from fabric_pg._c10d.tables import is_coalescing
from fabric_pg._c10d.work import Future, claim, native_future, wait_natively
from fabric_pg._comm.connecting import FirstCalls
from fabric_pg._comm.fence import StepFence
from fabric_pg._compat import is_on_default_stream
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.unconfirmed import Reach
from fabric_pg._control.waiting import FailOnError
from fabric_pg._errors import CollectiveError
from fabric_pg._foreign import operations
from fabric_pg._foreign.lane import P2P_OPERATORS, DetachedError, Lane, LaneSpec
from fabric_pg._foreign.nccl_checks import Checker, CollectiveChecker, MessageChecker
from fabric_pg._foreign.origins import Caller, has_subject
from fabric_pg._foreign.reach import reach_of
from fabric_pg._foreign.stream_timer import StreamTimer
from fabric_pg._transports.p2p.channel import Channel
from fabric_pg._transports.protocol import BrokenConnectionError, Call, Transport

# No member can finish one of these before all have begun it.
_NEED_ALL = ("all_reduce", "all_gather", "reduce_scatter", "barrier")


class NcclLane(Lane):
    """A call is pending until it is checked, which shows that all members have made it."""

    def __init__(self, spec: LaneSpec, world: Channel | None, fence: StepFence, timer: StreamTimer) -> None:
        """`world` carries the checks of point-to-point calls, for which the members never all meet."""
        super().__init__(spec)
        check = spec.check
        self._fence = fence
        self._timer = timer
        self._checks_first = check is True
        self._first_calls = FirstCalls(self.control)
        self._collectives = CollectiveChecker(self, self._with_transport, check is not False)
        self._messages = None if world is None else MessageChecker(self, world, check is not False)

    def make(self, invocation: Invocation) -> Any:
        caller = self._origins.caller(invocation.caller)
        if invocation.name in P2P_OPERATORS:
            return self._make_p2p(invocation, caller)
        if (operation := operations.read(invocation, self.members)) is None:
            return invocation.run()
        is_async, fence = invocation.is_async, self._fence
        call = self._describe(operation, invocation.caller)
        is_source = operation.op == "broadcast" and invocation.get("root_rank") == self.members.index
        reach = reach_of(call, caller, fence.phase, is_source)
        # Its result is about to become part of a checkpoint, or of a callback's state.
        needs_fence = reach is not Reach.NOTHING and (
            fence.confirms_each_call or (fence.guards_steps and has_subject())
        )
        # Native callers have the stream wait for their calls before the step ends.
        is_claimed = is_async and caller in (Caller.PYTHON, Caller.OURS) and not needs_fence
        device = (operation.tensor if operation.op != "barrier" else invocation.arguments[0]).device
        holds_stream = not is_async and operation.op in _NEED_ALL and is_on_default_stream(device)
        if (op := self._enter(call, invocation, device, not is_claimed, holds_stream)) is None:
            return invocation.run()
        if self._note_if_bucket(operation, invocation):
            self._timer.time_end_of_backward(op, device)
        if self._checks_first and not is_async:
            self._collectives.await_checks()
        reach = Reach.TEMPORARIES if needs_fence else reach
        with contextlib.nullcontext() if is_async else self._timer.timing(op, device):
            result = self._launch(invocation, op, device, caller is not Caller.OURS, reach, is_claimed)
        if needs_fence and not is_coalescing(invocation.group):
            if (work := invocation.work_in(result)) is not None:
                wait_natively(work)
            fence.wait()
        return result

    def meet(self, call: Call, device: torch.device) -> None:
        """For a step that all members take outside the door. Returns once all have come to it."""
        if self._enter(call, None, device, is_blocking=True, holds_stream=False) is not None:
            self._collectives.await_checks()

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
        self, call: Call, invocation: Invocation | None, device: torch.device, is_blocking: bool, holds_stream: bool
    ) -> PendingOp | None:
        with self._collectives.lock:
            if self.is_closed:
                return None
            self._number(call)
            op = self._begin(call, invocation, is_blocking)
            op.put_on_gpu(holds_stream)
            self._collectives.add(op, device)
            return op

    def _make_p2p(self, invocation: Invocation, caller: Caller) -> Any:
        # NCCL ignores tags.
        if (op := self._new_p2p_op(invocation, 0, self.timeout)) is None:
            return invocation.run()
        device = invocation.arguments[0][0].device
        op.put_on_gpu(holds_stream=False)
        if self._messages is not None:
            with self._messages.lock:
                if not self.is_closed:
                    self.control.begin(op)
                    self._messages.add(op, device)
        reach = reach_of(op.call, caller, self._fence.phase, is_source=False)
        # Of another caller we cannot tell whether it has begun a batch.
        return self._launch(invocation, op, device, caller is Caller.PYTHON, reach, is_claimed=True)

    def _launch(
        self,
        invocation: Invocation,
        op: PendingOp,
        device: torch.device,
        may_move: bool,
        reach: Reach,
        is_claimed: bool,
    ) -> Any:
        """With `may_move`, a first call runs on another thread. One in a batch cannot: NCCL keeps those by thread."""
        control, route = self.control, (invocation.name, op.peers if op.call.number is None else ())
        control.raise_if_failed()
        control.unconfirmed.add(reach)
        if is_capturing():
            control.unconfirmed.note_graph()
        # The host waits in a barrier, and in a first call, which connects.
        op.hold_thread(for_now=True)
        try:
            if route in self._first_calls.connected or not may_move or is_coalescing(invocation.group):
                result = invocation.run()
            else:
                result = self._first_calls.run(route, invocation.run, invocation.group, device)
        finally:
            op.release_thread()
        # An aborted call ends as if it had succeeded.
        control.raise_if_failed()
        if is_claimed:
            claim(
                invocation.work_in(result),
                _Waiter(control, op, reach, functools.partial(self._timer.timing, op, device)),
            )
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

    def __init__(
        self, control: ControlPlane, op: PendingOp, reach: Reach, timing: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._timing = timing
        self._control = control
        self._op = op
        control.unconfirmed.add_async(self, reach)

    def wait(self, work: NativeWork, timeout: timedelta) -> bool:
        self._note_wait()
        try:
            with self._timing():
                return wait_natively(work, timeout)
        finally:
            if self._control.has_failed:
                with self._control.failure.delivering():
                    self._control.raise_if_failed()

    def get_future(self, work: NativeWork) -> Future:
        self._note_wait()
        return native_future(work)

    def _note_wait(self) -> None:
        self._op.block()
        self._control.unconfirmed.note_wait(self)
