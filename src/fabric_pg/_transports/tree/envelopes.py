"""The check: each member describes its call in an envelope. They are merged on the way up, and all get the result.

Small data rides inside, and then the call needs no second exchange.
"""

import ctypes
import enum
import itertools
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from fabric_pg._transports.check import MODULUS, balance, digest, digest_of
from fabric_pg._transports.pieces import FOLDS, deliver
from fabric_pg._transports.protocol import Call, Request

# The call's digest, the balance of its pieces, and the verdict so far. Reduced data or entries follow.
_HEADER = struct.Struct("=QQQ8x")
# Ahead of one member's data: that member, whether a table says where each taker's piece begins, and the length.
_ENTRY = struct.Struct("=IIQ")
# Of the widest dtype. Headers and pieces are multiples of it.
_ALIGNMENT = 16
# For data that does not grow on the way up.
_CAPACITY = 128 << 10
# Where every member gives some, the shares shrink in large groups.
_SHARED_CAPACITY, _LARGEST_SHARE = 64 << 10, 16 << 10
_REDUCED = ("all_reduce", "reduce")
_ONE_LENGTH = (*_REDUCED, "broadcast")

Envelope = bytearray | memoryview


class Verdict(enum.IntEnum):
    """What all members learn. Of two, the higher holds."""

    DELIVERED = enum.auto()
    # The data has yet to move.
    AGREED = enum.auto()
    DISAGREED = enum.auto()


class Envelopes:
    """The messages of the check, for one member."""

    def __init__(self, rank: int, size: int, is_checked: bool) -> None:
        self._rank = rank
        self._size = size
        self._is_checked = is_checked
        self._share = min(_LARGEST_SHARE, _padded(_SHARED_CAPACITY // size))

    def seal(self, call: Call, request: Request) -> Envelope:
        if self._is_checked:
            own, shares = digest_of(call), balance(call, self._rank)
        else:
            own, shares = digest(request.kind, request.root, request.kind in _ONE_LENGTH and request.nbytes), 0
        data = self._pack(request)
        verdict = Verdict.AGREED if data is None else Verdict.DELIVERED
        return bytearray().join((_HEADER.pack(own ^ (call.number or 0), shares, verdict), data or b""))

    def merge(self, request: Request, envelopes: Sequence[Envelope]) -> Envelope:
        """It may overwrite the first."""
        digests, balances, verdicts = zip(*map(_HEADER.unpack_from, envelopes), strict=True)
        is_reduced = request.kind in _REDUCED
        verdict = max(verdicts) if digests.count(digests[0]) == len(digests) else Verdict.DISAGREED
        header = _HEADER.pack(digests[0], sum(balances) % MODULUS, verdict)
        if verdict != Verdict.DELIVERED:
            return bytearray(header)
        if not is_reduced:
            return bytearray().join((header, *(envelope[_HEADER.size :] for envelope in envelopes)))
        envelopes[0][: _HEADER.size] = header
        if (model := next(iter(request.sends.values()))).numel():
            total, *others = [torch.frombuffer(one, dtype=model.dtype, offset=_HEADER.size) for one in envelopes]
            for piece in others:
                FOLDS[request.reduction or "sum"](total, piece)
        return envelopes[0]

    def for_children(self, request: Request, answer: Envelope) -> Envelope:
        return answer[: _HEADER.size] if _stays_on_top(request) else answer

    def open(self, request: Request, answer: Envelope) -> int:
        """Deliver the data if it is inside, and return the verdict."""
        _, total_balance, verdict = _HEADER.unpack_from(answer)
        if total_balance:
            return Verdict.DISAGREED
        if verdict == Verdict.DELIVERED and request.receives:
            if request.kind not in _REDUCED:
                self._deliver(request, answer)
            elif length := (total := request.receives[0]).nbytes:
                ctypes.memmove(total.data_ptr(), (ctypes.c_char * length).from_buffer(answer, _HEADER.size), length)
        return int(verdict)

    def _deliver(self, request: Request, answer: Envelope) -> None:
        pieces, start = {}, _HEADER.size
        while start < len(answer):
            member, has_table, length = _ENTRY.unpack_from(answer, start)
            begin = start + _ENTRY.size
            start = begin + _padded(length)
            if has_table:
                offset, length = struct.unpack_from("=II", answer, begin + 8 * self._rank)
                begin += offset
            if (target := request.receives.get(member)) is None:
                continue
            if length != target.nbytes:
                raise ValueError(
                    f"Member {member} gives {length} bytes where member {self._rank} takes {target.nbytes}. "
                    "Without `check=False`, the error would show their calls."
                )
            if length:
                pieces[member] = torch.frombuffer(answer, dtype=target.dtype, count=target.numel(), offset=begin)
        deliver(request, pieces)

    def _pack(self, request: Request) -> bytes | None:
        """None if it is too large."""
        if not request.sends:
            return b""
        first = next(iter(request.sends.values()))
        if request.kind in _REDUCED:
            return _raw(first) if first.nbytes <= _CAPACITY else None
        capacity = _LARGEST_SHARE if _stays_on_top(request) else self._share
        capacity = _CAPACITY if request.kind in ("broadcast", "scatter") else capacity
        pieces = request.sends.values()
        if all(piece is first for piece in pieces):
            return _ENTRY.pack(self._rank, False, first.nbytes) + _aligned(first) if first.nbytes <= capacity else None
        lengths, table_length = [piece.nbytes for piece in pieces], _padded(8 * self._size)
        *offsets, end = itertools.accumulate(map(_padded, lengths), initial=table_length)
        if end > capacity:
            return None
        table = struct.pack(f"={2 * self._size}I", *itertools.chain(*zip(offsets, lengths, strict=True)))
        return b"".join([_ENTRY.pack(self._rank, True, end), table.ljust(table_length), *map(_aligned, pieces)])


def _stays_on_top(request: Request) -> bool:
    """Whether only the first member, which is the top of the tree, takes any data."""
    return request.root == 0 and request.kind in ("gather", "reduce")


def _padded(length: int) -> int:
    return -(-length // _ALIGNMENT) * _ALIGNMENT


def _raw(piece: Tensor) -> bytes:
    return ctypes.string_at(piece.data_ptr(), piece.nbytes)


def _aligned(piece: Tensor) -> bytes:
    return _raw(piece).ljust(_padded(piece.nbytes))
