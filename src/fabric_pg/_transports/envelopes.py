"""The check: before data moves, every member sends every other an envelope that describes its call.

Envelopes have one size whatever the call, because Gloo kills the process that receives more than it expects.
Small data rides inside, and then the call needs no second exchange.
"""

import hashlib
import struct

import numpy as np
import torch
from torch import Tensor

from fabric_pg._transports.pieces import as_bytes, deliver
from fabric_pg._transports.protocol import Call, Request

# The call's digest, the balance of its pieces, whether the data is inside. Padded to align any dtype.
_HEADER = struct.Struct("=QQQ8x")
_CAPACITY = 4096
# In large groups the envelopes shrink, so that one rank's check stays near this many bytes.
_TOTAL_CAPACITY = 65536
_MODULUS = 1 << 64


class Envelopes:
    """The two buffers of one group's check, each with a row for every member."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._capacity = min(_CAPACITY, _TOTAL_CAPACITY // size // 16 * 16 or 16)
        # NumPy reads and writes a few bytes several times faster than torch.
        self._outgoing = np.zeros((size, _HEADER.size + self._capacity), np.uint8)
        self._incoming = np.zeros_like(self._outgoing)
        self._headers = self._incoming[:, : _HEADER.size].view(np.uint64)
        self.outbox = torch.from_numpy(self._outgoing)
        self.inbox = torch.from_numpy(self._incoming)

    def fill(self, call: Call, request: Request) -> None:
        fits = all(piece.nbytes <= self._capacity for piece in request.gives.values())
        header = _HEADER.pack(_digest(call.number, call.op, call.terms), self._balance(call), fits)
        self._outgoing[:, : _HEADER.size] = np.frombuffer(header, np.uint8)
        if fits:
            for member, piece in request.gives.items():
                self._outgoing[member, _HEADER.size : _HEADER.size + piece.nbytes] = as_bytes(piece).numpy()

    def agree(self) -> bool:
        """Whether the calls match. All members come to the same answer."""
        digests, balances = self._headers[:, :2].T.tolist()
        return len(set(digests)) == 1 and sum(balances) % _MODULUS == 0

    def unpack(self, request: Request) -> bool:
        """Deliver the data if everybody's was inside, and tell whether it was."""
        if not all(self._headers[:, 2].tolist()):
            return False
        pieces = {member: self._piece(member, target.nbytes) for member, target in request.takes.items()}
        deliver(request, pieces)
        return True

    def _piece(self, member: int, length: int) -> Tensor:
        return torch.from_numpy(self._incoming[member, _HEADER.size : _HEADER.size + length])

    def _balance(self, call: Call) -> int:
        """The giver of a piece adds its digest and the taker subtracts it, so matching calls sum to zero."""
        given = sum(_digest(self._rank, member, piece) for member, piece in enumerate(call.gives))
        taken = sum(_digest(member, self._rank, piece) for member, piece in enumerate(call.takes))
        return (given - taken) % _MODULUS


def _digest(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest(), "little")
