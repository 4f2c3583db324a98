"""Send and receive over Gloo.

A message is a label of fixed size on the user's tag, then the data on a tag of its own. The receiver reads
the label first, because Gloo kills a process that receives too much and keeps quiet about too little.
"""

import functools
import itertools
import struct
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from fabric_pg._c10d.backends import Backend, sender_of
from fabric_pg._c10d.work import wait_natively
from fabric_pg._process.clock import Deadline
from fabric_pg._process.threads import Task
from fabric_pg._transports.check import do_p2p_calls_match
from fabric_pg._transports.protocol import TAG_LIMIT, BrokenConnectionError, Call, DisagreementError, Request, Transfer

# The data's tag, which is never zero, and the sender's call.
_LABEL = struct.Struct("=Q2040s")
_DATA_TAGS = 1 << 29
TREE_TAG = TAG_LIMIT + _DATA_TAGS
# For the labels of NCCL's messages.
FIRST_CHECK_TAG = TREE_TAG + 1
_JOIN_SECONDS = 0.5


class PointToPoint:
    """The `send` and `recv` calls of one group over Gloo."""

    def __init__(self, rank: int, native: Callable[[], Backend], is_lazy: bool) -> None:
        self._rank = rank
        self._native = native
        self._is_lazy = is_lazy
        # By peer: set once the latest message has been posted.
        self._posted: dict[int, threading.Event] = {}
        self._sent = itertools.count()
        self._threads: weakref.WeakSet[Task[Any]] = weakref.WeakSet()

    def start(self, request: Request, call: Call, timeout: timedelta) -> Transfer:
        """Labels are posted on the caller's thread, which keeps the messages of one tag in order."""
        post = functools.partial(self._send if request.kind == "send" else self._receive, request, call, timeout)
        try:
            complete = self._in_turn(post, list(request.sends or request.receives)) if self._is_lazy else post()
        except RuntimeError as error:
            raise BrokenConnectionError(str(error)) from None
        return self.wait_on_thread(complete)

    def wait_on_thread(self, complete: Callable[[], None]) -> Transfer:
        message = P2PTransfer(complete)
        self._threads.add(message.task)
        return message

    def join(self) -> None:
        for thread in list(self._threads):
            thread.poll(_JOIN_SECONDS)

    def _in_turn(self, post: Callable[[], Callable[[], None]], peers: list[int]) -> Callable[[], None]:
        """Posting blocks until a lazy connection is made. So the message's own thread does it, in order by peer."""
        earlier, posted = {self._posted[peer] for peer in peers if peer in self._posted}, threading.Event()
        self._posted.update(dict.fromkeys(peers, posted))

        def post_and_complete() -> None:
            try:
                for event in earlier:
                    event.wait()
                complete = post()
            finally:
                posted.set()
            complete()

        return post_and_complete

    def _send(self, request: Request, call: Call, timeout: timedelta) -> Callable[[], None]:
        ((peer, data),) = request.sends.items()
        data_tag = TAG_LIMIT + next(self._sent) % _DATA_TAGS
        label = _LABEL.pack(data_tag, replace(call, source=call.source[-100:]).encode())
        works = [
            self._native().send([torch.frombuffer(bytearray(label), dtype=torch.uint8)], peer, request.tag),
            self._native().send([data], peer, data_tag),
        ]

        def complete() -> None:
            while works:
                wait_natively(works.pop(0), timeout)

        return complete

    def _receive(self, request: Request, call: Call, timeout: timedelta) -> Callable[[], None]:
        label = bytearray(_LABEL.size)
        buffer = [torch.frombuffer(label, dtype=torch.uint8)]
        senders = list(request.receives)
        if len(senders) == 1:
            work = self._native().recv(buffer, senders[0], request.tag)
        else:
            work = self._native().recv_anysource(buffer, request.tag)

        def complete() -> None:
            if len(senders) > 1:
                # Closing the sockets does not end a wait for any sender, so watch the buffer instead.
                Deadline(timeout.total_seconds()).poll_until(lambda: self._has_arrived(label))
            wait_natively(work, timeout)
            sender = senders[0] if len(senders) == 1 else sender_of(work)
            data_tag, text = _LABEL.unpack(label)
            sent = Call.decode(text.rstrip(b"\0"))
            if not do_p2p_calls_match(sent, call):
                raise DisagreementError({sender: sent, self._rank: call})
            self._receive_data(request.receives[sender], sender, data_tag, timeout)

        return complete

    def _has_arrived(self, label: bytearray) -> bool:
        self._native()
        return any(label[:8])

    def _receive_data(self, target: Tensor, sender: int, tag: int, timeout: timedelta) -> None:
        wait_natively(self._native().recv([target], sender, tag), timeout)


class P2PTransfer:
    """A Gloo message cannot be polled and a timed-out wait closes the group, so a thread does the waiting."""

    def __init__(self, complete: Callable[[], object]) -> None:
        self.task = Task("p2p", lambda: _error_of(complete))

    def poll(self, seconds: float) -> bool:
        if not self.task.poll(seconds):
            return False
        if (error := self.task.result()) is not None:
            raise error
        return True


def _error_of(complete: Callable[[], object]) -> Exception | None:
    """Without its traceback, which holds the native work, and through it Gloo's sockets."""
    try:
        complete()
    except RuntimeError as error:
        return BrokenConnectionError(str(error))
    except (BrokenConnectionError, DisagreementError) as error:
        return error.with_traceback(None)
    return None
