"""Caches plans, so that a call like an earlier one is not validated and described again.

Over shared memory that would take twenty times as long as a small exchange. Only a plan that has run, and that works
on the caller's own memory, is cached.
"""

import enum
import threading
from collections.abc import Hashable, Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed import ReduceOp

from fabric_pg._comm.atomicity import all_or_nothing, begin_exchange
from fabric_pg._comm.counters import Counters, WaitTimer
from fabric_pg._comm.members import Members
from fabric_pg._comm.plan import Finish, Plan
from fabric_pg._compat import mark_written
from fabric_pg._control.plane import ControlPlane
from fabric_pg._control.tracker import PendingOp
from fabric_pg._control.waiting import FailOnError, await_transfer
from fabric_pg._process.stacks import calling_line
from fabric_pg._transports.protocol import Call
from fabric_pg._transports.shm import native
from fabric_pg._transports.shm.transport import ShmTransport

_MOST_RECORDS = 1024
# A tensor, and what else an argument may be: values that cannot change.
_TYPES = (Tensor, str, int, float, timedelta, ReduceOp.RedOpType)


class Replay(enum.Enum):
    """What `PlanCache.run` returns in place of a result."""

    # Nothing was done, and the call must be planned.
    MISS = enum.auto()
    # The call has begun, and `finish` gives its result.
    UNFINISHED = enum.auto()


class _Record(NamedTuple):
    """The C module reads the first five. Tensors are numbered in the order of the arguments."""

    script: object
    lengths: tuple[int, ...]
    written: tuple[int, ...]
    # The argument that the call returns.
    result: int | None
    nbytes: int
    call: Call
    seconds: float


class PlanCache:
    """Replays a group's earlier plans from C. `run` takes a planner, its arguments and a timeout."""

    def __init__(
        self,
        control: ControlPlane,
        members: Members,
        key: str,
        counters: Counters,
        transport: ShmTransport,
        numbers: Iterator[int],
    ) -> None:
        self._control = control
        self._members = members
        self._key = key
        self._counters = counters
        self._transport = transport
        self._records: dict[Hashable, _Record] = {}
        # The tensors are there to outlive the transfer. The last is the calling thread.
        self._unfinished: list[tuple[_Record, int, Any, tuple[Tensor, ...], int]] = []
        self._replayer = native.Replayer(
            transport.link,
            _TYPES,
            self._records,
            self._unfinished,
            control.tracker.blockers(key),
            numbers,
            control.tracker.entered,
            key,
            mark_written,
            tuple(Replay),
        )
        self.run = self._replayer.run
        self.totals = self._replayer.totals
        control.journal.follow_replays(key, self.totals)

    def record(
        self, planner: object, arguments: tuple[Any, ...], timeout: object, plan: Plan[Any], seconds: float
    ) -> None:
        finish, request = plan.finish, plan.request
        if request.is_p2p or plan.after is not None or not isinstance(finish, Finish) or finish.copies:
            return
        signature = self._replayer.signature_of(planner, arguments, timeout)
        if signature is None or signature[0] in self._records or any(map(Tensor.is_complex, signature[1])):
            return
        key, tensors = signature
        lengths = tuple(tensor.nbytes for tensor in tensors)
        places = {tensor.data_ptr(): index for index, tensor in enumerate(tensors) if lengths[index]}
        pieces = [piece for side in (request.sends, request.receives) for piece in side.values() if piece.nbytes]
        # Of two arguments at one address, it is not known which a piece is.
        if len(places) < sum(map(bool, lengths)) or not all(piece.data_ptr() in places for piece in pieces):
            return
        if len(self._records) >= _MOST_RECORDS:
            self._records.clear()
        outputs = set(map(id, finish.outputs))
        result = None if finish.result is None else [argument is finish.result for argument in arguments].index(True)
        self._records[key] = _Record(
            self._transport.prepare(request, plan.call, lambda piece: places.get(piece.data_ptr(), 0)),
            lengths,
            tuple(index for index, tensor in enumerate(tensors) if id(tensor) in outputs),
            result,
            request.nbytes,
            plan.call,
            seconds,
        )

    @property
    def is_interrupted(self) -> bool:
        """Whether this thread is between `run` and `finish`, which is where signals that came meanwhile are handled."""
        return any(thread == threading.get_ident() for *_, thread in list(self._unfinished))

    @all_or_nothing(lambda plan_cache: None)
    def finish(self) -> Any:
        """Wait for a call that is slow or has gone wrong, as for any other. On its thread, to find its source line."""
        begin_exchange()
        control, members, (record, number, result, _tensors, _) = self._control, self._members, self._unfinished[0]
        call = replace(record.call, number=number, source=calling_line())
        op = PendingOp(members.name, self._key, call, members.ranks, record.seconds)
        op.hold_thread()
        control.journal.note_call(members.name, call)
        try:
            with WaitTimer(control, self._counters, op.key, op.group, call), FailOnError(control, op, members.ranks):
                self._unfinished.clear()
                control.tracker.begin(op)
                await_transfer(control, self._transport.resume(call))
        finally:
            control.tracker.end(op)
        return result

    def note_interruption(self, error: BaseException) -> None:
        """For any exception around `run` or in `finish`. How far the call had come is not known."""
        self._control.fail_with(error)
