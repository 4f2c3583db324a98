"""The check that all members make the same call, for every transport.

A call is reduced to two numbers, its digest and its balance, which each transport sends ahead of the data.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from fabric_pg._transports.protocol import Call, DisagreementError, Request, Steps, Transfer

MODULUS = 1 << 64
_FEW_TERMS = 32
_SHORT_TERMS = 2048


@functools.lru_cache(maxsize=1024)
def digest(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest(), "little")


def digest_of(call: Call) -> int:
    """The cache would keep a large call's terms alive."""
    return (digest if are_short(call.terms) else digest.__wrapped__)(call.op, call.terms)


def are_short(terms: Sequence[str]) -> bool:
    return len(terms) <= _FEW_TERMS and sum(map(len, terms)) <= _SHORT_TERMS


def balance(call: Call, rank: int) -> int:
    """The giver of a piece adds its digest and the taker subtracts it, so matching calls sum to zero."""
    if not call.sends:
        return 0
    given = sum(digest(rank, member, piece) for member, piece in enumerate(call.sends))
    taken = sum(digest(member, rank, piece) for member, piece in enumerate(call.receives))
    return (given - taken) % MODULUS


def raise_disagreement(call: Call, size: int, all_gather: Callable[[Request], Iterable[Transfer]]) -> Steps:
    """Fetch every member's call, for the error. All members have seen the check fail, so all take these steps."""

    def gather(own: Tensor, targets: list[Tensor]) -> Iterable[Transfer]:
        return all_gather(Request("all_gather", dict.fromkeys(range(size), own), dict(enumerate(targets))))

    text = torch.frombuffer(bytearray(call.encode(size)), dtype=torch.uint8)
    lengths = list(torch.zeros(size, 1, dtype=torch.int64, device="cpu"))
    yield from gather(torch.tensor([len(text)], device="cpu"), lengths)
    texts = [text.new_empty(int(length)) for length in lengths]
    yield from gather(text, texts)
    raise DisagreementError({member: Call.decode(data.numpy().tobytes()) for member, data in enumerate(texts)})
