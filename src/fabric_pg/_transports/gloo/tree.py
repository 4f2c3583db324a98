"""A short byte string from every member to the first, and one answer back, on a tree of Gloo messages.

Gloo's own collectives need the lengths beforehand, and kill a process that receives more than it expects. A message
may be shorter than its buffer. And messages need no worker thread, which makes this several times cheaper.
"""

import functools
import itertools
import struct
import time
from collections.abc import Callable, Generator
from datetime import timedelta

import torch

from fabric_pg._c10d.backends import Backend, NativeWork
from fabric_pg._c10d.work import wait_natively
from fabric_pg._transports.gloo.p2p import TREE_TAG, PointToPoint
from fabric_pg._transports.protocol import BrokenConnectionError, Transfer

_BRANCHES = 8
# A message is the length of its body, the body, and a seal that differs from call to call.
_LENGTH = struct.Struct("=Q8x")
_SEAL = struct.Struct("=Q")
_FIRST_SEAL = 0x5EA1_ED00_0000_0000
_WATCH_SECONDS = 0.01
# Looking more often takes the processor from the ranks that are being waited for.
_NAPS = (1e-5, 1e-5, 1e-5, 1e-4, 2e-4)

Parts = list[bytes | memoryview]


class Tree:
    """Each member's subtree is a run of ranks that begins with its own, so the strings stay in order."""

    def __init__(self, rank: int, size: int, longest: int, native: Callable[[], Backend], p2p: PointToPoint) -> None:
        self._size = size
        self._native = native
        self._p2p = p2p
        parent, subtrees = _place_in_tree(rank, size)
        self._from_parent = [] if parent is None else [_Inbox(parent, size * longest)]
        self._from_children = [_Inbox(ranks.start, len(ranks) * longest) for ranks in subtrees]
        self._seals = itertools.count(_FIRST_SEAL)
        # Gloo needs a send's work until the data is out, which the peer's next message proves.
        self._sends: list[NativeWork] = []
        self._earlier_sends: list[NativeWork] = []
        self._receipts: list[NativeWork] = []

    def request(
        self, own: bytes, answer: Callable[[memoryview], Parts], timeout: timedelta
    ) -> Generator[Transfer, None, memoryview]:
        """Returns what the first member answers to the strings of all. It is valid until the next call."""
        seal = _SEAL.pack(next(self._seals))
        if self._size == 2:
            return (yield from self._swap(own, answer, seal, timeout))
        if children := self._from_children:
            self._expect(children)
            yield _Arrival(children, seal, self._receipts, timeout, self._p2p)
        message = _frame([own, *[inbox.body() for inbox in children]], seal)
        if parent := self._from_parent:
            # Expecting the answer first lets the parent send it without asking.
            self._expect(parent)
            self._send(message, parent)
            yield _Arrival(parent, seal, self._receipts, timeout, self._p2p)
            if not children:
                return parent[0].body()
            message = _frame([parent[0].body()], seal)
        else:
            message = _frame(answer(_body(message)), seal)
        self._send(message, children)
        return _body(message)

    def close(self) -> None:
        """Let go of the works, which hold Gloo's sockets."""
        self._sends.clear()
        self._earlier_sends.clear()
        self._receipts.clear()

    def _swap(
        self, own: bytes, answer: Callable[[memoryview], Parts], seal: bytes, timeout: timedelta
    ) -> Generator[Transfer, None, memoryview]:
        """Two members save the way back if each works out the answer."""
        peer = self._from_parent or self._from_children
        self._expect(peer)
        # Only the peer's next message proves that this one is out.
        self._earlier_sends = self._sends
        self._send(_frame([own], seal), peer)
        yield _Arrival(peer, seal, self._receipts, timeout, self._p2p)
        both: Parts = [peer[0].body(), own] if self._from_parent else [own, peer[0].body()]
        return memoryview(bytearray().join(answer(memoryview(bytearray().join(both)))))

    def _expect(self, inboxes: list["_Inbox"]) -> None:
        try:
            self._receipts += [self._native().recv(inbox.tensors, inbox.peer, TREE_TAG) for inbox in inboxes]
        except RuntimeError as error:
            raise BrokenConnectionError(str(error)) from None

    def _send(self, message: bytearray, inboxes: list["_Inbox"]) -> None:
        tensors = [torch.frombuffer(message, dtype=torch.uint8)]
        try:
            self._sends = [self._native().send(tensors, inbox.peer, TREE_TAG) for inbox in inboxes]
        except RuntimeError as error:
            raise BrokenConnectionError(str(error)) from None


class _Inbox:
    """The buffer for one peer's next message."""

    def __init__(self, peer: int, longest: int) -> None:
        self.peer = peer
        self._memory = memoryview(bytearray(_LENGTH.size + longest + _SEAL.size))
        self.tensors = [torch.frombuffer(self._memory, dtype=torch.uint8)]

    def has(self, seal: bytes) -> bool:
        end = _LENGTH.size + _LENGTH.unpack_from(self._memory)[0]
        return self._memory[end : end + _SEAL.size] == seal

    def body(self) -> memoryview:
        return self._memory[_LENGTH.size : _LENGTH.size + _LENGTH.unpack_from(self._memory)[0]]


class _Arrival:
    """A message cannot be polled, but its buffer can be watched. After a while a thread takes over the waiting."""

    def __init__(
        self, inboxes: list[_Inbox], seal: bytes, receipts: list[NativeWork], timeout: timedelta, p2p: PointToPoint
    ) -> None:
        self._inboxes = inboxes
        self._seal = seal
        self._complete = functools.partial(_complete, receipts, timeout)
        self._p2p = p2p
        self._thread: Transfer | None = None

    def poll(self, seconds: float) -> bool:
        if self._thread is None:
            if self._watch():
                self._complete()
                return True
            self._thread = self._p2p.wait_on_thread(self._complete)
        return self._thread.poll(seconds)

    def _watch(self) -> bool:
        end, naps = time.monotonic() + _WATCH_SECONDS, iter(_NAPS)
        for inbox in self._inboxes:
            while not inbox.has(self._seal):
                if time.monotonic() > end:
                    return False
                time.sleep(next(naps, _NAPS[-1]))
        return True


def _complete(receipts: list[NativeWork], timeout: timedelta) -> None:
    try:
        while receipts:
            wait_natively(receipts.pop(), timeout)
    except RuntimeError as error:
        raise BrokenConnectionError(str(error)) from None


def _body(message: bytearray) -> memoryview:
    return memoryview(message)[_LENGTH.size : -_SEAL.size]


def _frame(parts: Parts, seal: bytes) -> bytearray:
    return bytearray().join([_LENGTH.pack(sum(map(len, parts))), *parts, seal])


def _place_in_tree(rank: int, size: int) -> tuple[int | None, list[range]]:
    """The parent of `rank`, and the subtree of each of its children."""
    parent, ranks = None, range(size)
    while True:
        below = ranks[1:]
        width = -(-len(below) // _BRANCHES) or 1
        subtrees = [below[start : start + width] for start in range(0, len(below), width)]
        if ranks.start == rank:
            return parent, subtrees
        parent, ranks = ranks.start, next(subtree for subtree in subtrees if rank in subtree)
