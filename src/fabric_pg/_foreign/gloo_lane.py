"""The calls on a Gloo backend. Our transports carry what they can, and Gloo gets the rest once it is checked."""

import math
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from fabric_pg._c10d.backends import NativeWork, is_broken_connection
from fabric_pg._c10d.invocation import Invocation
from fabric_pg._c10d.work import claim, finished_work
from fabric_pg._comm.call_queue import CallQueue
from fabric_pg._compat import (
    inference_mode,
    is_amid_backward,
    run_after_backward,
    without_torch_function,
)
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.waiting import FailOnError, await_transfer
from fabric_pg._errors import nested_call_error
from fabric_pg._foreign import operations, requests
from fabric_pg._foreign.async_call import AsyncCall
from fabric_pg._foreign.gloo_p2p import ForeignMessage
from fabric_pg._foreign.lane import P2P_OPERATORS, DetachedError, Lane, LaneSpec
from fabric_pg._foreign.operations import Operation
from fabric_pg._foreign.origins import Caller
from fabric_pg._process.clock import Deadline
from fabric_pg._process.threads import Outcome
from fabric_pg._transports.gloo.work import NativeTransfer, native_timeout
from fabric_pg._transports.protocol import BrokenConnectionError, Call, MultiStepTransfer, Request, Transfer, Transport
from fabric_pg._transports.shm.transport import Layout, ShmTransport

_MOST_SCRIPTS = 1024
_JOIN_SECONDS = 1.0


class GlooLane(Lane):
    """Runs one call at a time, in order: on the caller's thread if that waits and no call is ahead."""

    def __init__(self, spec: LaneSpec) -> None:
        super().__init__(spec)
        # Those that are under way, or that torch has refused and nobody has waited for yet.
        self.async_calls: dict[AsyncCall, None] = {}
        self._hooked: dict[AsyncCall, None] = {}
        self._is_checked = spec.check is not False
        self._queue = CallQueue()
        self._scripts: dict[tuple[str, tuple[str, ...]], object] = {}
        self._finished = finished_work([])
        # The thread that is running a call of its own, and what it waits for.
        self._runner: int | None = None
        self._under_way: Transfer | Call | None = None

    def make(self, invocation: Invocation) -> Any:
        if invocation.name in P2P_OPERATORS:
            return self._post_message(invocation)
        if invocation.name == "monitored_barrier_":
            return self._monitored_barrier(invocation)
        if (operation := operations.read(invocation, self.members)) is None:
            return invocation.run()
        self._note_if_bucket(operation, invocation)
        # A hook's callbacks may make calls, as PowerSGD's do. They must come before the next bucket on every rank.
        for hooked in list(self._hooked) if self._hooked and is_amid_backward() else ():
            hooked.finish_with_callbacks()
        if invocation.device_type == "cuda":
            # The call may run on another thread, and so on another stream.
            _synchronize(operation)
        if invocation.is_async:
            work = self._make_async(operation, invocation)
        else:
            work = self._finished if self.run(operation, invocation.caller, invocation) else None
        return invocation.run() if work is None else invocation.returning(work)

    def run(self, operation: Operation, caller: FrameType | None, invocation: Invocation | None = None) -> bool:
        """Make a blocking call. Returns False, with nothing done, if the caller must give it to torch instead."""
        queue, thread, call = self._queue, threading.get_ident(), self._describe(operation, caller)
        is_nested, turn, start = self._runner == thread, None, self.control.journal.begin_wait()
        try:
            if is_nested:
                self._finish_outer_call()
            with queue.lock:
                if self.is_closed:
                    return False
                self._number(call)
                if is_nested or queue.acquire_if_idle():
                    self._runner = thread
                else:
                    op = self._begin(call, invocation, is_blocking=True)
                    queue.queue(turn := Outcome(self._for_the_queue(op, operation, invocation)))
            if turn is not None:
                op.hold_thread()
                await_transfer(self.control, turn)
                obstacle = turn.result()
            else:
                try:
                    obstacle = self._run_here(call, operation, invocation)
                finally:
                    # A signal handler's next call finds the outer one finished.
                    self._under_way = MultiStepTransfer(iter(())) if is_nested else None
                    if not is_nested:
                        self._runner = None
                        queue.release()
        except BaseException as error:
            # The members are no longer in step.
            self.control.fail_with(error)
            raise
        finally:
            self.control.journal.end_wait(start, self.key, self.members.name, call)
        if obstacle is not None and invocation is not None:
            raise obstacle
        return obstacle is None

    def can_carry(self, operation: Operation) -> bool:
        """False too before the first call, which connects."""
        return self.transport is not None and requests.can_carry(operation, self.transport.capabilities)

    def stop_calls(self, patient: bool) -> None:
        with self._queue.lock:
            self.is_closed = True
        if patient and self._runner != threading.get_ident():
            self._await_earlier_calls()

    def close(self) -> None:
        self._queue.join(_JOIN_SECONDS)
        self._scripts.clear()
        super().close()

    def _await_earlier_calls(self) -> None:
        # Once a member has detached, they are torch's, and may outlive this collective too.
        Deadline(math.inf).poll_until(lambda: self.control.has_failed or self._connect is None or self._queue.is_idle)

    def _run_here(self, call: Call, operation: Operation, invocation: Invocation | None) -> Exception | None:
        """A call like an earlier one over shared memory is pending only if it takes long."""
        transport, script, begun = self.transport, self._scripts.get((call.op, call.terms)), None
        is_ready = script is not None and self.control.failure.deferred is None and operation.is_bare
        if is_ready and isinstance(transport, ShmTransport):
            self._under_way = call
            if transport.repeat(script, call, [tensor.data_ptr() for tensor in operation.results]):
                return None
            begun = transport.resume(call)
        op = self._begin(call, invocation, is_blocking=True)
        op.hold_thread()
        return self._complete(op, operation, invocation, begun)

    def _finish_outer_call(self) -> None:
        """For a call in a signal handler. Without us, the handler would have run after the call that it interrupts."""
        under_way = self._under_way
        if isinstance(under_way, Call) and isinstance(self.transport, ShmTransport):
            under_way = self.transport.resume(under_way)
        if under_way is None or isinstance(under_way, Call):
            raise nested_call_error()
        await_transfer(self.control, under_way)

    def _make_async(self, operation: Operation, invocation: Invocation) -> NativeWork | None:
        caller = self._origins.caller(invocation.caller)
        is_ddps, is_bucket = caller in (Caller.DDP, Caller.AUTOGRAD), caller is Caller.AUTOGRAD and is_amid_backward()
        may_be_fp16_hook = is_ddps and operation.op == "all_reduce" and operation.results[0].dtype is torch.float16
        if may_be_fp16_hook or (is_ddps and not is_bucket):
            # DDP would wait at once, in native code that no signal reaches, and that goes on after an error.
            is_made = self.run(operation, invocation.caller, invocation)
            return finished_work(operation.results, is_typed=may_be_fp16_hook) if is_made else None
        call = self._describe(operation, invocation.caller)
        invocation.forget_caller()
        with FailOnError(self.control), self._queue.lock:
            if self.is_closed:
                return None
            self._number(call)
            op = self._begin(call, invocation, is_blocking=False)
            complete = self._for_the_queue(op, operation, invocation)
            async_call = AsyncCall(self.control, op, operation.results, complete, self.async_calls, self._hooked)
            work = async_call.start(self._queue)
        if is_bucket:
            # The reducer queues its own wait after the last bucket, so ours come first.
            run_after_backward(async_call.finish)
        else:
            claim(work, async_call)
        return work

    def _for_the_queue(
        self, op: PendingOp, operation: Operation, invocation: Invocation | None
    ) -> Callable[[], Exception | None]:
        """On the queue's thread, Gloo must be able to write the tensors that the caller could."""
        is_inference = torch.is_inference_mode_enabled()

        def complete() -> Exception | None:
            with torch.inference_mode(is_inference), torch.no_grad():
                return self._complete(op, operation, invocation)

        return complete

    def _complete(
        self, op: PendingOp, operation: Operation, invocation: Invocation | None, begun: Transfer | None = None
    ) -> Exception | None:
        """Returns what has kept the call from being made. That is so on all members, and the job is unharmed."""
        try:
            self.control.raise_if_failed()
            with FailOnError(self.control, op, self.members.ranks):
                try:
                    if (transport := self._open(op)) is not None and self._exchange(transport, op, operation, begun):
                        return None
                except (BrokenConnectionError, DetachedError) as error:
                    if not self._has_detached(error, op):
                        raise
                if invocation is None:
                    self._entered -= 1
                    return DetachedError()
                return self._leave_to_gloo(op, operation, invocation)
        finally:
            self._under_way = None
            self.control.tracker.end(op)

    def _exchange(self, transport: Transport, op: PendingOp, operation: Operation, begun: Transfer | None) -> bool:
        """Check the call, and return whether its data has moved too."""
        call, can_carry = op.call, requests.can_carry(operation, transport.capabilities)
        if begun is not None or not can_carry:
            self._under_way = transfer = begun or transport.start(Request("barrier"), call, op.timeout)
            self._await(transfer, op)
            return can_carry
        with without_torch_function(), inference_mode():
            request, finish = requests.stage(operation, self.members)
            self._under_way = transfer = transport.start(request, call, op.timeout)
            self._await(transfer, op)
            finish()
        if isinstance(transport, ShmTransport) and operation.is_bare and (call.op, call.terms) not in self._scripts:
            if len(self._scripts) >= _MOST_SCRIPTS:
                self._scripts.clear()
            self._scripts[call.op, call.terms] = transport.prepare(
                Layout.of(request, self.members.size, lambda piece: 0), call
            )
        return True

    def _leave_to_gloo(self, op: PendingOp, operation: Operation, invocation: Invocation) -> Exception | None:
        self._under_way = transfer = None
        try:
            self._under_way = transfer = NativeTransfer(invocation.start(native_timeout(op.timeout)))
            await_transfer(self.control, transfer)
        except (BrokenConnectionError, RuntimeError, TypeError, ValueError) as error:
            self.control.raise_if_failed()
            if is_broken_connection(str(error)):
                raise BrokenConnectionError(str(error)) from None
            return RuntimeError(str(error)) if isinstance(error, BrokenConnectionError) else error.with_traceback(None)
        finally:
            if transfer is not None:
                transfer.abandon()
        if invocation.device_type == "cuda":
            _synchronize(operation)
        return None

    def _post_message(self, invocation: Invocation) -> Any:
        if self.is_closed or (op := self._new_p2p_op(invocation, invocation.get("tag"), math.inf)) is None:
            return invocation.run()
        return invocation.returning(ForeignMessage(self, op, invocation, self._is_checked).post())

    def _monitored_barrier(self, invocation: Invocation) -> Any:
        """It has a deadline and a verdict of its own, which programs catch."""
        call = self._origins.describe("monitored_barrier", (), invocation.caller)
        op = PendingOp(self.members.name, self.key, call, self.members.ranks, math.inf, is_quiet=True, is_foreign=True)
        self._await_earlier_calls()
        start = self.control.journal.begin_wait()
        try:
            self.control.begin(op)
            self.control.raise_if_failed()
            return invocation.run()
        except RuntimeError:
            self.control.raise_if_failed_anywhere()
            raise
        finally:
            self.control.tracker.end(op)
            self.control.journal.end_wait(start, op.key, op.group, call)


def _synchronize(operation: Operation) -> None:
    if operation.op != "barrier":
        torch.cuda.current_stream(operation.tensor.device).synchronize()
