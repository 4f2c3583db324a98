"""Exchanging byte strings whose lengths the receivers do not know."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fabric_pg._comm.members import Members
from fabric_pg._comm.plan import Plan
from fabric_pg._ops.pickling import Bytes
from fabric_pg._transports.protocol import Call, Kind, Request

T = TypeVar("T")

_LENGTH = struct.Struct("=Q")
_LARGEST_HEAD = 2048
_ALL_HEADS = 65536


def exchange(
    members: Members,
    call: Call,
    kind: Kind,
    sends: Mapping[int, Bytes],
    senders: Sequence[int],
    finish: Callable[[list[Bytes]], T],
    root: int = 0,
) -> Plan[T]:
    """First the lengths, then the strings. `finish` gets that of each sender.

    Where every member learns every length, short strings go with them, and there is no second exchange.
    """
    all_know = kind in ("all_gather", "broadcast")
    size = max(min(_LARGEST_HEAD, _ALL_HEADS // members.size) // 16 * 16, 64) if all_know else _LENGTH.size
    room = size - _LENGTH.size
    heads = {sender: bytearray(size) for sender in senders}

    def after_heads() -> T | Plan[T]:
        lengths = {sender: _LENGTH.unpack_from(head)[0] for sender, head in heads.items()}
        if all_know and max([*lengths.values(), *map(len, sends.values())]) <= room:
            return finish([heads[sender][_LENGTH.size :][:length] for sender, length in lengths.items()])
        receives = {sender: torch.empty(length, dtype=torch.uint8, device="cpu") for sender, length in lengths.items()}
        request = Request(kind, _as_tensors(sends, lambda data: data), receives, root=root)
        return Plan(call, request, lambda: finish([piece.numpy().data for piece in receives.values()]))

    given = _as_tensors(sends, lambda data: bytearray(_LENGTH.pack(len(data)) + data[:room]).ljust(size, b"\0"))
    return Plan(call, Request(kind, given, _as_tensors(heads, lambda head: head), root=root), after_heads)


def from_all(members: Members, call: Call, data: Bytes) -> Plan[list[Bytes]]:
    everyone = range(members.size)
    return exchange(members, call, "all_gather", dict.fromkeys(everyone, data), everyone, lambda strings: strings)


def _as_tensors(strings: Mapping[int, Bytes], convert: Callable[[Bytes], Bytes]) -> dict[int, Tensor]:
    """One string for several members stays one tensor, by which a transport knows to send it once."""
    distinct = {id(data): data for data in strings.values()}
    tensors = {key: torch.frombuffer(convert(data), dtype=torch.uint8) for key, data in distinct.items()}
    return {member: tensors[id(data)] for member, data in strings.items()}
