"""Replays plans, so that a call like an earlier one is not validated and described again.

Over shared memory that would take fifty times as long as a small exchange. A replayed call becomes a pending call,
which the watchdog sees, only if it is slow or goes wrong.
"""

import contextlib
import enum
import threading
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from fabric_pg._comm.atomicity import all_or_nothing, begin_exchange
from fabric_pg._comm.counters import Counters, WaitTimer
from fabric_pg._comm.members import Members
from fabric_pg._comm.plan import Plan
from fabric_pg._comm.plan_records import Record, Records
from fabric_pg._comm.work import CpuWork, Work
from fabric_pg._compat import FORWARD_AD, PROFILER, count_dispatch_modes, is_jit_tracing, mark_written
from fabric_pg._control.journal import now
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.waiting import FailOnError, await_transfer
from fabric_pg._process.stacks import calling_line
from fabric_pg._process.workers import run_on_worker
from fabric_pg._transports.p2p.channel import Channel, Message
from fabric_pg._transports.protocol import Transfer
from fabric_pg._transports.shm import native
from fabric_pg._transports.shm.transport import ShmTransport

# Beside tensors, an argument may be a value that cannot change.
_TYPES = (str, int, float, timedelta, ReduceOp.RedOpType)
# The profiler must see every call. Under the others, a tensor that looks like an earlier one may have to be refused.
_FLAGS = ((vars(PROFILER), "_is_profiler_enabled", False), (vars(FORWARD_AD), "_current_level", -1))
_PROBES = (is_jit_tracing, count_dispatch_modes)
_UNSEEN_SECONDS = 0.005


class Replay(enum.Enum):
    """What `PlanCache.run` returns in place of a result."""

    # Nothing was done, and the call must be planned.
    MISS = enum.auto()
    # The call has begun, and `finish` gives its result.
    UNFINISHED = enum.auto()


_MISS = Replay.MISS


class PlanCache:
    """Replays a group's earlier plans. `run`, `start` and `run_message` take a planner, its arguments and a timeout."""

    def __init__(
        self,
        control: ControlPlane,
        members: Members,
        key: str,
        counters: Counters,
        transport: ShmTransport | None,
        channel: Channel,
        numbers: Iterator[int],
    ) -> None:
        """Collectives are replayed only on a `transport` in shared memory."""
        self._control = control
        self._members = members
        self._key = key
        self._counters = counters
        self._transport = transport
        self._channel = channel
        self._records = Records(members, transport)
        self._blockers = control.tracker.blockers(key)
        self._messages = Counters()
        # The tensors are there to outlive the transfer. The last is the calling thread.
        self._unfinished: list[tuple[Record, int, Any, tuple[Tensor, ...], int]] = []
        self._replayer = native.Replayer(
            None if transport is None else transport.link,
            (torch.frombuffer(bytearray(1), dtype=torch.uint8), _TYPES, _FLAGS, _PROBES),
            self._records.by_key,
            self._records.resize,
            self._unfinished,
            self._blockers,
            numbers,
            control.tracker.entered,
            key,
            mark_written,
            tuple(Replay),
        )
        self.run, self.start = self._replayer.run, self._replayer.start
        control.journal.follow_replays(key, self.totals)

    @property
    def is_interrupted(self) -> bool:
        """Whether this thread is between `run` and `finish`, which is where signals that came meanwhile are handled."""
        return bool(self._unfinished) and any(thread == threading.get_ident() for *_, thread in list(self._unfinished))

    def totals(self) -> tuple[int, int, float]:
        """Calls, bytes and seconds."""
        (calls, nbytes, seconds), messages = self._replayer.totals(), self._messages
        return calls + messages.calls, nbytes + messages.bytes, seconds + messages.waited

    def record(
        self, planner: object, arguments: tuple[Any, ...], timeout: object, plan: Plan[Any], seconds: float
    ) -> None:
        if self._transport is None and not plan.request.is_p2p:
            return
        if (signature := self._replayer.signature_of(planner, arguments, timeout)) is not None:
            self._records.add(*signature, arguments, plan, seconds)

    def run_message(self, planner: object, arguments: tuple[Any, ...], timeout: object) -> Any:
        """A blocking `send` or `recv`. Returns its result, or `Replay.MISS`."""
        if (signature := self._replayer.signature_of(planner, arguments, timeout)) is None:
            return _MISS
        record = self._records.by_key.get(signature[0]) or self._records.resize(*signature)
        if record is None or self._blockers or not self._control.is_own_process:
            return _MISS
        label, written, _, nbytes, call, _, (is_send, peers, tag) = record  # type: ignore[misc]
        tensors, start = signature[1], now()
        if written:
            mark_written(tensors)
        message = self._channel.post_message(is_send, peers, tag, label, tensors[0], call)
        is_done = message.wait_briefly(_UNSEEN_SECONDS)
        self._messages.add_finished_call(nbytes, now() - start)
        if is_done:
            self._control.tracker.count_message(peers[0] if is_send else None)
        else:
            self._finish_message(record, message)
        return None if is_send else tensors[0]

    def finish_in_operation(self) -> Any:
        """Wait for a call that is slow or has gone wrong, as for any other. On its thread, to find its source line."""
        begin_exchange()
        record, number, result, _tensors, _ = self._unfinished[0]
        op = self._new_op(record, number, self._members.ranks)
        with self._waiting(op):
            self._complete(op, self._resume(op))
        return result

    finish = all_or_nothing(lambda plan_cache: None)(finish_in_operation)

    @all_or_nothing(lambda plan_cache: None)
    def finish_later(self) -> Work[Any]:
        """For `start`. Not on the group's queue, whose calls are behind this one and wait for the link."""
        begin_exchange()
        record, number, result, tensors, _ = self._unfinished[0]
        op = self._new_op(record, number, self._members.ranks, is_blocking=False)
        self._blockers.add(op)
        transfer = self._resume(op)

        def complete(_kept_alive: tuple[Tensor, ...] = tensors) -> Any:
            self._complete(op, transfer)
            return result

        outcome = run_on_worker("calls", complete)
        return CpuWork(self._control, op, outcome)._counted_in(self._counters)

    def note_interruption(self, error: BaseException) -> None:
        """For any exception around a replay. How far the call had come is not known."""
        self._control.fail_with(error)

    @all_or_nothing(lambda plan_cache: None)
    def _finish_message(self, record: Record, message: Message) -> None:
        begin_exchange()
        _, peers, tag = record.movement  # type: ignore[misc]
        op = self._new_op(record, None, peers, tag)
        message.describe_as(op.call)
        with self._waiting(op):
            self._control.tracker.begin(op)
            self._complete(op, message)

    def _new_op(
        self, record: Record, number: int | None, peers: tuple[int, ...], tag: int = 0, is_blocking: bool = True
    ) -> PendingOp:
        call = replace(record.call, number=number, source=calling_line())
        self._control.journal.note_call(self._members.name, call)
        return PendingOp(self._members.name, self._key, call, peers, record.seconds, is_blocking, tag=tag)

    def _resume(self, op: PendingOp) -> Transfer:
        assert self._transport is not None
        self._control.tracker.begin(op)
        self._unfinished.clear()
        return self._transport.resume(op.call)

    @contextlib.contextmanager
    def _waiting(self, op: PendingOp) -> Iterator[None]:
        op.hold_thread()
        try:
            with WaitTimer(self._control, self._counters, op.key, op.group, op.call):
                yield
        finally:
            self._control.tracker.end(op)

    def _complete(self, op: PendingOp, transfer: Transfer) -> None:
        try:
            with FailOnError(self._control, op, self._members.ranks):
                await_transfer(self._control, transfer)
        finally:
            self._control.tracker.end(op)
            self._blockers.discard(op)
