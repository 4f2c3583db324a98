"""Collectives on CPU tensors, over a Gloo backend that DDP and raw torch calls never see."""

from collections.abc import Generator
from datetime import timedelta

import torch
from torch import Tensor

from fabric_pg._compat import Backend, NativeWork, options
from fabric_pg._transports import c10d
from fabric_pg._transports.c10d import NativeTransfer
from fabric_pg._transports.envelopes import Envelopes
from fabric_pg._transports.gloo_messages import Messages
from fabric_pg._transports.pieces import as_bytes, deliver
from fabric_pg._transports.protocol import (
    BrokenConnectionError,
    Call,
    DisagreementError,
    Phases,
    Request,
    Sequenced,
    Transfer,
)


class GlooTransport:
    def __init__(self, backend: Backend) -> None:
        # No local variable or closure may hold the backend: a kept traceback would keep its threads alive.
        self._backend: Backend | None = backend
        self._rank: int = backend.rank()
        self._size: int = backend.size()
        self._envelopes = Envelopes(self._rank, self._size)
        self._messages = Messages(self._rank, self._native)
        self._aborted = False
        self._latest: NativeTransfer | None = None

    def start(self, request: Request, check: Call | None, seconds: float) -> Transfer:
        timeout = c10d.native_timeout(seconds)
        if request.is_message:
            return self._messages.start(request, check, timeout)
        return Sequenced(self._collective(request, check, timeout))

    def abort(self) -> None:
        self._aborted = True
        if self._backend is not None:
            c10d.close_sockets(self._backend)

    def close(self) -> None:
        if self._latest is not None:
            self._latest.abandon()
        self._backend = None
        self._messages.join()

    def _track(self, work: NativeWork) -> Transfer:
        self._latest = NativeTransfer(work)
        return self._latest

    def _native(self) -> Backend:
        if self._backend is None or self._aborted:
            raise BrokenConnectionError("this rank has closed the group")
        return self._backend

    def _collective(self, request: Request, check: Call | None, timeout: timedelta) -> Phases:
        if check is not None:
            envelopes = self._envelopes
            envelopes.fill(check, request)
            yield self._all_to_all(envelopes.inbox, envelopes.outbox, [], [], timeout)
            if not envelopes.agree():
                raise DisagreementError((yield from self._compare(check, timeout)))
            if envelopes.unpack(request):
                return
        if _has_algorithm(request):
            yield self._track(self._start_algorithm(request, timeout))
        else:
            yield from self._send_each_piece(request, timeout)

    def _start_algorithm(self, request: Request, timeout: timedelta) -> NativeWork:
        if request.kind == "barrier":
            return self._native().barrier(options("Barrier", timeout=timeout))
        buffer = next(iter((request.gives or request.takes).values()))
        if request.kind == "broadcast":
            settings = options("Broadcast", rootRank=request.root, timeout=timeout)
            return self._native().broadcast([buffer], settings)
        if request.kind == "all_gather":
            settings = options("Allgather", timeout=timeout)
            return self._native().allgather([list(request.takes.values())], [buffer], settings)
        assert request.reduction is not None
        op = c10d.REDUCE_OPS[request.reduction]
        if request.kind == "all_reduce":
            return self._native().allreduce([buffer], options("Allreduce", reduceOp=op, timeout=timeout))
        # Gloo leaves partial results in the buffers of the other members.
        buffer = buffer if self._rank == request.root else buffer.clone()
        settings = options("Reduce", reduceOp=op, rootRank=request.root, timeout=timeout)
        return self._native().reduce([buffer], settings)

    def _send_each_piece(self, request: Request, timeout: timedelta) -> Phases:
        given, taken = (
            [side[member].nbytes if member in side else 0 for member in range(self._size)]
            for side in (request.gives, request.takes)
        )
        pieces = [as_bytes(piece) for piece in request.gives.values()] or [_empty(0)]
        outgoing = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        incoming = _empty(sum(taken))
        yield self._all_to_all(incoming, outgoing, taken, given, timeout)
        deliver(request, dict(enumerate(incoming.split(taken))))

    def _all_to_all(
        self, incoming: Tensor, outgoing: Tensor, taken: list[int], given: list[int], timeout: timedelta
    ) -> Transfer:
        settings = options("AllToAll", timeout=timeout)
        return self._track(self._native().alltoall_base(incoming, outgoing, taken, given, settings))

    def _compare(self, call: Call, timeout: timedelta) -> Generator[Transfer, None, dict[int, Call]]:
        """Fetch every member's call. All members have seen the check fail, so all are here."""
        text = torch.frombuffer(bytearray(call.encode()), dtype=torch.uint8)
        given = [len(text)] * self._size
        lengths = torch.tensor(given, device="cpu")
        yield self._all_to_all(lengths, lengths.clone(), [], [], timeout)
        taken = lengths.tolist()
        texts = _empty(sum(taken))
        yield self._all_to_all(texts, text.repeat(self._size), taken, given, timeout)
        return {member: Call.decode(part.numpy().tobytes()) for member, part in enumerate(texts.split(taken))}


def _has_algorithm(request: Request) -> bool:
    """Whether Gloo can do better than send each piece. Its own `reduce_scatter` is a whole `all_reduce`."""
    if request.kind in ("all_reduce", "reduce"):
        return not next(iter(request.gives.values())).is_complex()
    if request.kind == "all_gather":
        return len({piece.numel() for piece in request.takes.values()}) == 1
    return request.kind in ("barrier", "broadcast")


def _empty(length: int) -> Tensor:
    return torch.empty(length, dtype=torch.uint8, device="cpu")
