"""Messages to a rank on another host, over a Gloo backend of just the two.

Gloo's receive cannot be polled, and a wait that times out closes the connection. But a buffer can be watched, and a
message may be shorter than its buffer. So receives are always posted, for whatever frames come next.
"""

import struct
from collections import deque
from collections.abc import Callable
from datetime import timedelta

import torch
from torch import Tensor

from fabric_pg._c10d.abort import close_sockets
from fabric_pg._c10d.backends import Backend, NativeWork
from fabric_pg._c10d.work import wait_natively
from fabric_pg._process.threads import Outcome
from fabric_pg._process.workers import run_on_worker
from fabric_pg._transports.p2p.wire import Wire

_LONGEST_FRAME = 130 << 10
# Around each frame: its length and how many frames its sender has taken, and then a seal that counts the frames.
_HEAD, _SEAL = struct.Struct("=QQ"), struct.Struct("=Q")
_FIRST_SEAL = 0x5EA1_ED00_0000_0000
_FRAME_TAG, _DATA_TAG = 0, 1
# A receipt is often followed at once by an offer, which need not wait until the first has been taken.
_INBOXES = 2
# The deadlines are ours. An abort ends Gloo's waits.
_NEVER = timedelta(days=3650)
_JOIN_SECONDS = 0.5


class GlooWire(Wire):
    """It keeps its frames until `connect`. A thread waits for the next frame only while the program sleeps for it."""

    def __init__(self, ring: Callable[[], None]) -> None:
        super().__init__(_LONGEST_FRAME)
        self._ring = ring
        # No local variable or closure may hold the backend or a work: a kept traceback would keep the socket open.
        self._backend: Backend | None = None
        self._peer = 0
        self._unsent: list[bytes] = []
        # The one for the next frame is first, and so is its receive.
        self._inboxes = deque(bytearray(_HEAD.size + _LONGEST_FRAME + _SEAL.size) for _ in range(_INBOXES))
        self._receives: deque[NativeWork | None] = deque()
        self._watcher: Outcome[None] | None = None
        self._is_awaited = False
        self._sent = self._taken = 0
        self._next_seal = _SEAL.pack(_FIRST_SEAL)
        # Gloo needs a send's work until the data is out. Each is here with the count of frames that proves it.
        self._sends: deque[tuple[int, NativeWork]] = deque()
        self._arrivals: deque[NativeWork] = deque()

    def connect(self, backend: Backend) -> None:
        self._backend, self._peer = backend, 1 - backend.rank()
        self._receives.extend(map(self._post, self._inboxes))
        unsent, self._unsent = self._unsent, []
        for frame in unsent:
            self._put(frame)

    def has_news(self) -> bool:
        if self._watcher is not None:
            return self._is_awaited
        end = _HEAD.size + _HEAD.unpack_from(inbox := self._inboxes[0])[0]
        return inbox[end : end + _SEAL.size] == self._next_seal

    def expect_data(self, target: Tensor) -> None:
        if (work := self._start("recv", [target], _DATA_TAG)) is not None:
            self._arrivals.append(work)

    def send_data(self, data: Tensor) -> None:
        self._sends.append((self._sent + 1, self._start("send", [data], _DATA_TAG)))

    def finish_data(self) -> None:
        if self._arrivals:
            self._wait(self._arrivals.popleft())

    def will_ring(self) -> bool:
        return self._watcher is not None or not self._receives or bool(self.problem)

    def watch(self) -> None:
        if not self.will_ring():
            self._watcher = run_on_worker("p2p", self._await_frame)

    def check(self) -> None:
        self.watch()

    def abort(self) -> None:
        """Needs no lock."""
        if self._backend is not None:
            close_sockets(self._backend)

    def close(self) -> None:
        if self._watcher is not None and not self._is_awaited:
            self.abort()
            self._watcher.poll(_JOIN_SECONDS)
        self.fail("this rank has closed the connection")
        self._backend = None
        self._receives.clear()
        self._sends.clear()
        self._arrivals.clear()

    def _put(self, frame: bytes) -> None:
        if self._backend is None:
            self._unsent.append(frame)
            return
        message = bytearray().join((_HEAD.pack(len(frame), self._taken), frame, _SEAL.pack(_FIRST_SEAL + self._sent)))
        work = self._start("send", [torch.frombuffer(message, dtype=torch.uint8)], _FRAME_TAG)
        self._sent += 1
        self._sends.append((self._sent, work))

    def _take(self) -> bytearray | None:
        if not (self._receives and self.has_news()):
            return None
        # The seal may be seen ahead of the bytes before it, so Gloo must confirm the frame.
        if self._watcher is None:
            self._wait(self._receives[0])
        self._watcher, self._is_awaited = None, False
        if not self.has_news():
            return None
        length, confirmed = _HEAD.unpack_from(inbox := self._inboxes[0])
        frame = inbox[_HEAD.size : _HEAD.size + length]
        while self._sends and self._sends[0][0] <= confirmed:
            self._sends.popleft()
        self._taken += 1
        self._next_seal = _SEAL.pack(_FIRST_SEAL + self._taken)
        self._inboxes.rotate(-1)
        self._receives.popleft()
        self._receives.append(self._post(inbox))
        return frame

    def _post(self, inbox: bytearray) -> NativeWork | None:
        return self._start("recv", [torch.frombuffer(inbox, dtype=torch.uint8)], _FRAME_TAG)

    def _await_frame(self) -> None:
        self._wait(self._receives[0])
        self._is_awaited = True
        self._ring()

    def _start(self, operation: str, tensors: list[Tensor], tag: int) -> NativeWork | None:
        try:
            return None if self._backend is None else getattr(self._backend, operation)(tensors, self._peer, tag)
        except RuntimeError as error:
            self.fail(str(error))
            return None

    def _wait(self, work: NativeWork) -> None:
        try:
            wait_natively(work, _NEVER)
        except RuntimeError as error:
            self.fail(str(error))
