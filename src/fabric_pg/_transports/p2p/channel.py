"""The messages of one group: pairing each `send` with its `recv`, and the notes from which collectives are made.

A sender offers a message, with the data inside if that is small. The receiver compares dtype and shape, asks for the
data if need be, and sends a receipt. So no data arrives unless the calls agree, and a send waits for its receive.
"""

import ctypes
import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from torch import Tensor

from fabric_pg._transports.check import digest
from fabric_pg._transports.p2p.mailbox import HEADER, Mailbox
from fabric_pg._transports.p2p.progress import Progress
from fabric_pg._transports.protocol import BrokenConnectionError, Call, DisagreementError, Request

T = TypeVar("T")

# The kinds of frame. An enum would take a fifth of a small message's time.
NOTE, OFFER, REQUEST, DATA_SENT, RECEIPT, MISMATCH, FAREWELL = range(7)
_INLINE_BYTES = 16 << 10

# A message that has come before its receive: the sender, its number, its digest, and the frame.
_Offer = tuple[int, int, int, bytearray]
# Whether a frame will arrive without another call on this rank.
_HasLeft = Callable[[], bool]


class Channel:
    """One group's share of a mailbox. Its methods count in global ranks, but a `Request` counts within the group."""

    def __init__(self, mailbox: Mailbox, progress: Progress, id_: int, on_close: Callable[["Channel"], None]) -> None:
        self.mailbox = mailbox
        self.progress = progress
        self.id = id_
        self._on_close = on_close
        # Set once the group opens on this rank. Frames may come sooner.
        self.ranks: Sequence[int] = ()
        self.rank = -1
        self.is_closed = False
        self._numbers = itertools.count()
        self._sends: dict[int, Message] = {}
        # By tag, each in order.
        self._receives: dict[int, list[Message]] = {}
        self._offers: dict[int, list[_Offer]] = {}
        # By sender and number, the receives that have asked for their data.
        self._filling: dict[tuple[int, int], Message] = {}
        self._notes: dict[int, deque[memoryview]] = defaultdict(deque)
        self._departed: set[int] = set()

    def open(self, ranks: Sequence[int], rank: int) -> None:
        self.ranks, self.rank = ranks, rank

    def close(self) -> None:
        self.is_closed = True
        self._on_close(self)

    def post(self, request: Request, call: Call) -> "Message":
        """Begin a `send` or a `recv`. It moves while some thread waits in the mailbox."""
        pieces = request.sends or request.receives
        peers, data = [self.ranks[member] for member in pieces], next(iter(pieces.values()))
        return self.post_message(request.kind == "send", peers, request.tag, label_of(call, data.nbytes), data, call)

    def post_message(
        self, is_send: bool, peers: Sequence[int], tag: int, label: int, data: Tensor, call: Call
    ) -> "Message":
        message = Message(self, peers, label, data, call)
        self.mailbox.under_lock(self._offer if is_send else self._receive, message, tag)
        return message

    def send_note(self, ranks: Collection[int], note: bytearray | memoryview) -> Callable[[int], bool]:
        """It gets no receipt, and keeps its order. The result tells whether it is on its way to a rank."""
        frame = HEADER.pack(NOTE, 0, self.id, 0, 0) + note
        sent = {rank: self.mailbox.under_lock(self._send, rank, frame) for rank in ranks}
        return lambda rank: sent[rank]()

    def has_note(self, rank: int) -> bool:
        return bool(self._notes[rank])

    def take_note(self, rank: int) -> memoryview:
        return self._notes[rank].popleft()

    def why_gone(self, rank: int) -> str:
        """Empty for as long as a frame may come from that rank."""
        if self.is_closed or self.mailbox.is_closed:
            return "this rank has closed the group"
        if rank in self._departed:
            return f"rank {rank} has closed the group"
        wire = self.mailbox.find(rank)
        return "" if wire is None else self.mailbox.problem_of(wire)

    def deliver(self, sender: int, kind: int, tag: int, number: int, label: int, frame: bytearray) -> None:
        """Under the mailbox's lock."""
        if kind == OFFER:
            self._match(tag, (sender, number, label, frame))
        elif kind == RECEIPT:
            self._sends.pop(number).end()
        elif kind == NOTE:
            self._notes[sender].append(memoryview(frame)[HEADER.size :])
        elif kind == REQUEST:
            self.mailbox.wire_to(sender).send_data(self._sends[number].data)
            self.answer(sender, DATA_SENT, number)
        elif kind == DATA_SENT:
            self.mailbox.wire_to(sender).finish_data()
            self._confirm(self._filling.pop((sender, number)), sender, number)
        elif kind == MISMATCH:
            self._sends.pop(number).learn_of(Call.decode(bytes(frame[HEADER.size :])))
        else:
            self._departed.add(sender)

    def answer(self, rank: int, kind: int, number: int, payload: bytes = b"") -> _HasLeft:
        """Under the mailbox's lock."""
        return self._send(rank, HEADER.pack(kind, 0, self.id, number, 0) + payload)

    def _send(self, rank: int, frame: bytes) -> _HasLeft:
        (wire := self.mailbox.wire_to(rank)).send(frame)
        return functools.partial(wire.has_passed, wire.mark())

    def _offer(self, message: "Message", tag: int) -> None:
        number, length = next(self._numbers), message.data.nbytes
        self._sends[number] = message
        frame = HEADER.pack(OFFER, tag, self.id, number, message.label)
        if 0 < length <= _INLINE_BYTES:
            frame += ctypes.string_at(message.data.data_ptr(), length)
        self.mailbox.wire_to(message.peers[0]).send(frame)

    def _receive(self, message: "Message", tag: int) -> None:
        for index, offer in enumerate(self._offers.get(tag, ())):
            if offer[0] in message.peers:
                self._accept(message, *_pop(self._offers, tag, index))
                return
        self._receives.setdefault(tag, []).append(message)
        # Among several, the one that sends will call.
        if len(message.peers) == 1:
            self.mailbox.wire_to(message.peers[0])

    def _match(self, tag: int, offer: _Offer) -> None:
        for index, message in enumerate(self._receives.get(tag, ())):
            if offer[0] in message.peers:
                self._accept(_pop(self._receives, tag, index), *offer)
                return
        self._offers.setdefault(tag, []).append(offer)

    def _accept(self, message: "Message", sender: int, number: int, label: int, frame: bytearray) -> None:
        length, inside = message.data.nbytes, len(frame) - HEADER.size
        message.pair_with(sender)
        if label != message.label or inside not in (0, length):
            message.refuse(number)
        elif inside < length:
            self._filling[sender, number] = message
            self.mailbox.wire_to(sender).expect_data(message.data)
            self.answer(sender, REQUEST, number)
        else:
            if length:
                ctypes.memmove(message.data.data_ptr(), bytes(frame[HEADER.size :]), length)
            self._confirm(message, sender, number)

    def _confirm(self, message: "Message", sender: int, number: int) -> None:
        message.end(self.answer(sender, RECEIPT, number))


class Message:
    """A `send` or a `recv` under way."""

    __slots__ = ("_channel", "_has_receipt_left", "_other", "_refused", "call", "data", "label", "peers")

    def __init__(self, channel: Channel, peers: Sequence[int], label: int, data: Tensor, call: Call) -> None:
        self.peers = peers
        self.label = label
        self.data = data
        self.call = call
        self._channel = channel
        # None until it has ended.
        self._has_receipt_left: _HasLeft | None = None
        # If the two differ: on the receiver the number of the offer, and on the sender the receiver's call.
        self._refused: int | None = None
        self._other: Call | None = None

    def describe_as(self, call: Call) -> None:
        self.call = call

    def pair_with(self, sender: int) -> None:
        self.peers = (sender,)

    def end(self, has_receipt_left: _HasLeft = lambda: True) -> None:
        self._has_receipt_left = has_receipt_left

    def refuse(self, number: int) -> None:
        self._refused = number

    def learn_of(self, other: Call) -> None:
        self._other = other

    def is_done(self) -> bool:
        """A receipt that is still here would keep the sender waiting."""
        return self._has_receipt_left is not None and self._has_receipt_left()

    def is_ready(self) -> bool:
        """Whether `poll` has something to do or to tell."""
        if self.is_done() or self._refused is not None or self._other is not None:
            return True
        return all(map(self._channel.why_gone, self.peers))

    def wait_briefly(self, seconds: float) -> bool:
        """Returns whether it has ended well. All else is left to `poll`."""
        return self.is_done() or (self._channel.mailbox.wait(self, seconds) and self.is_done())

    def poll(self, seconds: float) -> bool:
        """Of a mismatch, the sender raises. That fails the job, and so ends the receive."""
        channel = self._channel
        if not (self.is_ready() or channel.mailbox.wait(self, seconds)):
            return False
        if self.is_done():
            return True
        if self._other is not None:
            calls = {channel.rank: self.call, self.peers[0]: self._other}
            raise DisagreementError({channel.ranks.index(rank): call for rank, call in calls.items()})
        if not self.send_refusal() and (problem := channel.why_gone(self.peers[0])):
            raise BrokenConnectionError(problem)
        return False

    def send_refusal(self) -> bool:
        """Tell the sender if this receive differs. Returns whether there was that to do."""
        if self._refused is None:
            return False
        self._channel.mailbox.under_lock(self._answer_refused, replace(self.call, earlier=()).encode())
        return True

    def _answer_refused(self, own: bytes) -> None:
        number, self._refused = self._refused, None
        if number is not None:
            self._channel.answer(self.peers[0], MISMATCH, number, own)


def label_of(call: Call, nbytes: int) -> int:
    """Only the first term, the dtype and shape, must be the same on both ends."""
    return digest(call.terms[0], nbytes)


def _pop(queues: dict[int, list[T]], tag: int, index: int) -> T:
    item = queues[tag].pop(index)
    if not queues[tag]:
        del queues[tag]
    return item
