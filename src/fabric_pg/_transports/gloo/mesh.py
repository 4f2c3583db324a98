"""Large data, on a Gloo backend of all members that DDP and raw torch calls never see."""

from collections.abc import Callable
from datetime import timedelta

import torch
from torch import Tensor

from fabric_pg._c10d.abort import close_sockets
from fabric_pg._c10d.backends import REDUCE_OPS, Backend, NativeWork, options
from fabric_pg._process.threads import Task
from fabric_pg._transports.gloo.work import NativeTransfer, native_timeout
from fabric_pg._transports.pieces import FOLDS, as_bytes, deliver
from fabric_pg._transports.protocol import BrokenConnectionError, Request, Steps, Transfer, connection_from

# Up to here Gloo's ring spends its time on its many steps. Beyond, it wins by needing no copy of the data.
_TWO_STEP_BYTES = 4 << 20
_TWO_STEP_MEMBERS = 16
# From here, for each member, a gather is better done without the copy of all pieces that Gloo's own makes.
LARGE_PIECE_BYTES = 1 << 20


class Mesh:
    """Connects at its first call, when the check has shown that all members are there. Many groups never make one."""

    def __init__(self, connect: Callable[[float], Backend], rank: int, size: int, is_lazy: bool) -> None:
        """`connect` gets a timeout, and blocks until all members have called it."""
        self._connect = connect
        self._is_lazy = is_lazy
        # No local variable or closure may hold the backend: a kept traceback would keep its threads alive.
        self._backend: Backend | None = None
        self._rank = rank
        self._size = size
        self._scratch = _empty(0)
        self._is_closed = False
        self._under_way: list[NativeTransfer] = []

    def move(self, request: Request, seconds: float) -> Steps:
        if self._backend is None and not self._is_closed:
            yield (connecting := Task("connect", lambda: self._keep(self._connect(seconds))))
            connection_from(connecting)
        timeout = native_timeout(seconds)
        if request.kind == "all_reduce" and request.nbytes <= _TWO_STEP_BYTES and self._size <= _TWO_STEP_MEMBERS:
            yield from self._reduce_in_two_steps(request, timeout)
        elif request.kind == "all_gather" and request.nbytes > LARGE_PIECE_BYTES * self._size:
            yield from self._broadcast_each_piece(request, timeout)
        elif _has_algorithm(request):
            yield self._track(self._start_algorithm(request, timeout))
        else:
            yield from self._send_each_piece(request, timeout)

    def abort(self) -> None:
        self._is_closed = True
        # A lazy backend is closed by its abort handle.
        if self._backend is not None and not self._is_lazy:
            close_sockets(self._backend)

    def close(self) -> None:
        self._is_closed = True
        for transfer in self._under_way:
            transfer.abandon()
        self._backend = None
        self._scratch = _empty(0)

    def _keep(self, backend: Backend) -> None:
        if not self._is_closed:
            self._backend = backend

    def _track(self, work: NativeWork) -> Transfer:
        self._under_way = [NativeTransfer(work)]
        return self._under_way[0]

    def _native(self) -> Backend:
        if self._backend is None or self._is_closed:
            raise BrokenConnectionError("this rank has closed the group")
        return self._backend

    def _start_algorithm(self, request: Request, timeout: timedelta) -> NativeWork:
        buffer = next(iter((request.sends or request.receives).values()))
        if request.kind == "broadcast":
            settings = options("Broadcast", rootRank=request.root, timeout=timeout)
            return self._native().broadcast([buffer], settings)
        if request.kind == "all_gather":
            settings = options("Allgather", timeout=timeout)
            return self._native().allgather([list(request.receives.values())], [buffer], settings)
        assert request.reduction is not None
        op = REDUCE_OPS[request.reduction]
        if request.kind == "all_reduce":
            return self._native().allreduce([buffer], options("Allreduce", reduceOp=op, timeout=timeout))
        # Gloo leaves partial results in the buffers of the other members.
        buffer = buffer if self._rank == request.root else buffer.clone()
        settings = options("Reduce", reduceOp=op, rootRank=request.root, timeout=timeout)
        return self._native().reduce([buffer], settings)

    def _reduce_in_two_steps(self, request: Request, timeout: timedelta) -> Steps:
        """Each member reduces one share of the tensor, and sends the result to all."""
        total, size = request.receives[0], self._size
        if size == 2:
            yield from self._swap_and_fold(request, timeout)
            return
        shares = [(total.numel() + member) // size * total.element_size() for member in range(size)]
        own = [shares[self._rank]] * size
        pieces = self._borrow_scratch(sum(own))
        yield self._all_to_all(pieces, as_bytes(total), own, shares, timeout)
        if own[0]:
            first, *others = pieces.view(total.dtype).view(size, -1)
            for piece in others:
                FOLDS[request.reduction or "sum"](first, piece)
            for piece in others:
                piece.copy_(first)
        yield self._all_to_all(as_bytes(total), pieces, shares, own, timeout)

    def _swap_and_fold(self, request: Request, timeout: timedelta) -> Steps:
        """Two members move no more bytes if they do it in one step."""
        total = request.receives[0]
        theirs, lengths = self._borrow_scratch(total.nbytes), [total.nbytes * (peer != self._rank) for peer in range(2)]
        yield self._all_to_all(theirs, as_bytes(total), lengths, lengths, timeout)
        if total.numel():
            FOLDS[request.reduction or "sum"](total, theirs.view(total.dtype))

    def _borrow_scratch(self, length: int) -> Tensor:
        """Fresh memory of this size costs a page fault for every 4 KB."""
        if self._scratch.numel() < length:
            self._scratch = _empty(length)
        return self._scratch[:length]

    def _broadcast_each_piece(self, request: Request, timeout: timedelta) -> Steps:
        own, target = request.sends[self._rank], request.receives[self._rank]
        if own.data_ptr() != target.data_ptr():
            target.copy_(own)
        self._under_way = [
            NativeTransfer(self._native().broadcast([piece], options("Broadcast", rootRank=member, timeout=timeout)))
            for member, piece in request.receives.items()
            if piece.numel()
        ]
        yield from self._under_way

    def _send_each_piece(self, request: Request, timeout: timedelta) -> Steps:
        given, taken = (
            [side[member].nbytes if member in side else 0 for member in range(self._size)]
            for side in (request.sends, request.receives)
        )
        pieces = [as_bytes(piece) for piece in request.sends.values()] or [_empty(0)]
        outgoing = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        incoming = _empty(sum(taken))
        yield self._all_to_all(incoming, outgoing, taken, given, timeout)
        deliver(request, dict(enumerate(incoming.split(taken))))

    def _all_to_all(
        self, incoming: Tensor, outgoing: Tensor, taken: list[int], given: list[int], timeout: timedelta
    ) -> Transfer:
        settings = options("AllToAll", timeout=timeout)
        return self._track(self._native().alltoall_base(incoming, outgoing, taken, given, settings))


def _has_algorithm(request: Request) -> bool:
    """Whether Gloo can do better than send each piece. Its own `reduce_scatter` is a whole `all_reduce`."""
    if request.kind in ("all_reduce", "reduce"):
        return not next(iter(request.sends.values())).is_complex()
    if request.kind == "all_gather":
        return len({piece.numel() for piece in request.receives.values()}) == 1
    return request.kind == "broadcast"


def _empty(length: int) -> Tensor:
    return torch.empty(length, dtype=torch.uint8, device="cpu")
