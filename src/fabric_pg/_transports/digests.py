"""A call in two numbers, which is all that the check has to send."""

import functools
import hashlib

from fabric_pg._transports.protocol import Call

MODULUS = 1 << 64


@functools.lru_cache(maxsize=1024)
def digest(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest(), "little")


def balance(call: Call, rank: int) -> int:
    """The giver of a piece adds its digest and the taker subtracts it, so matching calls sum to zero."""
    if not call.gives:
        return 0
    given = sum(digest(rank, member, piece) for member, piece in enumerate(call.gives))
    taken = sum(digest(member, rank, piece) for member, piece in enumerate(call.takes))
    return (given - taken) % MODULUS
