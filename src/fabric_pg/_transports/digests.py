"""A call in two numbers, which is all that the check has to send."""

import functools
import hashlib

from fabric_pg._transports.protocol import Call

MODULUS = 1 << 64
_FEW_TERMS = 32
_SHORT_TERMS = 2048


@functools.lru_cache(maxsize=1024)
def digest(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest(), "little")


def digest_of(call: Call) -> int:
    """The cache would keep a large call's terms alive."""
    is_small = len(call.terms) <= _FEW_TERMS and sum(map(len, call.terms)) <= _SHORT_TERMS
    return (digest if is_small else digest.__wrapped__)(call.op, call.terms)


def balance(call: Call, rank: int) -> int:
    """The giver of a piece adds its digest and the taker subtracts it, so matching calls sum to zero."""
    if not call.gives:
        return 0
    given = sum(digest(rank, member, piece) for member, piece in enumerate(call.gives))
    taken = sum(digest(member, rank, piece) for member, piece in enumerate(call.takes))
    return (given - taken) % MODULUS
