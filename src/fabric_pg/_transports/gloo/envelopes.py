"""The check: before data moves, each member sends the first an envelope that describes its call, and gets an answer.

Small data rides inside, and then the call needs no second exchange.
"""

import ctypes
import enum
import itertools
import struct

import torch
from torch import Tensor

from fabric_pg._transports.check import MODULUS, balance, digest_of
from fabric_pg._transports.pieces import deliver
from fabric_pg._transports.protocol import Call, Request

# The call's digest, the balance of its pieces, the length of the data, and how it is packed.
_HEADER = struct.Struct("=QQQQ")
_TOO_LARGE, _ONE_FOR_ALL, _ONE_EACH = range(3)
# Of the widest dtype. Headers and pieces are multiples of it.
_ALIGNMENT = 16
# In large groups the envelopes shrink, so that all of them together stay near this many bytes.
_TOTAL_CAPACITY = 65536
_CAPACITY = 16384
_VERDICT = struct.Struct("=Q8x")


class Verdict(enum.IntEnum):
    """The answer that every member gets to its envelope."""

    DISAGREED = enum.auto()
    # The data has yet to move.
    AGREED = enum.auto()
    DELIVERED = enum.auto()


class Envelopes:
    """The messages of the check, in which small data rides along."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size
        self.capacity = min(_CAPACITY, _padded(_TOTAL_CAPACITY // size))
        # Of an envelope, with room for a share of the answer's verdict.
        self.longest = _VERDICT.size + _HEADER.size + self.capacity

    def seal(self, call: Call, request: Request) -> bytes:
        packing, data = self._pack(request)
        own = digest_of(call) ^ (call.number or 0)
        return _HEADER.pack(own, balance(call, self._rank), len(data), packing) + data

    def answer(self, request: Request, envelopes: memoryview) -> list[bytes | memoryview]:
        """On one member, from the envelopes of all: the verdict, and the data that all need."""
        headers, starts = self._open(envelopes)
        digests, balances, _, packings = zip(*headers, strict=True)
        if len(set(digests)) > 1 or sum(balances) % MODULUS:
            return [_VERDICT.pack(Verdict.DISAGREED)]
        if _TOO_LARGE in packings:
            return [_VERDICT.pack(Verdict.AGREED)]
        if request.kind != "all_reduce":
            return [_VERDICT.pack(Verdict.DELIVERED), envelopes]
        self._deliver(request, envelopes, headers, starts)
        return [_VERDICT.pack(Verdict.DELIVERED), _raw(request.receives[0])]

    def accept(self, request: Request, answer: memoryview) -> int:
        """Deliver the data if it is inside, and return the verdict."""
        (verdict,), data = _VERDICT.unpack_from(answer), answer[_VERDICT.size :]
        if verdict == Verdict.DELIVERED and request.kind == "all_reduce":
            total = request.receives[0]
            ctypes.memmove(total.data_ptr(), bytes(data), min(total.nbytes, len(data)))
        elif verdict == Verdict.DELIVERED and request.receives:
            self._deliver(request, data, *self._open(data))
        return int(verdict)

    def _open(self, envelopes: memoryview) -> tuple[list[tuple[int, ...]], list[int]]:
        """Each member's header, and where its data starts."""
        start, headers, starts = 0, [], []
        for _ in range(self._size):
            headers.append(header := _HEADER.unpack_from(envelopes, start))
            starts.append(start + _HEADER.size)
            start += _HEADER.size + header[2]
        return headers, starts

    def _deliver(
        self, request: Request, envelopes: memoryview, headers: list[tuple[int, ...]], starts: list[int]
    ) -> None:
        def piece(member: int, target: Tensor) -> Tensor:
            start = starts[member]
            if headers[member][3] == _ONE_EACH:
                start += struct.unpack_from("=Q", envelopes, start + 8 * self._rank)[0]
            return torch.frombuffer(envelopes, dtype=target.dtype, count=target.numel(), offset=start)

        deliver(
            request, {member: piece(member, target) for member, target in request.receives.items() if target.numel()}
        )

    def _pack(self, request: Request) -> tuple[int, bytes]:
        pieces = list(request.sends.values())
        if not pieces:
            return _ONE_FOR_ALL, b""
        if all(piece is pieces[0] for piece in pieces):
            return (_ONE_FOR_ALL, _raw(pieces[0])) if pieces[0].nbytes <= self.capacity else (_TOO_LARGE, b"")
        # A table says where each member's piece begins.
        table = _padded(8 * self._size)
        *offsets, end = itertools.accumulate((_padded(piece.nbytes) for piece in pieces), initial=table)
        if end > self.capacity:
            return _TOO_LARGE, b""
        return _ONE_EACH, b"".join([struct.pack(f"={self._size}Q", *offsets).ljust(table), *map(_raw, pieces)])


def _padded(length: int) -> int:
    return -(-length // _ALIGNMENT) * _ALIGNMENT


def _raw(piece: Tensor) -> bytes:
    length = piece.nbytes
    return ctypes.string_at(piece.data_ptr(), length).ljust(_padded(length))
