"""Remembering plans, so that a call like an earlier one is not validated and described again.

Over shared memory that would take twenty times as long as a small exchange. Only a plan that has run, and that works
on the caller's own memory, is remembered.
"""

import threading
from collections.abc import Hashable, Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed import ReduceOp

from fabric_pg import _compat
from fabric_pg._control.job import Job
from fabric_pg._control.ledger import Wait
from fabric_pg._control.waiting import await_transfer, failing_the_job
from fabric_pg._ops.atomicity import all_or_nothing, begin_exchange
from fabric_pg._ops.buffers import Finish
from fabric_pg._ops.members import Members
from fabric_pg._ops.plan import Plan, calling_line
from fabric_pg._ops.tally import Tally, Waiting
from fabric_pg._shm import native
from fabric_pg._transports.protocol import Call
from fabric_pg._transports.shm import ShmTransport

_MOST_RECORDS = 1024
# A tensor, and what else an argument may be: values that cannot change.
_TYPES = (Tensor, str, int, float, timedelta, ReduceOp.RedOpType)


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


class Repeats:
    """`run` takes a planner, its arguments and a timeout. If it returns `...`, `finish` gives the result."""

    def __init__(
        self, job: Job, members: Members, key: str, tally: Tally, transport: ShmTransport, numbers: Iterator[int]
    ) -> None:
        self._job = job
        self._members = members
        self._key = key
        self._tally = tally
        self._transport = transport
        self._records: dict[Hashable, _Record] = {}
        # The tensors are there to outlive the transfer. The last is the calling thread.
        self._unfinished: list[tuple[_Record, int, Any, tuple[Tensor, ...], int]] = []
        self._repeater = native.Repeater(
            transport.link,
            _TYPES,
            self._records,
            self._unfinished,
            job.ledger.obstacles(key),
            numbers,
            job.ledger.entered,
            key,
            _compat.mark_written,
        )
        self.run = self._repeater.run
        self.totals = self._repeater.totals

    def record(
        self, planner: object, arguments: tuple[Any, ...], timeout: object, plan: Plan[Any], seconds: float
    ) -> None:
        finish, request = plan.finish, plan.request
        if request.is_message or plan.after is not None or not isinstance(finish, Finish) or finish.copies:
            return
        signature = self._repeater.signature_of(planner, arguments, timeout)
        if signature is None or signature[0] in self._records or any(map(Tensor.is_complex, signature[1])):
            return
        key, tensors = signature
        lengths = tuple(tensor.nbytes for tensor in tensors)
        places = {tensor.data_ptr(): index for index, tensor in enumerate(tensors) if lengths[index]}
        pieces = [piece for side in (request.gives, request.takes) for piece in side.values() if piece.nbytes]
        # Of two arguments at one address, it is not known which a piece is.
        if len(places) < sum(map(bool, lengths)) or not all(piece.data_ptr() in places for piece in pieces):
            return
        if len(self._records) >= _MOST_RECORDS:
            self._records.clear()
        outputs = set(map(id, finish.outputs))
        result = None if finish.result is None else [it is finish.result for it in arguments].index(True)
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

    @all_or_nothing(lambda repeats: None)
    def finish(self) -> Any:
        """Wait for a call that is slow or has gone wrong, as for any other. On its thread, to find its source line."""
        begin_exchange()
        job, members, (record, number, result, _tensors, _) = self._job, self._members, self._unfinished[0]
        call = replace(record.call, number=number, source=calling_line())
        wait = Wait(members.name, self._key, call, members.ranks, record.seconds)
        try:
            with Waiting(job, self._tally, members.name, call.op), failing_the_job(job, wait, members.ranks):
                self._unfinished.clear()
                job.ledger.begin(wait)
                await_transfer(job, self._transport.resume(call))
        finally:
            job.ledger.end(wait)
        return result

    def note_interruption(self, error: BaseException) -> None:
        """For any exception around `run` or in `finish`. How far the call had come is not known."""
        self._job.fail_with(error)
