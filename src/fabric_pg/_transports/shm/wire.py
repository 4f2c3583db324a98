"""Messages to a rank of the same host, through a pipe in shared memory."""

from collections import deque

from torch import Tensor

from fabric_pg._transports.p2p.wire import Wire
from fabric_pg._transports.shm import native

# The empty frame announces bare data.
_DATA = b""


class ShmWire(Wire):
    """What the pipe has no room for waits here, and moves only while this rank polls."""

    def __init__(self, pipes: "native.Pipes", member: int, rank: int) -> None:
        """`member` is the peer's place in the segment, and `rank` its global rank."""
        super().__init__(pipes.longest_frame())
        self._pipes = pipes
        self._member = member
        self._rank = rank
        self._outbox: deque[bytes | _Rest] = deque()
        # How many items have left it.
        self._flushed = 0
        self._expected: deque[_Rest] = deque()
        self._arriving: _Rest | None = None

    def has_news(self) -> bool:
        return self._pipes.has_data(self._member) or bool(self._outbox)

    def mark(self) -> int:
        return self._flushed + len(self._outbox)

    def has_passed(self, mark: int) -> bool:
        return self._flushed >= mark

    def expect_data(self, target: Tensor) -> None:
        self._expected.append(_Rest(target))

    def send_data(self, data: Tensor) -> None:
        self._outbox.extend((_DATA, _Rest(data)))

    def check(self) -> None:
        try:
            # In this order: the peer may write its last frame and go.
            if self._pipes.is_gone(self._member) and not self._pipes.has_data(self._member):
                self._break(f"rank {self._rank} has left the group's shared memory")
        except ConnectionError as error:
            self._break(str(error))

    def _put(self, frame: bytes) -> None:
        try:
            if self._outbox or not self._pipes.put(self._member, frame):
                self._outbox.append(frame)
                self._flush()
        except ConnectionError as error:
            self._break(str(error))

    def _take(self) -> bytearray | None:
        try:
            if self._outbox:
                self._flush()
            while self._arriving is None or self._read(self._arriving):
                if (frame := self._pipes.take(self._member)) is None or frame:
                    return frame
                self._arriving = self._expected.popleft()
        except ConnectionError as error:
            self._break(str(error))
        return None

    def _read(self, rest: "_Rest") -> bool:
        if is_whole := rest.advance(self._pipes.read(self._member, rest.address, rest.length)):
            self._arriving = None
        return is_whole

    def _flush(self) -> None:
        pipes, outbox = self._pipes, self._outbox
        while outbox:
            if isinstance(item := outbox[0], _Rest):
                is_out = item.advance(pipes.write(self._member, item.address, item.length))
            else:
                is_out = pipes.put(self._member, item)
            if not is_out:
                return
            outbox.popleft()
            self._flushed += 1

    def _break(self, problem: str) -> None:
        self.fail(problem)
        self._flushed += len(self._outbox)
        self._outbox.clear()


class _Rest:
    """The part of a tensor that has yet to move."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.address, self.length = tensor.data_ptr(), tensor.nbytes

    def advance(self, count: int) -> bool:
        """Returns whether that was all."""
        self.address += count
        self.length -= count
        return not self.length
